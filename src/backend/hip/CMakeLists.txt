set(TUTTI_HIP_ARCHITECTURES "gfx90a;gfx942;gfx950;gfx1100;gfx1201" CACHE STRING "AMD GPUs to build for, or all")
set(TUTTI_HIP_KERNEL "" CACHE FILEPATH "The kernel.fatbin of a build of the same sources for the same GPUs, to reuse")
set(oldest_rocm 6.4)

# The first ROCm that is new enough. The last of these is what scripts/unpack-rocm leaves.
foreach(root $ENV{ROCM_PATH} /opt/rocm /usr ${PROJECT_SOURCE_DIR}/build-rocm)
  if(TUTTI_HIP AND NOT rocm AND EXISTS ${root}/include/hip/hip_version.h)
    file(STRINGS ${root}/include/hip/hip_version.h lines REGEX "^#define HIP_VERSION_M(AJ|IN)OR ")
    string(REGEX MATCHALL "[0-9]+" numbers "${lines}")
    list(JOIN numbers . version)
    if(version VERSION_GREATER_EQUAL oldest_rocm)
      set(rocm ${root})
    endif()
  endif()
endforeach()
if(rocm)
  find_library(library amdhip64 PATHS ${rocm} PATH_SUFFIXES lib lib64 lib/${CMAKE_SYSTEM_PROCESSOR}-linux-gnu
    NO_DEFAULT_PATH NO_CMAKE_FIND_ROOT_PATH NO_CACHE)
  # AMD's ROCm has a clang of its own, and a distribution's uses the system's.
  find_program(TUTTI_HIP_COMPILER NAMES clang++ PATHS ${rocm}/llvm/bin ${rocm}/lib/llvm/bin NO_DEFAULT_PATH)
  find_program(TUTTI_HIP_COMPILER NAMES amdclang++ clang++-23 clang++-22 clang++-21 clang++-20 clang++-19)
endif()
if(NOT library OR NOT TUTTI_HIP_COMPILER)
  message(STATUS "Tutti: no HIP back end (it needs TUTTI_HIP, and ROCm ${oldest_rocm} or later with its clang)")
  return()
endif()
list(GET numbers 0 major)

include(Modules)
set(source ${PROJECT_SOURCE_DIR}/kernels/kernel.cu)
set(flags -Wall -ffp-contract=off -fno-strict-aliasing -fno-gpu-flush-denormals-to-zero ${TUTTI_KEEP_GUARDS})
set(compile ${TUTTI_HIP_COMPILER} -x hip --cuda-device-only --no-gpu-bundle-output -nogpuinc -nogpulib -std=c++20
  -I${PROJECT_SOURCE_DIR} -I${PROJECT_SOURCE_DIR}/src -O3 ${flags})
# A private object in the LDS would make each launch read its dispatch packet.
list(APPEND compile -mllvm -disable-promote-alloca-to-lds)
# A call would need a stack. The kernels' atomic additions are each made by one lane, and need no gathering.
list(APPEND compile -mllvm -amdgpu-function-calls=false -mllvm -amdgpu-early-inline-all=true
  -mllvm -amdgpu-atomic-optimizer-strategy=None)
if(TUTTI_WERROR)
  list(APPEND compile -Werror)
endif()
set(targets ${TUTTI_HIP_ARCHITECTURES})
if(targets STREQUAL all)
  tutti_supported(targets "gfx906;gfx908;gfx90a;gfx942;gfx950;gfx1030;gfx1100;gfx1101;gfx1102;gfx1200;gfx1201"
    ${TUTTI_HIP_COMPILER} -x hip --cuda-device-only -nogpuinc -nogpulib --offload-arch=<> -E /dev/null)
endif()
message(STATUS "Tutti: HIP back end for ${targets}, with ROCm ${version}")

# Each target has a command of its own, so that they compile side by side.
foreach(target IN LISTS targets)
  set(object ${CMAKE_CURRENT_BINARY_DIR}/${target}.hsaco)
  add_custom_command(OUTPUT ${object} DEPENDS ${source} DEPFILE ${object}.d VERBATIM
    COMMENT "Compiling the kernel for ${target}"
    COMMAND ${compile} --offload-arch=${target} -Xclang -dependency-file -Xclang ${object}.d -Xclang -MT -Xclang ${object}
      -c ${source} -o ${object})
  list(APPEND objects ${object})
  list(APPEND entries -targets=hipv4-amdgcn-amd-amdhsa--${target} -input=${object})
endforeach()
execute_process(COMMAND ${TUTTI_HIP_COMPILER} -print-prog-name=clang-offload-bundler OUTPUT_VARIABLE bundler
  OUTPUT_STRIP_TRAILING_WHITESPACE)
if(TUTTI_HIP_KERNEL)
  add_custom_command(OUTPUT kernel.fatbin DEPENDS ${TUTTI_HIP_KERNEL} VERBATIM
    COMMAND ${CMAKE_COMMAND} -E copy ${TUTTI_HIP_KERNEL} kernel.fatbin)
else()
  add_custom_command(OUTPUT kernel.fatbin DEPENDS ${objects} VERBATIM
    COMMAND ${bundler} -type=o -bundle-align=4096 -targets=host-${CMAKE_SYSTEM_PROCESSOR}-unknown-linux-gnu
      -input=/dev/null ${entries} -output=kernel.fatbin)
endif()
set(kernel ${CMAKE_CURRENT_BINARY_DIR}/kernel.o)
tutti_embed(${kernel} .hip_fatbin)

tutti_module(hip ${kernel} ${library})
# The loader of a system need not know a ROCm under /opt.
set_target_properties(tutti_hip PROPERTIES OUTPUT_NAME tutti_hip${major} INSTALL_RPATH_USE_LINK_PATH ON
  ROCM_MAJOR ${major} TUTTI_TARGETS "${targets}" TUTTI_KERNEL_FLAGS "${flags}")
list(JOIN targets " " names)
target_compile_definitions(tutti_hip PRIVATE __HIP_PLATFORM_AMD__ TUTTI_HIP_TARGETS="${names}")
# A distribution has HIP's headers among those of its C library, which must not hide another toolchain's.
file(MAKE_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/include)
file(CREATE_LINK ${rocm}/include/hip ${CMAKE_CURRENT_BINARY_DIR}/include/hip SYMBOLIC)
target_include_directories(tutti_hip SYSTEM PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/include)
# dpkg-shlibdeps must find the runtime too, outside any package.
file(CREATE_LINK ${library} ${CMAKE_CURRENT_BINARY_DIR}/libamdhip64.so.${major} SYMBOLIC)
