# The arguments after the name are what the program links.
function(tutti_benchmark name)
  add_executable(${name}_benchmark ${name}.cpp)
  set_target_properties(${name}_benchmark PROPERTIES OUTPUT_NAME ${name}
    RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/benchmarks)
  target_link_libraries(${name}_benchmark PRIVATE ${ARGN})
endfunction()

tutti_benchmark(bare_sockets tutti_base)
tutti_benchmark(host_copies tutti_gpu)
tutti_benchmark(many_ranks Tutti::tutti tutti_base)
target_compile_definitions(many_ranks_benchmark PRIVATE TUTTI_NO_TOOLKIT)
tutti_benchmark(pinned_pool tutti_memory tutti_gpu)
tutti_benchmark(planning tutti_schedule)

find_library(TUTTI_SIMGRID simgrid)
if(TUTTI_SIMGRID AND NOT TUTTI_SANITIZE)
  tutti_benchmark(simulated_cluster tutti_comm ${TUTTI_SIMGRID})
  target_include_directories(simulated_cluster_benchmark PRIVATE .)
endif()

# The script compiles its MPI program itself, and fails on a wrong result of either side.
find_program(TUTTI_OPEN_MPI ompi_info)
find_program(TUTTI_MPICXX mpicxx)
if(TUTTI_OPEN_MPI AND TUTTI_MPICXX)
  add_test(NAME AgainstMpi COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/against-mpi -n 3 -e 256 --batches 1
    --program $<TARGET_FILE:tutti_program>)
  set_tests_properties(AgainstMpi PROPERTIES TIMEOUT 300 PASS_REGULAR_EXPRESSION "Geometric mean of 10 cells")
endif()

if(TARGET tutti_cuda)
  add_custom_command(OUTPUT bare_kernels DEPENDS bare_kernels.cu VERBATIM
    COMMAND ${CUDAToolkit_NVCC_EXECUTABLE} -std=c++20 -O2 ${CMAKE_CURRENT_SOURCE_DIR}/bare_kernels.cu -o bare_kernels)
  add_custom_target(bare_kernels_benchmark ALL DEPENDS ${CMAKE_CURRENT_BINARY_DIR}/bare_kernels)

  find_package(CUDAToolkit QUIET)
  if(TARGET CUDA::cublas)
    tutti_benchmark(overlap_step CUDA::cublas CUDA::cudart Threads::Threads ${CMAKE_DL_LIBS})
    target_include_directories(overlap_step_benchmark PRIVATE ${PROJECT_SOURCE_DIR}/include)
  endif()
endif()
