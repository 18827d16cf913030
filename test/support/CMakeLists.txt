# What the test programs share. A program names tutti_api or tutti_gpu after it, for the parts that it uses.
file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_library(tutti_support STATIC ${sources})
target_include_directories(tutti_support PUBLIC ${PROJECT_SOURCE_DIR}/test ${PROJECT_SOURCE_DIR}/include)
target_link_libraries(tutti_support PUBLIC tutti_base GTest::gtest)
target_compile_definitions(tutti_support PUBLIC TUTTI_TEST_SANITIZERS="${TUTTI_SANITIZE}")

# The reference rounds after every operation.
set_source_files_properties(reference.cpp PROPERTIES COMPILE_OPTIONS -ffp-contract=off)
# A program that does not link the API must be able to leave these out.
set_source_files_properties(team.cpp trial.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
