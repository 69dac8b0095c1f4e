# Builds the fuzz targets, and a copy of the library that clang instruments. scripts/fuzz.sh runs it.
cmake_minimum_required(VERSION 3.18)
project(moiety_fuzz LANGUAGES C)

set(MOIETY_MPI OFF CACHE BOOL "")
set(MOIETY_SANITIZE ON CACHE BOOL "")
add_subdirectory(../.. library EXCLUDE_FROM_ALL)
foreach(part engine others)
  target_compile_options(${part} PRIVATE -fsanitize=fuzzer-no-link)
endforeach()
# Tracing the comparisons in the engine is slow, and seldom finds new paths.
target_compile_options(engine PRIVATE -fno-sanitize-coverage=trace-cmp -Wno-pass-failed)
# The kernels read no file, and sanitizing their unrolled loops would take minutes.
foreach(isa portable avx2 avx512 neon)
  if(TARGET kernels_${isa})
    target_compile_options(kernels_${isa} PRIVATE -fno-sanitize=all -Wno-pass-failed)
  endif()
endforeach()

set(CMAKE_C_STANDARD 11)
add_compile_options(-O1 -g -Wall -Wextra -Wno-missing-field-initializers
                    -fsanitize=address,undefined -fno-sanitize-recover=all)
add_compile_definitions(_GNU_SOURCE _FILE_OFFSET_BITS=64)
add_link_options(-fsanitize=address,undefined,fuzzer)
include_directories(../../include ../../src)
link_libraries(moiety_static)

add_library(harness OBJECT harness.c mutator.c workloads.c)
foreach(target config idx json json_lines log npy record run safetensors tokenizer)
  add_executable(fuzz_${target} ${target}.c)
  target_link_libraries(fuzz_${target} PRIVATE harness)
endforeach()
