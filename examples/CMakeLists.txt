# A standalone CMake project that builds the examples against an installed moiety.
cmake_minimum_required(VERSION 3.18)
project(moiety_examples LANGUAGES C)
find_package(moiety 0.1 REQUIRED)

foreach(example train copies)
  add_executable(${example} ${example}.c)
  target_link_libraries(${example} PRIVATE moiety::moiety)
endforeach()
