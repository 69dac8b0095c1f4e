# Builds the library that the Python package loads. It holds all of libmoiety, the command, and the
# private interface in native/.
file(GLOB native_sources CONFIGURE_DEPENDS native/*.c)
add_library(moiety_python MODULE ${native_sources})
target_include_directories(moiety_python PRIVATE ../src ..)
target_link_libraries(moiety_python PRIVATE commands)
# -Bsymbolic makes it call its own functions even if the process has loaded another libmoiety.
# --whole-archive keeps the public functions that only Python calls.
target_link_options(moiety_python PRIVATE -Wl,-Bsymbolic -Wl,--no-undefined)
target_link_libraries(moiety_python PRIVATE -Wl,--whole-archive moiety_static -Wl,--no-whole-archive)
set_target_properties(moiety_python PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})

if(SKBUILD)
  add_custom_target(wheel_libraries)
  foreach(library moiety_python moiety_openmpi moiety_mpich moiety_cuda moiety_nccl)
    if(TARGET ${library})
      add_dependencies(wheel_libraries ${library})
    endif()
  endforeach()
  install_module(moiety_python)
  return()
endif()

# Outside a wheel, the package is a folder of symbolic links, for use with PYTHONPATH=build/python.
set(package ${CMAKE_CURRENT_BINARY_DIR}/moiety)
file(GLOB entries CONFIGURE_DEPENDS moiety/*.py moiety/py.typed moiety/torch)
file(REMOVE_RECURSE ${package})
file(MAKE_DIRECTORY ${package})
foreach(entry IN LISTS entries ITEMS ${PROJECT_BINARY_DIR}/libmoiety_python.so)
  get_filename_component(name ${entry} NAME)
  file(CREATE_LINK ${entry} ${package}/${name} SYMBOLIC)
endforeach()
