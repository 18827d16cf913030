# A library built with a sanitizer cannot be preloaded into Python.
if(TUTTI_SANITIZE)
  return()
endif()

find_package(Python3 REQUIRED COMPONENTS Interpreter)
add_test(NAME Manual COMMAND Python3::Interpreter ${CMAKE_CURRENT_SOURCE_DIR}/manual_test.py -v)
set_tests_properties(Manual PROPERTIES LABELS manual TIMEOUT 300
  ENVIRONMENT "BUILD=${PROJECT_BINARY_DIR};CC=${CMAKE_C_COMPILER}")
