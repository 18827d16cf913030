tutti_test(collectives tutti_support tutti_api)
add_dependencies(collectives_test strict_plugins)

# The suite again on other kernels. They come first, so the linker takes none of the usual ones.
if(TARGET tutti_cpu_gpu_passes)
  add_executable(gpu_passes_test $<TARGET_OBJECTS:tutti_cpu_gpu_passes> $<TARGET_OBJECTS:collectives_test>)
  set_target_properties(gpu_passes_test PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/test)
  target_link_libraries(gpu_passes_test PRIVATE $<TARGET_PROPERTY:collectives_test,LINK_LIBRARIES>)
  add_dependencies(gpu_passes_test collectives_test)
  # These run on GPUs, are slow, or vary only the host's transport.
  set(others "*/cuda*:*/hip*:*/mixed*:HugeCounts.*:*dev_shm*:*namespaces*:*plugin*:*shm_locality*")
  foreach(shard RANGE 7)
    add_test(NAME gpu_passes.${shard} COMMAND gpu_passes_test --gtest_filter=-${others})
    set_tests_properties(gpu_passes.${shard} PROPERTIES LABELS gpu_passes TIMEOUT 300
      ENVIRONMENT "NCCL_SOCKET_IFNAME=lo;SUITE_EFFORT=0.05;GTEST_TOTAL_SHARDS=8;GTEST_SHARD_INDEX=${shard}")
  endforeach()
endif()
