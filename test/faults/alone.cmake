# Read by CTest once it has listed the tests. This one needs a wait to show within a fixed time. Under
# ThreadSanitizer a block is several threads, and beside a busy test each of their barriers gives the core away.
foreach(test IN LISTS faults_test_TESTS)
  if(test MATCHES "^Waits\\.ALateRankIsReportedOnce")
    set_tests_properties(${test} PROPERTIES RUN_SERIAL ON)
  endif()
endforeach()
