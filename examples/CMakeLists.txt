foreach(name all_reduce launched survive_kill)
  add_executable(${name}_example ${name}.c)
  set_target_properties(${name}_example PROPERTIES OUTPUT_NAME ${name}
    RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
  target_link_libraries(${name}_example PRIVATE Tutti::tutti)
  # The examples call no GPU runtime, so nccl.h need not include one's header.
  target_compile_definitions(${name}_example PRIVATE TUTTI_NO_TOOLKIT)
endforeach()

foreach(name all_reduce survive_kill)
  add_test(NAME examples.${name} COMMAND ${name}_example)
  set_tests_properties(examples.${name} PROPERTIES LABELS examples TIMEOUT 60 ENVIRONMENT NCCL_SOCKET_IFNAME=lo)
endforeach()

set(launch ${CMAKE_CURRENT_SOURCE_DIR}/launch)
add_test(NAME examples.mpirun COMMAND env PORT=29610 OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
  OMPI_MCA_oob_tcp_if_include=lo ${launch}-mpirun 127.0.0.1:3 $<TARGET_FILE:launched_example>)
add_test(NAME examples.torchrun COMMAND env PORT=29620 TUTTI_SECRET=example
  ${launch}-torchrun 127.0.0.1 1 0 3 $<TARGET_FILE:launched_example>)
# The shell gives 127 for a launcher that is not installed.
set_tests_properties(examples.mpirun examples.torchrun PROPERTIES LABELS examples TIMEOUT 120
  ENVIRONMENT NCCL_SOCKET_IFNAME=lo SKIP_RETURN_CODE 127)
