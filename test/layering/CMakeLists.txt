find_package(Python3 REQUIRED COMPONENTS Interpreter)
add_test(NAME Layering.IncludesPointOneWay COMMAND Python3::Interpreter ${CMAKE_CURRENT_SOURCE_DIR}/layering_test.py)
set_tests_properties(Layering.IncludesPointOneWay PROPERTIES LABELS layering TIMEOUT 60)
