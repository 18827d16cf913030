tutti_layer(gpu tutti_base tutti_cpu ${CMAKE_DL_LIBS})

file(RELATIVE_PATH modules ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR}/tutti)
target_compile_definitions(tutti_gpu PRIVATE TUTTI_MODULES_FROM_BIN="${modules}")
