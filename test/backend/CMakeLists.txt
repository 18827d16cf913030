if(EXISTS ${PROJECT_SOURCE_DIR}/src/common/gpu/CMakeLists.txt)
  tutti_test(backend tutti_support tutti_gpu)
endif()
