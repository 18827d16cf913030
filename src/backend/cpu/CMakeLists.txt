tutti_layer(cpu tutti_base)

# The kernels' arithmetic must be exact as written, and is vectorised unless a sanitizer watches it.
target_compile_options(tutti_cpu PRIVATE -ffp-contract=off -fno-trapping-math -fno-strict-aliasing)
if(CMAKE_CXX_COMPILER_ID STREQUAL Clang AND CMAKE_CXX_COMPILER_VERSION VERSION_GREATER_EQUAL 15)
  target_compile_options(tutti_cpu PRIVATE ${TUTTI_KEEP_GUARDS})
endif()
if(NOT TUTTI_SANITIZE)
  set_source_files_properties(reduce.cpp PROPERTIES COMPILE_OPTIONS -O3 COMPILE_DEFINITIONS TUTTI_VECTORISE)
endif()

# The same sources once more, from the Clang and with the passes that optimise AMD's kernel.
if(TUTTI_GPU_PASSES)
  get_target_property(sources tutti_cpu SOURCES)
  add_library(tutti_cpu_gpu_passes OBJECT ${sources})
  target_link_libraries(tutti_cpu_gpu_passes PRIVATE tutti_base)
  target_compile_options(tutti_cpu_gpu_passes PRIVATE $<TARGET_PROPERTY:tutti_cpu,COMPILE_OPTIONS> ${TUTTI_KEEP_GUARDS} -w)
  set_target_properties(tutti_cpu_gpu_passes PROPERTIES EXPORT_COMPILE_COMMANDS OFF
    CXX_COMPILER_LAUNCHER "${PROJECT_SOURCE_DIR}/scripts/compile-as-for-gpus;${TUTTI_GPU_PASSES}")
endif()
