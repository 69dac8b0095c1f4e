# The files that `cmake --install` and CPack install, besides the modules. No installed file names
# the prefix, so an installation can be staged or moved.
install(TARGETS moiety_cli)
install(TARGETS moiety EXPORT moiety INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY ../include/moiety TYPE INCLUDE)
install(FILES ../README.md ../CHANGELOG.md TYPE DOC)
install(DIRECTORY ../docs ../examples TYPE DOC PATTERN *.sh PERMISSIONS
        OWNER_READ OWNER_WRITE OWNER_EXECUTE GROUP_READ GROUP_EXECUTE WORLD_READ WORLD_EXECUTE)

set(prefix ${CMAKE_INSTALL_PREFIX})
file(RELATIVE_PATH prefix_from_pc ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig ${prefix})
string(REGEX REPLACE "/$" "" prefix_from_pc ${prefix_from_pc})
file(RELATIVE_PATH libdir_from_prefix ${prefix} ${CMAKE_INSTALL_FULL_LIBDIR})
file(RELATIVE_PATH includedir_from_prefix ${prefix} ${CMAKE_INSTALL_FULL_INCLUDEDIR})
configure_file(moiety.pc.in moiety.pc @ONLY)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/moiety.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)

include(CMakePackageConfigHelpers)
write_basic_package_version_file(moietyConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/moiety)
install(EXPORT moiety NAMESPACE moiety:: FILE moietyConfig.cmake DESTINATION ${package_folder})
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/moietyConfigVersion.cmake DESTINATION ${package_folder})

# The .deb. MPI and CUDA are loaded only when a run asks for them, so it depends on neither.
set(launchers "")
if(TARGET moiety_openmpi)
  list(APPEND launchers openmpi-bin)
endif()
if(TARGET moiety_mpich)
  list(APPEND launchers mpich)
endif()
list(JOIN launchers " | " any_launcher)
string(JOIN ", " CPACK_DEBIAN_PACKAGE_RECOMMENDS python3-jinja2 ${any_launcher})

set(suggested "")
if(TARGET moiety_cuda) # NVIDIA's and Debian's package names differ
  set(cuda ${CUDAToolkit_VERSION_MAJOR})
  list(APPEND suggested "libcublas-${cuda}-${CUDAToolkit_VERSION_MINOR} | libcublaslt${cuda}")
endif()
if(TARGET moiety_nccl)
  list(APPEND suggested libnccl2)
endif()
list(JOIN suggested ", " CPACK_DEBIAN_PACKAGE_SUGGESTS)

set(CPACK_GENERATOR DEB)
set(CPACK_VERBATIM_VARIABLES ON)
set(CPACK_STRIP_FILES ON)
set(CPACK_PACKAGE_DESCRIPTION_SUMMARY ${PROJECT_DESCRIPTION})
set(CPACK_DEBIAN_PACKAGE_DESCRIPTION
    "moiety trains Mixture-of-Experts transformers, on one process or many, into
folders that Hugging Face transformers opens. This package has the command,
the C library with its header, the manual and the examples.")
set(CPACK_DEBIAN_PACKAGE_SECTION science)
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_INSTALL_DEFAULT_DIRECTORY_PERMISSIONS
    OWNER_READ OWNER_WRITE OWNER_EXECUTE GROUP_READ GROUP_EXECUTE WORLD_READ WORLD_EXECUTE)

get_target_property(soversion moiety SOVERSION)
set(control ${CMAKE_CURRENT_BINARY_DIR}/debian)
file(WRITE ${control}/control "") # dpkg-shlibdeps requires this file
file(WRITE ${control}/triggers "activate-noawait ldconfig\n")
file(WRITE ${control}/shlibs "libmoiety ${soversion} moiety (>= ${PROJECT_VERSION})\n")
set(CPACK_DEBIAN_PACKAGE_CONTROL_EXTRA ${control}/triggers ${control}/shlibs)
set(CPACK_DEBIAN_PACKAGE_CONTROL_STRICT_PERMISSION ON)

set(CPACK_PROJECT_CONFIG_FILE ${CMAKE_CURRENT_SOURCE_DIR}/deb.cmake)
set(CPACK_MOIETY_BUILD ${PROJECT_BINARY_DIR})
include(CPack)
