foreach(name all_reduce survive_kill)
  add_executable(${name}_example ${name}.c)
  set_target_properties(${name}_example PROPERTIES OUTPUT_NAME ${name}
    RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
  target_link_libraries(${name}_example PRIVATE Tutti::tutti)
  # The examples call no GPU runtime, so nccl.h need not include one's header.
  target_compile_definitions(${name}_example PRIVATE TUTTI_NO_TOOLKIT)

  add_test(NAME examples.${name} COMMAND ${name}_example)
  set_tests_properties(examples.${name} PROPERTIES LABELS examples TIMEOUT 60 ENVIRONMENT NCCL_SOCKET_IFNAME=lo)
endforeach()
