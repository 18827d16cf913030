tutti_test(backend tutti_support tutti_gpu)

add_library(fake_driver MODULE fake_driver/cuda.c)
set_target_properties(fake_driver PROPERTIES OUTPUT_NAME cuda SUFFIX .so.1
  LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/fake_driver)
target_compile_definitions(backend_test PRIVATE TUTTI_FAKE_DRIVER="$<TARGET_FILE_DIR:fake_driver>")
add_dependencies(backend_test fake_driver)

find_package(Python3 REQUIRED COMPONENTS Interpreter)
if(TARGET tutti_cuda)
  find_package(CUDAToolkit REQUIRED QUIET)
  find_path(TUTTI_CUDA_TYPEDEFS cudaTypedefs.h HINTS ${CUDAToolkit_INCLUDE_DIRS} REQUIRED)
  add_test(NAME CudaImports COMMAND Python3::Interpreter ${CMAKE_CURRENT_SOURCE_DIR}/cuda_imports_test.py
    $<TARGET_FILE:tutti_cuda> ${TUTTI_CUDA_TYPEDEFS})
  get_target_property(folder tutti_cuda BINARY_DIR)
  add_test(NAME CudaCode COMMAND Python3::Interpreter ${CMAKE_CURRENT_SOURCE_DIR}/cuda_code_test.py ${folder}/stages)
  set_tests_properties(CudaImports CudaCode PROPERTIES LABELS backend SKIP_RETURN_CODE 77 TIMEOUT 120)
endif()

if(TARGET tutti_hip)
  get_target_property(flags tutti_hip TUTTI_KERNEL_FLAGS)
  add_test(NAME KeptGuards COMMAND Python3::Interpreter ${CMAKE_CURRENT_SOURCE_DIR}/kept_guards_test.py ${flags})
  set_tests_properties(KeptGuards PROPERTIES LABELS backend SKIP_RETURN_CODE 77 TIMEOUT 120)

  get_target_property(folder tutti_hip BINARY_DIR)
  get_target_property(targets tutti_hip TUTTI_TARGETS)
  foreach(target IN LISTS targets)
    add_test(NAME AmdCode.${target} COMMAND Python3::Interpreter ${CMAKE_CURRENT_SOURCE_DIR}/amd_code_test.py
      ${TUTTI_HIP_COMPILER} ${folder}/${target}.hsaco)
    set_tests_properties(AmdCode.${target} PROPERTIES LABELS backend TIMEOUT 120)
  endforeach()
endif()
