# CPack runs this on the staged files, to add what Debian's and Fedora's policies ask differently.

cmake_policy(VERSION 3.22)

if(NOT CPACK_GENERATOR MATCHES "^(DEB|RPM)$")
  return()
endif()

function(compress)
  foreach(file IN LISTS ARGN)
    execute_process(COMMAND gzip -9n ${file} COMMAND_ERROR_IS_FATAL ANY)
  endforeach()
endfunction()

function(finish_deb prefix name)
  set(folder ${prefix}/share/doc/${name})
  string(TIMESTAMP year %Y UTC)
  string(TIMESTAMP now "%a, %d %b %Y %H:%M:%S +0000" UTC)
  file(WRITE ${folder}/copyright "Copyright ${year} The Tutti authors\n\n"
    "Tutti is licensed under the Apache License, Version 2.0, whose text is in\n"
    "/usr/share/common-licenses/Apache-2.0.\n")
  file(WRITE ${folder}/changelog.Debian
    "tutti (${CPACK_PACKAGE_VERSION}-${CPACK_DEBIAN_PACKAGE_RELEASE}) unstable; urgency=medium\n\n"
    "  * Tutti ${CPACK_PACKAGE_VERSION}.\n\n -- ${CPACK_PACKAGE_CONTACT}  ${now}\n")
  compress(${folder}/changelog.Debian)
endfunction()

# Every other package needs the library's, so that one has the licence.
function(finish_rpm prefix name)
  if(name STREQUAL CPACK_RPM_RUNTIME_PACKAGE_NAME)
    file(COPY ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/../LICENSE
      DESTINATION ${prefix}/share/doc/${name}-${CPACK_PACKAGE_VERSION})
  endif()
endfunction()

foreach(component IN LISTS CPACK_COMPONENTS_ALL)
  string(TOUPPER ${component} key)
  set(prefix ${CPACK_TEMPORARY_DIRECTORY}/${component}${CPACK_PACKAGING_INSTALL_PREFIX})
  file(GLOB_RECURSE pages ${prefix}/*.1)
  list(FILTER pages INCLUDE REGEX "/man1/[^/]*$")
  compress(${pages})

  if(CPACK_GENERATOR STREQUAL DEB)
    finish_deb(${prefix} ${CPACK_DEBIAN_${key}_PACKAGE_NAME})
    set(library_mode 644)
  else()
    finish_rpm(${prefix} ${CPACK_RPM_${key}_PACKAGE_NAME})
    # rpmbuild reads the dependencies of executable files only.
    set(library_mode 755)
  endif()
  # The builder's umask has no say in a package.
  execute_process(COMMAND chmod -R u=rwX,go=rX ${prefix} COMMAND_ERROR_IS_FATAL ANY)
  execute_process(COMMAND find ${prefix} -type f -name lib*.so* -exec chmod ${library_mode} {} +
    COMMAND_ERROR_IS_FATAL ANY)
endforeach()
