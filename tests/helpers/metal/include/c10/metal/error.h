// Stands in for torch's header, through which a kernel makes the host raise an error.

#pragma once

namespace c10 {
namespace metal {
struct ErrorMessages {
  int count;
};

// torch prints only strings and `long`s.
inline void print(const char*) {}
inline void print(long) {}

template <typename... Parts>
void report_error(device ErrorMessages* errors, Parts... parts) {
  int printed[] = {(print(parts), 0)...};
  errors->count += 1 + printed[0];
}
}  // namespace metal
}  // namespace c10

#define TORCH_REPORT_ERROR ::c10::metal::report_error
