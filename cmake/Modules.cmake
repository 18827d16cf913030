# A GPU back end is a module: its folder's host code, the shared host code, and the kernel.

# Compiles the kernel with `ARGN`, a compiler and its flags. CMake's own HIP language does not find Debian's
# toolchain, so both vendors' compilers are plain commands.
function(tutti_kernel object)
  set(source ${PROJECT_SOURCE_DIR}/kernels/kernel.cu)
  cmake_path(GET object FILENAME name)
  add_custom_command(OUTPUT ${object} DEPENDS ${source} DEPFILE ${object}.d VERBATIM COMMENT "Compiling ${name}"
    COMMAND ${ARGN} -std=c++20 -O3 -I${PROJECT_SOURCE_DIR} -MD -MF ${object}.d -c ${source} -o ${object})
endfunction()

# Makes lib/tutti/libtutti_<name>.so. The arguments after the kernel's object are what it links.
function(tutti_module name kernel)
  file(GLOB sources CONFIGURE_DEPENDS *.cpp ../shared/*.cpp)
  add_library(tutti_${name} MODULE ${sources} ${kernel})
  set_target_properties(tutti_${name} PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${TUTTI_MODULE_DIRECTORY})
  target_include_directories(tutti_${name} PRIVATE .)
  target_link_libraries(tutti_${name} PRIVATE tutti_base ${ARGN})
  target_link_options(tutti_${name} PRIVATE -Wl,--no-undefined -Wl,--exclude-libs,ALL)
endfunction()
