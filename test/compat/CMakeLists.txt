# It links none of the libraries, and opens them as a client does.
tutti_test(compat tutti_support tutti_headers ${CMAKE_DL_LIBS})
target_compile_definitions(compat_test PRIVATE TUTTI_DROP_INS="${TUTTI_MODULE_DIRECTORY}")
target_link_options(compat_test PRIVATE -rdynamic)
add_dependencies(compat_test tutti_nccl tutti_rccl tutti_nccl1)

if(TUTTI_NVTX_FOLDER)
  add_library(nvtx_profiler MODULE nvtx_profiler.c)
  target_include_directories(nvtx_profiler SYSTEM PRIVATE ${TUTTI_NVTX_FOLDER})
  set_target_properties(nvtx_profiler PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/test)
  add_dependencies(compat_test nvtx_profiler)
endif()
target_compile_definitions(compat_test PRIVATE
  TUTTI_NVTX_PROFILER="$<$<BOOL:${TUTTI_NVTX_FOLDER}>:${PROJECT_BINARY_DIR}/test/libnvtx_profiler.so>")

# The rest do not depend on how the library was compiled, or cannot load a sanitized one.
if(TUTTI_SANITIZE)
  return()
endif()

find_package(Python3 REQUIRED COMPONENTS Interpreter)
find_file(TUTTI_SYSTEM_NCCL_HEADER nccl.h PATHS /usr/local/cuda/include ${Python3_SITELIB}/nvidia/nccl/include)
foreach(suite Exports Headers)
  add_test(NAME ${suite} COMMAND Python3::Interpreter ${CMAKE_CURRENT_SOURCE_DIR}/interface_test.py -v ${suite})
  set_tests_properties(${suite} PROPERTIES LABELS compat TIMEOUT 300 ENVIRONMENT
    "CC=${CMAKE_C_COMPILER};CXX=${CMAKE_CXX_COMPILER};DROP_INS=${TUTTI_MODULE_DIRECTORY};SYSTEM_HEADER=${TUTTI_SYSTEM_NCCL_HEADER}")
endforeach()

find_program(TUTTI_LUAJIT luajit)
if(TUTTI_LUAJIT)
  add_test(NAME LuaModule COMMAND ${TUTTI_LUAJIT} ${CMAKE_CURRENT_SOURCE_DIR}/nccl_test.lua)
  set_tests_properties(LuaModule PROPERTIES LABELS compat TIMEOUT 300 ENVIRONMENT
    "LUA_PATH=${TUTTI_MODULE_DIRECTORY}/?.lua;TUTTI_BACKEND=cpu;NCCL_SOCKET_IFNAME=lo")
endif()
