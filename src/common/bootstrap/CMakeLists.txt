pkg_check_modules(sodium REQUIRED IMPORTED_TARGET GLOBAL libsodium)
tutti_layer(bootstrap tutti_base PkgConfig::sodium)

# Most of the compile time of these small files goes into the headers that they share. Other builds keep them
# apart, since clang-tidy needs a command for each.
if(TUTTI_SANITIZE)
  set_target_properties(tutti_bootstrap PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
endif()
