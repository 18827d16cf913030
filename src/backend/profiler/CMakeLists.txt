tutti_layer(profiler ${CMAKE_DL_LIBS})

# NVTX is only headers, so the library still needs nothing of NVIDIA's to load.
find_path(TUTTI_NVTX_FOLDER nvtx3/nvToolsExt.h PATHS ENV CUDA_HOME /usr/local/cuda PATH_SUFFIXES include)
if(TUTTI_NVTX_FOLDER)
  target_include_directories(tutti_profiler SYSTEM PRIVATE ${TUTTI_NVTX_FOLDER})
  target_compile_definitions(tutti_profiler PRIVATE TUTTI_HAS_NVTX=1)
endif()
