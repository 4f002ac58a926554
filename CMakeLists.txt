cmake_minimum_required(VERSION 3.26)
project(torch_gguf LANGUAGES NONE)

# Without the extension the package still runs, on its compiled torch decoders.
include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER)
  message(WARNING "No C++ compiler was found: torch_gguf is installed without its native CPU kernels.")
  return()
endif()
enable_language(CXX)

find_package(Python 3.11 COMPONENTS Interpreter Development.SABIModule)
if(NOT Python_Development.SABIModule_FOUND)
  message(WARNING "Python's headers were not found: torch_gguf is installed without its native CPU kernels.")
  return()
endif()

set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
add_subdirectory(csrc)

python_add_library(_kernels MODULE USE_SABI 3.11 WITH_SOABI csrc/module.cpp)
target_link_libraries(_kernels PRIVATE kernels)
install(TARGETS _kernels LIBRARY DESTINATION torch_gguf/backends)
