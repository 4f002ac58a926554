# The kernels as a static library, with no Python in it, so that the tests can also build them into a program.

option(TORCH_GGUF_WERROR "Treat compiler warnings as errors" OFF)

add_library(kernel_options INTERFACE)
target_compile_features(kernel_options INTERFACE cxx_std_20)
target_include_directories(kernel_options INTERFACE ${CMAKE_CURRENT_SOURCE_DIR})
if(MSVC)
  target_compile_options(kernel_options INTERFACE /W3 /Zc:lambda /bigobj /constexpr:steps10000000
                                                  $<$<BOOL:${TORCH_GGUF_WERROR}>:/WX>)
  target_compile_definitions(kernel_options INTERFACE _CRT_SECURE_NO_WARNINGS)
  set(avx2_flags /arch:AVX2)
  set(avx512_flags /arch:AVX512)
else()
  # With no contraction, the source alone decides where results are rounded.
  target_compile_options(kernel_options INTERFACE -Wall -Wextra -ffp-contract=off -fno-math-errno
                                                  $<$<BOOL:${TORCH_GGUF_WERROR}>:-Werror>)
  set(avx2_flags -mavx2 -mfma -mf16c)
  set(avx512_flags ${avx2_flags} -mavx512f -mavx512dq -mavx512bw -mavx512vl -mavx512vbmi -mavx512vnni)
  if(NOT APPLE) # every Apple processor has the dot product, and the compiler assumes it
    set(neon_flags -march=armv8.2-a+dotprod)
  endif()
endif()

# Ask the compiler, since CMAKE_SYSTEM_PROCESSOR names the host when macOS or MSVC builds for another processor.
include(CheckCXXSourceCompiles)
function(check_target result condition)
  check_cxx_source_compiles("#if !(${condition})\n#error\n#endif\nint main() {}" ${result})
endfunction()
check_target(TARGET_IS_X86 "defined(__x86_64__) || defined(_M_X64)")
check_target(TARGET_IS_ARM "defined(__aarch64__) && (defined(__linux__) || defined(__APPLE__))")

set(instruction_sets scalar)
if(TARGET_IS_X86)
  list(APPEND instruction_sets avx2 avx512)
elseif(TARGET_IS_ARM)
  list(APPEND instruction_sets neon)
endif()

add_library(kernels STATIC format.cpp instruction_sets.cpp operations.cpp)
target_link_libraries(kernels PUBLIC kernel_options)
foreach(isa IN LISTS instruction_sets)
  add_library(kernels_${isa} OBJECT encoders.cpp kernels.cpp)
  target_link_libraries(kernels_${isa} PRIVATE kernel_options)
  target_compile_options(kernels_${isa} PRIVATE ${${isa}_flags})
  target_compile_definitions(kernels_${isa} PRIVATE TG_ISA=${isa} TG_ISA_${isa})
  target_compile_definitions(kernels PRIVATE TG_HAS_${isa})
  target_sources(kernels PRIVATE $<TARGET_OBJECTS:kernels_${isa}>)
endforeach()
