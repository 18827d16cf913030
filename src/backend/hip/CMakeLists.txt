set(TUTTI_HIP_ARCHITECTURES "gfx90a;gfx1030" CACHE STRING "AMD GPUs to build for, or all")

if(TUTTI_HIP)
  find_program(TUTTI_HIPCC hipcc PATHS ENV ROCM_PATH /opt/rocm PATH_SUFFIXES bin)
  find_library(TUTTI_HIP_LIBRARY amdhip64 PATHS ENV ROCM_PATH /opt/rocm PATH_SUFFIXES lib)
  find_path(TUTTI_HIP_INCLUDE hip/hip_runtime_api.h PATHS ENV ROCM_PATH /opt/rocm PATH_SUFFIXES include)
endif()
if(NOT TUTTI_HIP OR NOT TUTTI_HIPCC OR NOT TUTTI_HIP_LIBRARY OR NOT TUTTI_HIP_INCLUDE)
  message(STATUS "Tutti: no HIP back end (it needs TUTTI_HIP and hipcc)")
  return()
endif()
file(STRINGS ${TUTTI_HIP_INCLUDE}/hip/hip_version.h major REGEX "^#define HIP_VERSION_MAJOR ")
string(REGEX MATCH "[0-9]+" major "${major}")

include(Modules)
set(hipcc ${CMAKE_COMMAND} -E env HIP_PLATFORM=amd ${TUTTI_HIPCC})
if(TUTTI_HIP_ARCHITECTURES STREQUAL all)
  tutti_supported(TUTTI_HIP_ARCHITECTURES
    "gfx906;gfx908;gfx90a;gfx942;gfx950;gfx1030;gfx1100;gfx1101;gfx1102;gfx1200;gfx1201"
    ${hipcc} --offload-arch=<> -M ${PROJECT_SOURCE_DIR}/kernels/kernel.cu -std=c++20 -I${PROJECT_SOURCE_DIR})
endif()
message(STATUS "Tutti: HIP back end for ${TUTTI_HIP_ARCHITECTURES}, with ROCm ${major}")

list(TRANSFORM TUTTI_HIP_ARCHITECTURES PREPEND --offload-arch= OUTPUT_VARIABLE flags)
if(TUTTI_WERROR)
  list(APPEND flags -Werror)
endif()

set(kernel ${CMAKE_CURRENT_BINARY_DIR}/kernel.hip.o)
# Without --hipcc-func-supp, hipcc inlines every function into each of its callers.
tutti_kernel(${kernel} ${hipcc} ${flags} --hipcc-func-supp
  -Wall -ffp-contract=off -fno-strict-aliasing -fno-gpu-flush-denormals-to-zero -fPIC -fvisibility=hidden)
tutti_module(hip ${kernel} ${TUTTI_HIP_LIBRARY})
# The loader of a system need not know a ROCm under /opt.
set_target_properties(tutti_hip PROPERTIES OUTPUT_NAME tutti_hip${major} ROCM_MAJOR ${major}
  INSTALL_RPATH_USE_LINK_PATH ON)
target_compile_definitions(tutti_hip PRIVATE __HIP_PLATFORM_AMD__)
target_include_directories(tutti_hip SYSTEM PRIVATE ${TUTTI_HIP_INCLUDE})
