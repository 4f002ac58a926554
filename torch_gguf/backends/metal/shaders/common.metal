// What every kernel uses: the three float types, tensors as rows, and the activations.
//
// The shaders keep to a plain subset of Metal 3.1, which the tests can also compile as C++. Names in capitals that no
// file defines come from launch.py.

#define UNROLLED _Pragma("clang loop unroll(full)")

constant constexpr uint LANES = 32;  // in a SIMD group

typedef ushort bfloat_bits;  // Apple's older GPUs have no bfloat16 instructions, so nothing is lost by shifting.

inline float widen(float x) { return x; }
inline float widen(half x) { return float(x); }
inline float widen(bfloat_bits x) { return as_type<float>(uint(x) << 16); }

// The first argument only selects the type.
inline float narrow(float, float x) { return x; }
inline half narrow(half, float x) { return half(x); }
inline bfloat_bits narrow(bfloat_bits, float x) {
  uint bits = as_type<uint>(x);
  bool is_nan = (bits & 0x7fffffffu) > 0x7f800000u;
  return bfloat_bits(is_nan ? 0x7fc0u : (bits + 0x7fffu + ((bits >> 16) & 1u)) >> 16);
}

template <typename T>
inline void put(device T* at, float x) {
  *at = narrow(T(0), x);
}

// Four values in one load. They need only their own type's alignment.
inline float4 four_at(device const float* at) { return float4(*reinterpret_cast<device const packed_float4*>(at)); }
inline float4 four_at(device const half* at) {
  return float4(half4(*reinterpret_cast<device const packed_half4*>(at)));
}
inline float4 four_at(device const bfloat_bits* at) {
  return as_type<float4>(uint4(ushort4(*reinterpret_cast<device const packed_ushort4*>(at))) << 16u);
}

inline float sum_of(float4 x) { return (x.x + x.y) + (x.z + x.w); }

// Three leading dimensions with any strides. The fourth is contiguous.
struct Layout {
  long middle, last;  // the sizes of the second and the third
  long strides[3];
};

inline long row_start(constant Layout& layout, uint row) {
  uint middle = uint(layout.middle), last = uint(layout.last);
  return long(row / last / middle) * layout.strides[0] + long(row / last % middle) * layout.strides[1] +
         long(row % last) * layout.strides[2];
}

// Each is x times a sigmoid, which stays finite where a tanh of a cube would not.
inline float silu(float x) { return x / (1.0f + metal::precise::exp(-x)); }
inline float gelu_tanh(float x) {
  return x / (1.0f + metal::precise::exp(-1.5957691216f * (x + 0.044715f * x * x * x)));
}
