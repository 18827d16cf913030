set(TUTTI_CUDA_ARCHITECTURES "80;90" CACHE STRING "Compute capabilities to build for; the last also as PTX")

if(TUTTI_CUDA)
  find_package(CUDAToolkit 12 QUIET)
endif()
if(NOT CUDAToolkit_NVCC_EXECUTABLE OR NOT CUDAToolkit_FOUND)
  message(STATUS "Tutti: no CUDA back end (it needs TUTTI_CUDA and nvcc 12 or later)")
  return()
endif()
message(STATUS "Tutti: CUDA back end for ${TUTTI_CUDA_ARCHITECTURES}, with nvcc ${CUDAToolkit_VERSION}")

foreach(architecture IN LISTS TUTTI_CUDA_ARCHITECTURES)
  list(APPEND flags -gencode=arch=compute_${architecture},code=sm_${architecture})
  set(newest compute_${architecture})
endforeach()
if(TUTTI_WERROR)
  list(APPEND flags -Werror=all-warnings)
endif()

include(Modules)
set(kernel ${CMAKE_CURRENT_BINARY_DIR}/kernel.cuda.o)
tutti_kernel(${kernel} ${CUDAToolkit_NVCC_EXECUTABLE} ${flags} -gencode=arch=${newest},code=${newest}
  --expt-relaxed-constexpr --fmad=false -Xcompiler=-fPIC,-fvisibility=hidden)
tutti_module(cuda ${kernel} CUDA::cudart_static CUDA::cuda_driver)
# The toolkit's libcuda is a stub that only the linker may find.
set_target_properties(tutti_cuda PROPERTIES SKIP_BUILD_RPATH ON)
