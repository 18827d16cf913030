add_executable(all_reduce_example all_reduce.c)
set_target_properties(all_reduce_example PROPERTIES OUTPUT_NAME all_reduce
  RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
target_link_libraries(all_reduce_example PRIVATE Tutti::tutti)
# The example calls no GPU runtime, so nccl.h need not include one's header.
target_compile_definitions(all_reduce_example PRIVATE TUTTI_NO_TOOLKIT)

add_test(NAME examples.all_reduce COMMAND all_reduce_example)
set_tests_properties(examples.all_reduce PROPERTIES LABELS examples TIMEOUT 60 ENVIRONMENT NCCL_SOCKET_IFNAME=lo)
