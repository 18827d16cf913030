set(TUTTI_HIP_ARCHITECTURES "gfx90a;gfx1030" CACHE STRING "AMD GPUs to build for")

if(TUTTI_HIP)
  find_program(TUTTI_HIPCC hipcc PATHS ENV ROCM_PATH /opt/rocm PATH_SUFFIXES bin)
  find_library(TUTTI_HIP_LIBRARY amdhip64 PATHS ENV ROCM_PATH /opt/rocm PATH_SUFFIXES lib)
  find_path(TUTTI_HIP_INCLUDE hip/hip_runtime_api.h PATHS ENV ROCM_PATH /opt/rocm PATH_SUFFIXES include)
endif()
if(NOT TUTTI_HIP OR NOT TUTTI_HIPCC OR NOT TUTTI_HIP_LIBRARY OR NOT TUTTI_HIP_INCLUDE)
  message(STATUS "Tutti: no HIP back end (it needs TUTTI_HIP and hipcc)")
  return()
endif()
message(STATUS "Tutti: HIP back end for ${TUTTI_HIP_ARCHITECTURES}")

list(TRANSFORM TUTTI_HIP_ARCHITECTURES PREPEND --offload-arch= OUTPUT_VARIABLE flags)
if(TUTTI_WERROR)
  list(APPEND flags -Werror)
endif()

include(Modules)
set(kernel ${CMAKE_CURRENT_BINARY_DIR}/kernel.hip.o)
# Without --hipcc-func-supp, hipcc inlines every function into each of its callers.
tutti_kernel(${kernel} ${CMAKE_COMMAND} -E env HIP_PLATFORM=amd ${TUTTI_HIPCC} ${flags} --hipcc-func-supp
  -Wall -ffp-contract=off -fno-strict-aliasing -fno-gpu-flush-denormals-to-zero -fPIC -fvisibility=hidden)
tutti_module(hip ${kernel} ${TUTTI_HIP_LIBRARY})
target_compile_definitions(tutti_hip PRIVATE __HIP_PLATFORM_AMD__)
target_include_directories(tutti_hip SYSTEM PRIVATE ${TUTTI_HIP_INCLUDE})
