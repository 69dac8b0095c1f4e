# A small library for each MPI that is installed. The launcher decides which one is loaded.

find_package(Threads REQUIRED)

function(add_mpi kind includes libraries)
  add_library(moiety_${kind} MODULE transport.c collectives.c levels.c pieces.c waiting.c)
  target_link_libraries(moiety_${kind} PRIVATE Threads::Threads)
  target_include_directories(moiety_${kind} SYSTEM PRIVATE ${includes})
  if(NOT SKBUILD) # a wheel depends on no MPI: launcher.c loads the system's
    target_link_libraries(moiety_${kind} PRIVATE ${libraries})
  endif()
  install_module(moiety_${kind})
endfunction()

if(MOIETY_MPI)
  # The MPI whose mpicc is on the path comes first, as on a cluster with modules. One that is not
  # Open MPI is assumed to launch like MPICH, as MPICH's derivatives do.
  find_package(MPI QUIET COMPONENTS C)
  if(MPI_C_FOUND)
    include(CheckSymbolExists)
    set(CMAKE_REQUIRED_LIBRARIES MPI::MPI_C)
    set(CMAKE_REQUIRED_QUIET ON)
    check_symbol_exists(OPEN_MPI mpi.h MPICC_IS_OPEN_MPI)
    if(MPICC_IS_OPEN_MPI)
      add_mpi(openmpi "${MPI_C_INCLUDE_DIRS}" "${MPI_C_LIBRARIES}")
    else()
      add_mpi(mpich "${MPI_C_INCLUDE_DIRS}" "${MPI_C_LIBRARIES}")
    endif()
  endif()

  set(openmpi_package ompi-c)
  set(mpich_package mpich)
  foreach(kind openmpi mpich)
    if(NOT TARGET moiety_${kind})
      pkg_check_modules(${kind} QUIET ${${kind}_package})
      if(${kind}_FOUND)
        add_mpi(${kind} "${${kind}_INCLUDE_DIRS}" "${${kind}_LINK_LIBRARIES}")
      endif()
    endif()
  endforeach()
endif()

foreach(kind openmpi mpich)
  if(NOT TARGET moiety_${kind})
    file(REMOVE ${CMAKE_LIBRARY_OUTPUT_DIRECTORY}/libmoiety_${kind}.so)
  endif()
endforeach()
