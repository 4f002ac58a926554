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
  set(avx2_vnni_flags /arch:AVX2)
  set(avx512_vnni_flags /arch:AVX512)
  set(avx512_flags /arch:AVX512)
else()
  # With no contraction, the source alone decides where results are rounded.
  target_compile_options(kernel_options INTERFACE -Wall -Wextra -ffp-contract=off -fno-math-errno
                                                  $<$<BOOL:${TORCH_GGUF_WERROR}>:-Werror>)
  set(avx2_flags -mavx2 -mfma -mf16c)
  set(avx2_vnni_flags ${avx2_flags} -mavxvnni)
  set(avx512_vnni_flags ${avx2_flags} -mavx512f -mavx512dq -mavx512bw -mavx512vl -mavx512vnni)
  set(avx512_flags ${avx512_vnni_flags} -mavx512vbmi -mgfni)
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
  list(APPEND instruction_sets avx2 avx512_vnni avx512)
  include(CheckCXXCompilerFlag)
  check_cxx_compiler_flag(-mavxvnni HAS_AVX_VNNI) # from GCC 11 and Clang 12
  if(HAS_AVX_VNNI OR MSVC)
    list(APPEND instruction_sets avx2_vnni)
  endif()
elseif(TARGET_IS_ARM)
  list(APPEND instruction_sets neon)
endif()
# These add only integer instructions to another set, and use its floating-point kernels.
set(avx2_vnni_floats avx2)
set(avx512_floats avx512_vnni)

add_library(kernels STATIC attention.cpp format.cpp dense_linear.cpp instruction_sets.cpp layers.cpp low_rank.cpp
                           matmul.cpp recurrent_backward.cpp sampling.cpp tensor_ops/indexing.cpp
                           tensor_ops/pointwise.cpp tensor_ops/sums.cpp)
target_link_libraries(kernels PUBLIC kernel_options)
foreach(isa IN LISTS instruction_sets)
  add_library(kernels_${isa} OBJECT kernels.cpp)
  if(NOT DEFINED ${isa}_floats)
    set(${isa}_floats ${isa})
    target_sources(kernels_${isa} PRIVATE encoders.cpp layer_kernels.cpp)
  endif()
  target_link_libraries(kernels_${isa} PRIVATE kernel_options)
  target_compile_options(kernels_${isa} PRIVATE ${${isa}_flags})
  target_compile_definitions(kernels_${isa} PRIVATE TG_ISA=${isa} TG_ISA_${isa} TG_ISA_NAME="${isa}"
                                                    TG_FLOAT_ISA=${${isa}_floats})
  target_compile_definitions(kernels PRIVATE TG_HAS_${isa})
  target_sources(kernels PRIVATE $<TARGET_OBJECTS:kernels_${isa}>)
endforeach()
