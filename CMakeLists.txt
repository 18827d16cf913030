cmake_minimum_required(VERSION 3.22)
project(Tutti VERSION 0.1.0 LANGUAGES C CXX DESCRIPTION "Collective communication for NVIDIA and AMD GPUs")

list(PREPEND CMAKE_MODULE_PATH ${PROJECT_SOURCE_DIR}/cmake)
include(Options)
include(Layers)

add_subdirectory(src)

if(TUTTI_INSTALL)
  include(Install)
  if(PROJECT_IS_TOP_LEVEL AND TUTTI_COMMAND)
    include(Packages)
  endif()
endif()

if(TUTTI_TESTS)
  enable_testing()
  add_subdirectory(test)
  if(NOT TUTTI_SANITIZE)
    add_subdirectory(benchmarks)
  endif()
endif()
