tutti_layer(gpu tutti_base tutti_cpu ${CMAKE_DL_LIBS})
