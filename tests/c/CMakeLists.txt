file(GLOB operation_sources CONFIGURE_DEPENDS operations/*.c)
list(FILTER operation_sources EXCLUDE REGEX "/main\\.c$")
add_library(operation_tests OBJECT ${operation_sources})
target_include_directories(operation_tests PUBLIC ${PROJECT_SOURCE_DIR}/src)
add_executable(test_operations operations/main.c)
target_link_libraries(test_operations PRIVATE operation_tests moiety_static)
add_test(NAME operations COMMAND test_operations)
if(MOIETY_SANITIZE) # `make test` runs only the fastest kernels under the sanitizers.
  set_tests_properties(operations PROPERTIES LABELS slow)
  add_test(NAME fastest_operations COMMAND test_operations --digests)
endif()

# The matrix units' microkernels are compiled again over emulated intrinsics.
set(units ${PROJECT_SOURCE_DIR}/src/compute/cpu/units)
add_library(emulated_units OBJECT ${units}/amx.c ${units}/avx512_bf16.c)
target_include_directories(emulated_units PRIVATE ${PROJECT_SOURCE_DIR}/src bf16)
target_compile_definitions(emulated_units PRIVATE "UNIT_INTRINSICS=<emulated_intrinsics.h>"
                           amx_unit=emulated_amx_unit avx512_bf16_unit=emulated_avx512_bf16_unit)
add_executable(test_bf16_operations bf16/main.c)
target_include_directories(test_bf16_operations PRIVATE operations)
target_link_libraries(test_bf16_operations PRIVATE operation_tests emulated_units moiety_static)
foreach(unit amx avx512_bf16 none) # The slow sanitized build runs each test only once.
  add_test(NAME bf16_${unit}
           COMMAND test_bf16_operations ${unit} $<$<BOOL:${MOIETY_SANITIZE}>:--digests>
           COMMAND_EXPAND_LISTS)
endforeach()

if(MOIETY_ENGINE_ONLY)
  return()
endif()
find_package(PkgConfig REQUIRED)
pkg_check_modules(CMOCKA REQUIRED IMPORTED_TARGET cmocka)

add_executable(test_base test_base.c)
target_include_directories(test_base PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(test_base PRIVATE moiety_static PkgConfig::CMOCKA)
add_test(NAME base COMMAND test_base)

add_executable(test_data_files test_data_files.c)
target_include_directories(test_data_files PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(test_data_files PRIVATE moiety_static PkgConfig::CMOCKA PkgConfig::TEXT)
add_test(NAME data_files COMMAND test_data_files)

add_executable(test_machine test_machine.c)
target_include_directories(test_machine PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(test_machine PRIVATE moiety_static PkgConfig::CMOCKA)
add_test(NAME machine COMMAND test_machine)
set_tests_properties(machine PROPERTIES TIMEOUT 300)

add_executable(test_stage_split test_stage_split.c)
target_include_directories(test_stage_split PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(test_stage_split PRIVATE moiety_static PkgConfig::CMOCKA)
add_test(NAME stage_split COMMAND test_stage_split)

add_executable(test_api test_api.c)
target_link_libraries(test_api PRIVATE moiety PkgConfig::CMOCKA m)
add_test(NAME api COMMAND test_api)

# The Python tests start this program under each MPI. It is built beside the MPI modules.
add_executable(test_ranks test_ranks.c)
set_target_properties(test_ranks PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
target_include_directories(test_ranks PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(test_ranks PRIVATE moiety_static PkgConfig::CMOCKA)

# The Python tests also start these. The example links the shared library, as a user's program does.
add_executable(test_copies test_copies.c)
target_link_libraries(test_copies PRIVATE moiety PkgConfig::CMOCKA)
add_executable(example_copies ${PROJECT_SOURCE_DIR}/examples/copies.c)
target_link_libraries(example_copies PRIVATE moiety)

add_executable(quantize quantize.c)
target_include_directories(quantize PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(quantize PRIVATE moiety_static)

add_library(faults MODULE faults.c)

if(TARGET moiety_openmpi)
  find_package(Threads REQUIRED) # among the libraries of the MPI module
  add_library(count_mpi_calls MODULE count_mpi_calls.c)
  target_include_directories(count_mpi_calls SYSTEM PRIVATE
                             $<TARGET_PROPERTY:moiety_openmpi,INCLUDE_DIRECTORIES>)
  target_link_libraries(count_mpi_calls PRIVATE $<TARGET_PROPERTY:moiety_openmpi,LINK_LIBRARIES>)
endif()

if(MOIETY_SANITIZE)
  add_executable(fail_allocation fail_allocation.c)
else()
  add_executable(fail_allocation EXCLUDE_FROM_ALL fail_allocation.c) # for clang-tidy
endif()
target_include_directories(fail_allocation PRIVATE ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR}/cli)
target_link_libraries(fail_allocation PRIVATE commands)
foreach(function malloc calloc realloc strdup strndup vasprintf mmap64 munmap fsync)
  target_link_options(fail_allocation PRIVATE -Wl,--wrap=${function})
endforeach()

# The Python tests start this program under MPI, so it is built beside the MPI modules.
add_executable(count_file_work count_file_work.c)
set_target_properties(count_file_work PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
target_include_directories(count_file_work PRIVATE ${PROJECT_SOURCE_DIR}/cli)
target_link_libraries(count_file_work PRIVATE commands)
foreach(function open64 input_read flat_buffer_gather_as write_tensors)
  target_link_options(count_file_work PRIVATE -Wl,--wrap=${function})
endforeach()
