tutti_test(faults tutti_support tutti_api)
target_sources(faults_test PRIVATE ../common/bootstrap/failing_allocation.cpp)
target_compile_definitions(faults_test PRIVATE TUTTI_PROGRAM="$<TARGET_FILE:tutti_program>")
add_dependencies(faults_test tutti_program)
# It needs a wait to show within a fixed time. Under ThreadSanitizer a block is several threads, and beside a
# busy test each of their barriers gives the core away.
tutti_run_alone(faults "^Waits.ALateRankIsReportedOnce")
