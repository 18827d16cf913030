# What a build can be asked for, and the compiler flags that follow from it.

include(CMakeDependentOption)
include(GNUInstallDirs)

option(TUTTI_TESTS "Build the tests" ${PROJECT_IS_TOP_LEVEL})
cmake_dependent_option(TUTTI_COMMAND "Build the tutti command" ${PROJECT_IS_TOP_LEVEL} "NOT TUTTI_TESTS" ON)
option(TUTTI_INSTALL "Add rules to install and package" ${PROJECT_IS_TOP_LEVEL})
option(TUTTI_WERROR "Treat warnings as errors" OFF)
option(TUTTI_HARDEN "Compile with the checks that distributions ask for" OFF)
option(TUTTI_CUDA "Build the CUDA back end if nvcc is present" ON)
option(TUTTI_HIP "Build the HIP back end if ROCm is present" ON)
set(TUTTI_GPU_PASSES "" CACHE STRING "A clang++ that optimises a copy of the CPU ranks' kernels as for a GPU, for tests")
set(TUTTI_SANITIZE "" CACHE STRING "Sanitizers for host code, such as address,undefined or thread")
set(TUTTI_TEST_FLAGS "" CACHE STRING "Compiler flags for the test programs' own code, such as -O0")

# Most of a file's compile time goes into headers that its neighbours share, so a target is one translation
# unit, and names that are local to a file must differ within it. A compiler cache does better with small units.
cmake_dependent_option(TUTTI_UNITY "Compile each target as one unit" ON "NOT CMAKE_CXX_COMPILER_LAUNCHER" OFF)
set(CMAKE_UNITY_BUILD ${TUTTI_UNITY})
set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_BUILD_RPATH_USE_ORIGIN ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
set(TUTTI_MODULE_DIRECTORY ${PROJECT_BINARY_DIR}/lib/tutti)

set(host_warnings -Wall -Wextra -Wshadow -Wno-missing-field-initializers $<$<BOOL:${TUTTI_WERROR}>:-Werror>)
add_compile_options("$<$<COMPILE_LANGUAGE:C,CXX>:${host_warnings}>")
if(TUTTI_UNITY)
  # GCC takes the included sources for headers, in which a member of a file-local type would be a mistake.
  add_compile_options($<$<COMPILE_LANG_AND_ID:CXX,GNU>:-Wno-subobject-linkage>)
endif()

if(TUTTI_HARDEN)
  add_compile_options(-fstack-protector-strong -fstack-clash-protection -Wformat -Werror=format-security)
  if(CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64)
    add_compile_options(-fcf-protection)
  endif()
  # Some compilers define it themselves, and it needs the optimiser.
  add_compile_options("$<$<CONFIG:Release,RelWithDebInfo>:-U_FORTIFY_SOURCE;-D_FORTIFY_SOURCE=2>")
  include(CheckPIESupported)
  check_pie_supported()
  add_link_options(LINKER:-z,relro,-z,now,-z,noexecstack)
endif()

# For GPUs, Clang 21 and 22 hoist `least(bytes - begin, most)` above the `begin < bytes` that guards it. The call
# keeps the mark that its result is defined, from which they conclude that the guard always holds. Without such marks
# they cannot.
set(TUTTI_KEEP_GUARDS -Xclang -no-enable-noundef-analysis)

set(TUTTI_UNOPTIMISED -O0 "SHELL:-U _FORTIFY_SOURCE")

if(TUTTI_SANITIZE)
  add_compile_options(-fsanitize=${TUTTI_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer)
  # That check makes a pipe, and so reports sound objects in a process that is out of descriptors.
  add_compile_options(-fno-sanitize=vptr)
  add_link_options(-fsanitize=${TUTTI_SANITIZE})
  if(CMAKE_CXX_COMPILER_ID STREQUAL Clang)
    # Otherwise it links the runtime into programs only, and leaves the libraries with undefined symbols.
    execute_process(COMMAND ${CMAKE_CXX_COMPILER} -print-runtime-dir OUTPUT_VARIABLE runtimes
      OUTPUT_STRIP_TRAILING_WHITESPACE)
    add_link_options(-shared-libsan LINKER:-rpath,${runtimes})
  endif()
endif()
