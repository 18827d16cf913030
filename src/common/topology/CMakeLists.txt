pkg_check_modules(HWLOC REQUIRED IMPORTED_TARGET hwloc>=2.5)
tutti_layer(topology tutti_base PkgConfig::HWLOC ${CMAKE_DL_LIBS})
