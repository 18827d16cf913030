# A layer is one folder of sources, built as the static library tutti_<name>.

# Makes a layer from the current folder and its subfolders. The arguments after the name are what it links.
function(tutti_layer name)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
  add_library(tutti_${name} STATIC ${sources})
  target_include_directories(tutti_${name} PUBLIC ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR}/src/common)
  target_link_libraries(tutti_${name} PUBLIC ${ARGN})
endfunction()

# Makes the GoogleTest program <name>_test from the current folder. The arguments after the name are what
# it links.
function(tutti_test name)
  file(GLOB sources CONFIGURE_DEPENDS *.cpp)
  add_executable(${name}_test ${sources})
  set_target_properties(${name}_test PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/test)
  target_include_directories(${name}_test PRIVATE ${PROJECT_SOURCE_DIR}/test)
  target_link_libraries(${name}_test PRIVATE ${ARGN} GTest::gmock GTest::gtest_main)
  target_compile_options(${name}_test PRIVATE ${TUTTI_TEST_FLAGS})
  if(TARGET tutti_precompiled)
    target_precompile_headers(${name}_test REUSE_FROM tutti_precompiled)
  endif()
  gtest_discover_tests(${name}_test DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60 NO_PRETTY_VALUES
    PROPERTIES TIMEOUT 300 LABELS ${name} ENVIRONMENT NCCL_SOCKET_IFNAME=lo)
endfunction()

# Runs those of a tutti_test's cases that match a pattern with no other test beside them. Only CTest knows their names.
function(tutti_run_alone name pattern)
  set(script ${CMAKE_CURRENT_BINARY_DIR}/${name}_alone.cmake)
  file(CONFIGURE OUTPUT ${script} @ONLY CONTENT [[
foreach(test IN LISTS @name@_test_TESTS)
  if(test MATCHES "@pattern@")
    set_tests_properties(${test} PROPERTIES RUN_SERIAL ON)
  endif()
endforeach()
]])
  set_property(DIRECTORY APPEND PROPERTY TEST_INCLUDE_FILES ${script})
endfunction()

# Adds each folder below the current one that has a CMakeLists.txt, down to two levels.
function(tutti_add_folders)
  file(GLOB lists CONFIGURE_DEPENDS */CMakeLists.txt */*/CMakeLists.txt)
  foreach(list IN LISTS lists)
    cmake_path(GET list PARENT_PATH folder)
    add_subdirectory(${folder})
  endforeach()
endfunction()
