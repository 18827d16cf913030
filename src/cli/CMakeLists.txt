if(NOT TUTTI_COMMAND)
  return()
endif()

# All but the command line is a library, so that tests can link it.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
list(FILTER sources EXCLUDE REGEX "/main\\.cpp$")
add_library(tutti_cli STATIC ${sources})
target_include_directories(tutti_cli PUBLIC ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(tutti_cli PUBLIC tutti_comm tutti_gpu tutti_base tutti_headers ${CMAKE_DL_LIBS})

if(TUTTI_SANITIZE)
  # Its tests take less time than optimising it would.
  target_compile_options(tutti_cli PRIVATE ${TUTTI_UNOPTIMISED})
endif()

find_package(CLI11 REQUIRED)
add_executable(tutti_program main.cpp)
set_target_properties(tutti_program PROPERTIES OUTPUT_NAME tutti)
target_link_libraries(tutti_program PRIVATE tutti_cli CLI11::CLI11)
# Optimising the parser's templates would triple their compile time and gain nothing.
target_compile_options(tutti_program PRIVATE ${TUTTI_UNOPTIMISED})
