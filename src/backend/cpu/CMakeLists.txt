tutti_layer(cpu tutti_base)

# The kernels' arithmetic must be exact as written, and is vectorised unless a sanitizer watches it.
target_compile_options(tutti_cpu PRIVATE -ffp-contract=off -fno-trapping-math -fno-strict-aliasing)
if(NOT TUTTI_SANITIZE)
  set_source_files_properties(reduce.cpp PROPERTIES COMPILE_OPTIONS -O3 COMPILE_DEFINITIONS TUTTI_VECTORISE)
endif()
