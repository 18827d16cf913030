add_library(tutti_headers INTERFACE)
target_include_directories(tutti_headers INTERFACE ${PROJECT_SOURCE_DIR}/include)
target_compile_definitions(tutti_headers INTERFACE TUTTI_NO_TOOLKIT)

tutti_layer(api tutti_headers tutti_comm tutti_memory tutti_profiler)

# Helper threads may outlive a dlclose, so the library is never unloaded. It binds its own references to itself,
# since another NCCL in the process has the same names. rpmlint asks for both kinds of hash table.
add_library(tutti SHARED $<TARGET_OBJECTS:tutti_api>)
add_library(Tutti::tutti ALIAS tutti)
target_include_directories(tutti INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_link_libraries(tutti PRIVATE tutti_api)
target_link_options(tutti PRIVATE LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map
  LINKER:-Bsymbolic LINKER:-z,nodelete LINKER:--no-undefined LINKER:--hash-style=both)
set_target_properties(tutti PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR}
  LINK_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
