# If this build fails, pyproject.toml has the package installed without the extension.
cmake_minimum_required(VERSION 3.26)
project(torch_gguf LANGUAGES CXX)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.SABIModule)

set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
add_subdirectory(csrc)

# A top-level module, so that Python finds it even where a clone's `torch_gguf` folder hides the installed package.
python_add_library(_torch_gguf_kernels MODULE USE_SABI 3.11 WITH_SOABI csrc/python/calls.cpp csrc/python/module.cpp)
target_link_libraries(_torch_gguf_kernels PRIVATE kernels)
install(TARGETS _torch_gguf_kernels LIBRARY DESTINATION .)
