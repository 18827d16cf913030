# Another project's programs cannot link a sanitized library.
if(TUTTI_SANITIZE OR NOT TUTTI_INSTALL)
  return()
endif()

find_package(Python3 REQUIRED COMPONENTS Interpreter)
foreach(suite Installed FromSource)
  add_test(NAME packaging.${suite} COMMAND Python3::Interpreter ${CMAKE_CURRENT_SOURCE_DIR}/install_test.py -v ${suite})
  set_tests_properties(packaging.${suite} PROPERTIES LABELS packaging TIMEOUT 900
    ENVIRONMENT "BUILD=${PROJECT_BINARY_DIR};CC=${CMAKE_C_COMPILER}")
endforeach()
