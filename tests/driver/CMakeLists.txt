cmake_minimum_required(VERSION 3.26)
project(driver LANGUAGES CXX)

set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
add_subdirectory(../../csrc csrc)
add_executable(driver driver.cpp)
target_link_libraries(driver PRIVATE kernels)
