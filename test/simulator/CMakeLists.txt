# Stand-ins for the vendors' libraries, which scripts/simulate puts in their place. No package has them.
if(NOT TARGET tutti_cuda AND NOT TARGET tutti_hip)
  return()
endif()

file(GLOB core CONFIGURE_DEPENDS core/*.cpp)
add_library(simulator_core STATIC ${core})
target_include_directories(simulator_core PUBLIC ${PROJECT_SOURCE_DIR}/test)
target_link_libraries(simulator_core PUBLIC tutti_base)

# Makes test/simulator/<machine>/lib<name>.so.<major> of the sources that follow.
function(tutti_stand_in machine name major)
  add_library(simulated_${name} SHARED ${ARGN})
  set_target_properties(simulated_${name} PROPERTIES OUTPUT_NAME ${name} SOVERSION ${major}
    LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/${machine})
  target_link_options(simulated_${name} PRIVATE LINKER:--no-undefined,--exclude-libs,ALL,-z,nodelete,-Bsymbolic)
endfunction()

if(TARGET tutti_cuda)
  find_package(CUDAToolkit REQUIRED QUIET)
  add_library(simulator_grid OBJECT cuda/grid.cpp ${PROJECT_SOURCE_DIR}/src/backend/cpu/reduce.cpp)
  target_link_libraries(simulator_grid PRIVATE simulator_core)
  target_compile_definitions(simulator_grid PUBLIC TUTTI_MULTICAST)
  target_compile_options(simulator_grid PRIVATE -O1 -fsanitize=thread -ffp-contract=off -fno-strict-aliasing
    "SHELL:-U _FORTIFY_SOURCE" $<$<CXX_COMPILER_ID:GNU>:--param=tsan-instrument-func-entry-exit=0 -Wno-tsan>)

  tutti_stand_in(dgx-h100 cuda 1 cuda/context.cpp cuda/host_kernel.cpp cuda/launch.cpp cuda/memory.cpp
    cuda/multicast.cpp cuda/streams.cpp)
  target_include_directories(simulated_cuda SYSTEM PUBLIC ${CUDAToolkit_INCLUDE_DIRS})
  target_link_libraries(simulated_cuda PRIVATE simulator_core simulator_grid)
  target_link_options(simulated_cuda PRIVATE LINKER:--wrap=memcpy,--wrap=memset)

  tutti_stand_in(dgx-h100 cudart 13 cuda/runtime.cpp)
  target_link_libraries(simulated_cudart PRIVATE simulated_cuda)
endif()

if(TARGET tutti_hip)
  get_target_property(targets tutti_hip TUTTI_TARGETS)
  get_target_property(rocm tutti_hip ROCM_MAJOR)
  get_target_property(hip_folder tutti_hip BINARY_DIR)
  # The disassembler of the LLVM that compiles the kernel.
  file(REAL_PATH ${TUTTI_HIP_COMPILER} clang)
  cmake_path(GET clang PARENT_PATH llvm_programs)
  find_library(TUTTI_LLVM_LIBRARY LLVM PATHS ${llvm_programs}/../lib NO_DEFAULT_PATH)
  find_path(TUTTI_LLVM_INCLUDE llvm-c/Disassembler.h PATHS ${llvm_programs}/../include NO_DEFAULT_PATH)
endif()
if(gfx942 IN_LIST targets AND rocm EQUAL 7 AND TUTTI_LLVM_LIBRARY AND TUTTI_LLVM_INCLUDE)
  file(GLOB interpreter CONFIGURE_DEPENDS gfx942/*.cpp)
  add_library(simulator_gfx942 STATIC ${interpreter})
  target_include_directories(simulator_gfx942 SYSTEM PRIVATE ${TUTTI_LLVM_INCLUDE})
  target_link_libraries(simulator_gfx942 PUBLIC simulator_core ${TUTTI_LLVM_LIBRARY})
  target_compile_options(simulator_gfx942 PRIVATE -O2 -ftree-vectorize -march=native -ffp-contract=off
    -fno-trapping-math -fno-math-errno -fno-stack-protector -fno-stack-clash-protection)

  tutti_stand_in(mi300x amdhip64 7 hip/launch.cpp hip/memory.cpp hip/runtime.cpp hip/streams.cpp hip/vendor.cpp)
  target_compile_definitions(simulated_amdhip64 PUBLIC __HIP_PLATFORM_AMD__)
  target_include_directories(simulated_amdhip64 SYSTEM PUBLIC ${hip_folder}/include)
  target_link_libraries(simulated_amdhip64 PRIVATE simulator_gfx942)
  target_link_options(simulated_amdhip64 PRIVATE LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/hip/versions.map)

  add_executable(gfx942_coverage coverage.cpp hip/vendor.cpp)
  set_target_properties(gfx942_coverage PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
  target_link_libraries(gfx942_coverage PRIVATE simulator_gfx942)
endif()

# The simulator's own tests, and the benchmark on each machine that was built. test/simulator/run has the suites.
add_executable(simulator_test self/node_test.cpp)
set_target_properties(simulator_test PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/test)
target_link_libraries(simulator_test PRIVATE tutti_support tutti_api GTest::gmock GTest::gtest_main)
target_compile_options(simulator_test PRIVATE ${TUTTI_TEST_FLAGS})
set(simulate ${PROJECT_SOURCE_DIR}/scripts/simulate --build ${PROJECT_BINARY_DIR})

function(tutti_test_machine machine filter)
  set(tutti $<TARGET_FILE:tutti_program>)
  add_test(NAME ${machine}.rules COMMAND ${simulate} ${machine} $<TARGET_FILE:simulator_test> --gtest_filter=${filter})
  add_test(NAME ${machine}.bench COMMAND ${simulate} ${machine} ${tutti} bench -n 8 -s 1K,64K --batches 1 --iterations 2)
  set_tests_properties(${machine}.rules ${machine}.bench PROPERTIES LABELS simulator TIMEOUT 300)
endfunction()

if(TARGET simulated_cuda)
  target_sources(simulator_test PRIVATE self/driver_test.cpp self/multicast_test.cpp)
  target_link_libraries(simulator_test PRIVATE simulated_cuda)
  tutti_test_machine(dgx-h100 "Driver.*:Multicast.*:*/cuda")
endif()
if(TARGET simulated_amdhip64)
  target_sources(simulator_test PRIVATE self/interpreter_test.cpp hip/vendor.cpp)
  target_link_libraries(simulator_test PRIVATE simulator_gfx942)
  tutti_test_machine(mi300x "Interpreter.*:*/hip")
  add_test(NAME mi300x.knows_every_instruction
    COMMAND gfx942_coverage ${hip_folder}/kernel.fatbin ${CMAKE_CURRENT_BINARY_DIR}/no.marks)
  set_tests_properties(mi300x.knows_every_instruction PROPERTIES LABELS simulator TIMEOUT 120)
endif()
