cmake_minimum_required(VERSION 3.18)
project(moiety VERSION 0.1.0 LANGUAGES NONE
        DESCRIPTION "Mixture-of-Experts training with the same bits on any parallel layout")

include(packaging/missing.cmake)
string(REGEX MATCH "[^ ]+" named "$ENV{CC}") # pip names Python's compiler, installed or not
find_program(ANY_C_COMPILER NAMES ${named} cc gcc clang)
if(NOT ANY_C_COMPILER AND NOT CMAKE_C_COMPILER)
  stop_for_missing("a C compiler")
endif()
enable_language(C)

option(MOIETY_MPI "Build for each MPI that is installed" ON)
option(MOIETY_CUDA "Build for NVIDIA GPUs, if nvcc is installed" ON)
option(MOIETY_TESTS "Build the C tests" OFF)
option(MOIETY_SANITIZE "Build with AddressSanitizer and UBSan" OFF)
option(MOIETY_WERROR "Treat warnings as errors" OFF)
option(MOIETY_ENGINE_ONLY "Build only the arithmetic, which needs no library to cross-compile" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_C_FLAGS_RELEASE "-O2 -g1")
set(CMAKE_C_STANDARD 11)
set(CMAKE_C_EXTENSIONS OFF)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_INSTALL_RPATH_USE_LINK_PATH ON) # for an MPI, say, that is not in the system's folders

if(MOIETY_CUDA AND NOT MOIETY_ENGINE_ONLY AND NOT MOIETY_SANITIZE)
  include(scripts/cuda.cmake)
endif()

# Bitwise reproducibility needs the first two flags. They follow the user's flags, to override them.
set(host_flags -fno-fast-math -ffp-contract=off -fno-math-errno
               -Wall -Wextra -Wshadow -Wconversion -Wno-missing-field-initializers)
if(MOIETY_WERROR)
  list(APPEND host_flags -Werror)
endif()
add_compile_options("$<$<COMPILE_LANGUAGE:C,CXX>:${host_flags}>"
                    "$<$<COMPILE_LANGUAGE:C>:-Wstrict-prototypes;-Wmissing-prototypes>")
add_compile_definitions(_GNU_SOURCE _FILE_OFFSET_BITS=64)
if(MOIETY_SANITIZE)
  add_compile_options(-O1 -fsanitize=address,undefined -fno-sanitize-recover=all)
  # Without this, GCC at -O1 emits no vzeroupper, and SSE code is then very slow on Intel CPUs.
  add_compile_options($<$<C_COMPILER_ID:GNU>:-fexpensive-optimizations>)
  add_link_options(-fsanitize=address,undefined)
endif()
include_directories(include)

include(GNUInstallDirs)

# A module is loaded only when it is needed, from the folders that src/base/module.c searches.
function(install_module target)
  if(SKBUILD)
    install(TARGETS ${target} DESTINATION moiety COMPONENT python)
  else()
    install(TARGETS ${target} DESTINATION ${CMAKE_INSTALL_LIBDIR}/moiety)
  endif()
endfunction()

find_package(OpenMP COMPONENTS C)
if(NOT OpenMP_C_FOUND)
  stop_for_missing("OpenMP, which gcc has and clang gets from libomp-dev")
endif()
add_subdirectory(src)

if(NOT MOIETY_ENGINE_ONLY)
  file(GLOB cli_sources CONFIGURE_DEPENDS cli/*.c)
  list(FILTER cli_sources EXCLUDE REGEX "/main\\.c$")
  add_library(commands OBJECT ${cli_sources})
  target_include_directories(commands PUBLIC src) # for formats/json.h
  target_link_libraries(commands PUBLIC moiety_static)
  add_executable(moiety_cli cli/main.c)
  set_target_properties(moiety_cli PROPERTIES OUTPUT_NAME moiety)
  target_link_libraries(moiety_cli PRIVATE commands)
  add_subdirectory(python)

  foreach(timer checkpoint_timer generate_timer records_timer)
    add_executable(${timer} EXCLUDE_FROM_ALL bench/${timer}.c)
    target_link_libraries(${timer} PRIVATE moiety)
  endforeach()

  if(NOT SKBUILD)
    add_subdirectory(packaging)
  endif()
endif()

# Programs for `make bench`. Unlike the library, they use -march=native and may contract to FMA.
foreach(limit fma_limit read_limit)
  add_executable(${limit} EXCLUDE_FROM_ALL bench/${limit}.c)
  target_compile_options(${limit} PRIVATE -march=native -ffp-contract=fast)
  target_link_libraries(${limit} PRIVATE OpenMP::OpenMP_C)
endforeach()

if(MOIETY_TESTS)
  enable_testing()
  add_subdirectory(tests/c)
  if(WITH_CUDA)
    add_subdirectory(tests/cuda)
  endif()
endif()
