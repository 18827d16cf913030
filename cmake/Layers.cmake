# A layer is one folder of sources, built as the static library tutti_<name>.

# Parsing system headers is over a third of a typical file's compile time, so targets share a precompiled copy.
# `holder` is layer_headers or test_headers: a library or a program, to get its users' code-generation flags.
function(tutti_share_headers target holder)
  # ccache would stop caching. Otherwise wait for the end of the folder, when the target's flags are known.
  if(NOT CMAKE_CXX_COMPILER_LAUNCHER)
    cmake_language(EVAL CODE "cmake_language(DEFER CALL tutti_share_headers_now ${target} ${holder})")
  endif()
endfunction()

function(tutti_share_headers_now target holder)
  # GCC does not promise to honour flags that differ from the header's, and the kernels' bits depend on theirs.
  get_directory_property(common DIRECTORY ${PROJECT_SOURCE_DIR} COMPILE_OPTIONS)
  get_target_property(options ${target} COMPILE_OPTIONS)
  if(NOT options STREQUAL common)
    return()
  endif()
  get_target_property(sources ${target} SOURCES)
  foreach(source IN LISTS sources)
    get_source_file_property(options ${source} COMPILE_OPTIONS)
    if(options)
      set_source_files_properties(${source} PROPERTIES SKIP_PRECOMPILE_HEADERS ON)
    endif()
  endforeach()

  if(NOT TARGET ${holder})
    set(folder ${PROJECT_BINARY_DIR}/precompiled)
    file(CONFIGURE OUTPUT ${folder}/empty.cpp CONTENT "")
    if(holder STREQUAL test_headers)
      add_executable(${holder} EXCLUDE_FROM_ALL ${folder}/empty.cpp)
      set_target_properties(${holder} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${folder})
      target_link_libraries(${holder} PRIVATE GTest::gmock GTest::gtest_main)
      target_precompile_headers(${holder} PRIVATE <gmock/gmock.h> <gtest/gtest.h>)
    else()
      add_library(${holder} STATIC EXCLUDE_FROM_ALL ${folder}/empty.cpp)
    endif()
    target_precompile_headers(${holder} PRIVATE <algorithm> <atomic> <chrono> <condition_variable> <functional>
      <map> <memory> <mutex> <optional> <span> <string> <system_error> <thread> <unordered_map> <vector>)
  endif()
  target_precompile_headers(${target} REUSE_FROM ${holder})
  # A file whose macros do not fit parses the headers itself.
  set_target_properties(${target} PROPERTIES PCH_WARN_INVALID OFF)
endfunction()

# Makes a layer from the current folder and its subfolders. The arguments after the name are what it links.
function(tutti_layer name)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
  add_library(tutti_${name} STATIC ${sources})
  target_include_directories(tutti_${name} PUBLIC ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR}/src/common)
  target_link_libraries(tutti_${name} PUBLIC ${ARGN})
  tutti_share_headers(tutti_${name} layer_headers)
endfunction()

# Makes the GoogleTest program <name>_test from the current folder. The arguments after the name are what
# it links.
function(tutti_test name)
  file(GLOB sources CONFIGURE_DEPENDS *.cpp)
  add_executable(${name}_test ${sources})
  set_target_properties(${name}_test PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/test)
  target_include_directories(${name}_test PRIVATE ${PROJECT_SOURCE_DIR}/test)
  target_link_libraries(${name}_test PRIVATE ${ARGN} GTest::gmock GTest::gtest_main)
  tutti_share_headers(${name}_test test_headers)
  gtest_discover_tests(${name}_test DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60 NO_PRETTY_VALUES
    PROPERTIES TIMEOUT 300 LABELS ${name} ENVIRONMENT NCCL_SOCKET_IFNAME=lo)
endfunction()

# Adds each folder below the current one that has a CMakeLists.txt, down to two levels.
function(tutti_add_folders)
  file(GLOB lists CONFIGURE_DEPENDS */CMakeLists.txt */*/CMakeLists.txt)
  foreach(list IN LISTS lists)
    cmake_path(GET list PARENT_PATH folder)
    add_subdirectory(${folder})
  endforeach()
endfunction()
