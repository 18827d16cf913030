add_executable(pinned_pool_benchmark pinned_pool.cpp)
set_target_properties(pinned_pool_benchmark PROPERTIES OUTPUT_NAME pinned_pool
  RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/benchmarks)
target_link_libraries(pinned_pool_benchmark PRIVATE tutti_memory tutti_gpu)

add_executable(planning_benchmark planning.cpp)
set_target_properties(planning_benchmark PROPERTIES OUTPUT_NAME planning
  RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/benchmarks)
target_link_libraries(planning_benchmark PRIVATE tutti_schedule)

# The script compiles its MPI program itself, and fails on a wrong result of either side.
find_program(TUTTI_OPEN_MPI ompi_info)
find_program(TUTTI_MPICXX mpicxx)
if(TUTTI_OPEN_MPI AND TUTTI_MPICXX AND NOT TUTTI_SANITIZE)
  add_test(NAME AgainstMpi COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/against-mpi -n 3 -e 256 --batches 1
    --program $<TARGET_FILE:tutti_program>)
  set_tests_properties(AgainstMpi PROPERTIES TIMEOUT 300 PASS_REGULAR_EXPRESSION "Geometric mean of 10 cells")
endif()
