cmake_minimum_required(VERSION 3.26)
project(driver LANGUAGES CXX)

set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
add_subdirectory(../../csrc csrc)
add_executable(driver driver.cpp)
target_link_libraries(driver PRIVATE kernels)

# Another system has no Python to link with, but the bindings can still be compiled for it.
if(PYTHON_HEADERS)
  add_library(bindings OBJECT ../../csrc/python/calls.cpp ../../csrc/python/module.cpp)
  target_include_directories(bindings SYSTEM PRIVATE ${PYTHON_HEADERS})
  target_compile_definitions(bindings PRIVATE Py_LIMITED_API=0x030b0000)
  target_link_libraries(bindings PRIVATE kernel_options)
endif()
