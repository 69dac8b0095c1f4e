cmake_minimum_required(VERSION 3.18)
project(moiety VERSION 0.1.0 LANGUAGES C)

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

if(MOIETY_CUDA AND NOT MOIETY_ENGINE_ONLY AND NOT MOIETY_SANITIZE)
  include(scripts/cuda.cmake)
endif()

# The same bits everywhere rest on the first two flags. They come after the user's, and so win.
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
  add_link_options(-fsanitize=address,undefined)
endif()
include_directories(include)

include(GNUInstallDirs)
find_package(OpenMP REQUIRED COMPONENTS C)
add_subdirectory(src)

if(NOT MOIETY_ENGINE_ONLY)
  file(GLOB cli_sources CONFIGURE_DEPENDS cli/*.c)
  list(FILTER cli_sources EXCLUDE REGEX "/main\\.c$")
  add_library(commands OBJECT ${cli_sources})
  target_link_libraries(commands PUBLIC moiety_static PkgConfig::JANSSON m)
  add_executable(moiety_cli cli/main.c)
  set_target_properties(moiety_cli PROPERTIES OUTPUT_NAME moiety)
  target_link_libraries(moiety_cli PRIVATE commands)
  add_subdirectory(python)

  add_executable(checkpoint_timer EXCLUDE_FROM_ALL bench/checkpoint_timer.c)
  target_link_libraries(checkpoint_timer PRIVATE moiety)

  install(TARGETS moiety_cli moiety)
  install(DIRECTORY include/moiety TYPE INCLUDE)
endif()

# For `make bench`. Unlike the library, it is built for this very processor, and may fuse freely.
add_executable(fma_limit EXCLUDE_FROM_ALL bench/fma_limit.c)
target_compile_options(fma_limit PRIVATE -march=native -ffp-contract=fast)
target_link_libraries(fma_limit PRIVATE OpenMP::OpenMP_C)

if(MOIETY_TESTS)
  enable_testing()
  add_subdirectory(tests/c)
  if(WITH_CUDA)
    add_subdirectory(tests/cuda)
  endif()
endif()
