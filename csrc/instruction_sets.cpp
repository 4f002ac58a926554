#include "instruction_sets.h"

#include <cstdlib>
#include <cstring>
#include <stdexcept>
#include <string>

#if defined(TG_HAS_avx2) && defined(_MSC_VER)
#include <intrin.h>
#elif defined(TG_HAS_avx2)
#include <cpuid.h>
#elif defined(TG_HAS_neon) && defined(__APPLE__)
#include <sys/sysctl.h>
#elif defined(TG_HAS_neon)
#include <sys/auxv.h>
#endif

namespace tg {

// clang-format off
namespace scalar { extern const InstructionSet instruction_set; }
namespace avx2 { extern const InstructionSet instruction_set; }
namespace avx2_vnni { extern const InstructionSet instruction_set; }
namespace avx512_vnni { extern const InstructionSet instruction_set; }
namespace avx512 { extern const InstructionSet instruction_set; }
namespace neon { extern const InstructionSet instruction_set; }
// clang-format on

namespace {

#if defined(TG_HAS_avx2)

struct Cpuid {
  unsigned eax, ebx, ecx, edx;
};

#if defined(_MSC_VER)
Cpuid cpuid(int leaf, int subleaf = 0) {
  Cpuid result;
  __cpuidex(reinterpret_cast<int*>(&result), leaf, subleaf);
  return result;
}
uint64_t saved_registers() { return _xgetbv(0); }
#else
Cpuid cpuid(int leaf, int subleaf = 0) {
  Cpuid result;
  __cpuid_count(leaf, subleaf, result.eax, result.ebx, result.ecx, result.edx);
  return result;
}
uint64_t saved_registers() {
  uint32_t low, high;
  __asm__ volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
  return low;
}
#endif

constexpr unsigned kGfni = 1u << 8;  // in ecx of leaf 7

bool has_all(uint64_t bits, uint64_t wanted) { return (bits & wanted) == wanted; }

bool has_avx2() {
  constexpr unsigned kFma = 1u << 12, kXgetbv = 1u << 27, kAvx = 1u << 28, kF16c = 1u << 29, kAvx2 = 1u << 5;
  constexpr unsigned kYmmState = 0x06;
  return cpuid(0).eax >= 7 && has_all(cpuid(1).ecx, kFma | kXgetbv | kAvx | kF16c) && has_all(cpuid(7).ebx, kAvx2) &&
         has_all(saved_registers(), kYmmState);
}

[[maybe_unused]] bool has_avx2_vnni() {
  constexpr unsigned kAvxVnni = 1u << 4;
  return has_avx2() && cpuid(7).eax >= 1 && has_all(cpuid(7, 1).eax, kAvxVnni);
}

bool has_avx512_vnni() {
  constexpr unsigned kF = 1u << 16, kDq = 1u << 17, kBw = 1u << 30, kVl = 1u << 31, kVnni = 1u << 11;
  constexpr unsigned kZmmState = 0xe0;
  return has_avx2() && has_all(cpuid(7).ebx, kF | kDq | kBw | kVl) && has_all(cpuid(7).ecx, kVnni) &&
         has_all(saved_registers(), kZmmState);
}

bool has_avx512() {
  constexpr unsigned kVbmi = 1u << 1;
  return has_avx512_vnni() && has_all(cpuid(7).ecx, kVbmi | kGfni);
}

// Zen 4 is of the same family, 19h, and has GFNI.
bool is_zen3() {
  constexpr unsigned kAmd = 0x68747541, kFamilyBits = 0x0ff00f00, kFamily19h = 0x00a00f00;  // "Auth"
  return cpuid(0).ebx == kAmd && (cpuid(1).eax & kFamilyBits) == kFamily19h && !has_all(cpuid(7).ecx, kGfni);
}

#elif defined(TG_HAS_neon) && defined(__APPLE__)

bool has_dot_product() {
  int present = 0;
  size_t size = sizeof present;
  return sysctlbyname("hw.optional.arm.FEAT_DotProd", &present, &size, nullptr, 0) == 0 && present;
}

#elif defined(TG_HAS_neon)

bool has_dot_product() { return getauxval(AT_HWCAP) & HWCAP_ASIMDDP; }

#endif

std::vector<const InstructionSet*> detect() {
  std::vector<const InstructionSet*> sets{&scalar::instruction_set};
#if defined(TG_HAS_avx2)
  if (has_avx2()) sets.push_back(&avx2::instruction_set);
#if defined(TG_HAS_avx2_vnni)
  if (has_avx2_vnni()) sets.push_back(&avx2_vnni::instruction_set);
#endif
  if (has_avx512_vnni()) sets.push_back(&avx512_vnni::instruction_set);
  if (has_avx512()) sets.push_back(&avx512::instruction_set);
#elif defined(TG_HAS_neon)
  if (has_dot_product()) sets.push_back(&neon::instruction_set);
#endif
  return sets;
}

// Filled when the library loads: a lazy initialization would take a lock that a fork could inherit.
const std::vector<const InstructionSet*> kUsable = detect();
#if defined(TG_HAS_avx2)
const int kStreamCount = is_zen3() ? kStreams : 1;
#else
const int kStreamCount = 1;
#endif

}  // namespace

int stream_count() { return kStreamCount; }

const std::vector<const InstructionSet*>& usable_instruction_sets() { return kUsable; }

const InstructionSet& chosen_instruction_set() {
  const char* forced = std::getenv("TORCH_GGUF_ISA");
  if (!forced || !*forced) return *kUsable.back();
  for (const InstructionSet* set : kUsable) {
    if (std::strcmp(set->name, forced) == 0) return *set;
  }
  std::string usable;
  for (const InstructionSet* set : kUsable) usable += (usable.empty() ? "" : ", ") + std::string(set->name);
  throw std::runtime_error("TORCH_GGUF_ISA=" + std::string(forced) +
                           " is not an instruction set that this processor can run; it can run " + usable);
}

}  // namespace tg
