tutti_test(faults tutti_support tutti_api)
target_sources(faults_test PRIVATE ../common/bootstrap/failing_allocation.cpp)
target_compile_definitions(faults_test PRIVATE TUTTI_PROGRAM="$<TARGET_FILE:tutti_program>")
add_dependencies(faults_test tutti_program)
