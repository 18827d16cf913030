set(TUTTI_CUDA_ARCHITECTURES "80;90" CACHE STRING "Compute capabilities to build for, or all; the last also as PTX")

if(TUTTI_CUDA)
  find_package(CUDAToolkit 12 QUIET)
endif()
if(NOT CUDAToolkit_NVCC_EXECUTABLE OR NOT CUDAToolkit_FOUND)
  message(STATUS "Tutti: no CUDA back end (it needs TUTTI_CUDA and nvcc 12 or later)")
  return()
endif()

include(Modules)
if(TUTTI_CUDA_ARCHITECTURES STREQUAL all)
  # Code also runs on the later GPUs of its major version.
  tutti_supported(TUTTI_CUDA_ARCHITECTURES "70;75;80;90;100;120"
    ${CUDAToolkit_NVCC_EXECUTABLE} -arch=sm_<> --dryrun -c ${PROJECT_SOURCE_DIR}/kernels/kernel.cu)
endif()
message(STATUS "Tutti: CUDA back end for ${TUTTI_CUDA_ARCHITECTURES}, with nvcc ${CUDAToolkit_VERSION}")

set(flags --threads=0)
if(CMAKE_CUDA_HOST_COMPILER)
  list(APPEND flags -ccbin=${CMAKE_CUDA_HOST_COMPILER})
endif()
foreach(architecture IN LISTS TUTTI_CUDA_ARCHITECTURES)
  list(APPEND flags -gencode=arch=compute_${architecture},code=sm_${architecture})
  set(newest compute_${architecture})
endforeach()
if(TUTTI_WERROR)
  list(APPEND flags -Werror=all-warnings)
endif()
list(APPEND flags -gencode=arch=${newest},code=${newest} -Xptxas=-warn-spills --expt-relaxed-constexpr --fmad=false)
# Drivers before CUDA 12.4 know only the compression that later toolkits call speed.
list(APPEND flags -Xfatbin=-compress-all)
if(CUDAToolkit_VERSION VERSION_GREATER_EQUAL 12.8)
  list(APPEND flags --compress-mode=speed)
endif()

# A test reads the PTX.
file(MAKE_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/stages)
list(APPEND flags --keep --keep-dir=${CMAKE_CURRENT_BINARY_DIR}/stages)

set(source ${PROJECT_SOURCE_DIR}/kernels/kernel.cu)
set(fatbin ${CMAKE_CURRENT_BINARY_DIR}/kernel.fatbin)
add_custom_command(OUTPUT ${fatbin} DEPENDS ${source} DEPFILE ${fatbin}.d VERBATIM COMMENT "Compiling the kernel for CUDA"
  COMMAND ${CUDAToolkit_NVCC_EXECUTABLE} ${flags} -std=c++20 -O3 -I${PROJECT_SOURCE_DIR} -I${PROJECT_SOURCE_DIR}/src
    -MD -MF ${fatbin}.d -fatbin ${source} -o ${fatbin})
set(kernel ${CMAKE_CURRENT_BINARY_DIR}/kernel.o)
tutti_embed(${kernel} .nv_fatbin)
tutti_module(cuda ${kernel} CUDA::cuda_driver)
# The toolkit's libcuda is a stub that only the linker may find.
set_target_properties(tutti_cuda PROPERTIES SKIP_BUILD_RPATH ON)
# dpkg-shlibdeps must find it too, under its soname.
file(CREATE_LINK ${CUDA_cuda_driver_LIBRARY} ${CMAKE_CURRENT_BINARY_DIR}/libcuda.so.1 SYMBOLIC)
