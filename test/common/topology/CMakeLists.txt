# This code has no threads.
if(TUTTI_SANITIZE STREQUAL thread)
  return()
endif()

add_library(fake_nvml MODULE fake_nvml/nvml.cpp)
set_target_properties(fake_nvml PROPERTIES CXX_VISIBILITY_PRESET default
  LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/test)

tutti_test(topology tutti_topology)
add_dependencies(topology_test fake_nvml)
target_compile_definitions(topology_test PRIVATE FAKE_NVML="$<TARGET_FILE:fake_nvml>")
