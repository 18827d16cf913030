find_package(GTest REQUIRED)
include(GoogleTest)

# A compiler cache, which turns unity builds off, cannot use a precompiled header either.
if(TUTTI_UNITY)
  file(CONFIGURE OUTPUT empty.cxx CONTENT "")
  add_library(tutti_precompiled OBJECT ${CMAKE_CURRENT_BINARY_DIR}/empty.cxx)
  set_target_properties(tutti_precompiled PROPERTIES POSITION_INDEPENDENT_CODE OFF UNITY_BUILD OFF)
  target_link_libraries(tutti_precompiled PRIVATE tutti_dependencies GTest::gmock)
  target_compile_options(tutti_precompiled PRIVATE ${CMAKE_CXX_COMPILE_OPTIONS_PIE} ${TUTTI_TEST_FLAGS})
  target_precompile_headers(tutti_precompiled PRIVATE support/precompiled.hpp)
endif()

tutti_add_folders()
