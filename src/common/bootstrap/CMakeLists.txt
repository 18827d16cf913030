pkg_check_modules(sodium REQUIRED IMPORTED_TARGET GLOBAL libsodium)
tutti_layer(bootstrap tutti_base PkgConfig::sodium)
