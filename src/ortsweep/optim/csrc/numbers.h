// The storage types, and conversion between the 16-bit ones and float.
#pragma once

#include <cstdint>
#include <cstring>

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#define ORTSWEEP_INLINE __host__ __device__ __forceinline__
#else
#define ORTSWEEP_INLINE inline __attribute__((always_inline))
#endif

namespace ortsweep {

// In the order of TYPES in table.py.
enum class Type : int { absent, float32, float64, float16, bfloat16 };

ORTSWEEP_INLINE bool is_narrow(Type type) { return type == Type::float16 || type == Type::bfloat16; }

ORTSWEEP_INLINE int size_of(Type type) { return is_narrow(type) ? 2 : type == Type::float64 ? 8 : 4; }

template <class To, class From>
ORTSWEEP_INLINE To same_bits(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

// The host versions have no branches, so that loops over them vectorize. All round to nearest, ties to even.
struct Float16 {
  static constexpr uint32_t kExponentShift = (127u - 15u) << 23;

  static ORTSWEEP_INLINE float widen(uint16_t bits) {
#ifdef __CUDA_ARCH__
    return __half2float(__ushort_as_half(bits));
#else
    const uint32_t magnitude = bits & 0x7fffu;
    const uint32_t normal = (magnitude << 13) + (magnitude >= 0x7c00u ? 2 * kExponentShift : kExponentShift);
    const uint32_t subnormal = same_bits<uint32_t>(float(int32_t(magnitude)) * 0x1p-24f);
    return same_bits<float>((magnitude < 0x400u ? subnormal : normal) | uint32_t(bits & 0x8000u) << 16);
#endif
  }

  static ORTSWEEP_INLINE uint16_t narrow(float value) {
#ifdef __CUDA_ARCH__
    return __half_as_ushort(__float2half_rn(value));
#else
    const uint32_t bits = same_bits<uint32_t>(value), magnitude = bits & 0x7fffffffu;
    const uint32_t normal = (magnitude - kExponentShift + 0xfffu + (magnitude >> 13 & 1u)) >> 13;
    // Floats just above 0.5 are 2^-24 apart, like float16's subnormals, so the addition does the rounding.
    const uint32_t subnormal = same_bits<uint32_t>(same_bits<float>(magnitude) + 0.5f) - same_bits<uint32_t>(0.5f);
    uint32_t rounded = normal < 0x7c00u ? normal : 0x7c00u;
    rounded = magnitude < same_bits<uint32_t>(0x1p-14f) ? subnormal : rounded;
    rounded = magnitude > 0x7f800000u ? 0x7e00u : rounded;
    return uint16_t(rounded | (bits >> 16 & 0x8000u));
#endif
  }
};

struct BFloat16 {
  static ORTSWEEP_INLINE float widen(uint16_t bits) { return same_bits<float>(uint32_t(bits) << 16); }

  static ORTSWEEP_INLINE uint16_t narrow(float value) {
#ifdef __CUDA_ARCH__
    return __bfloat16_as_ushort(__float2bfloat16_rn(value));
#else
    const uint32_t bits = same_bits<uint32_t>(value);
    const uint32_t rounded = (bits + 0x7fffu + (bits >> 16 & 1u)) >> 16;
    return uint16_t((bits & 0x7fffffffu) > 0x7f800000u ? 0x7fc0u : rounded);
#endif
  }
};

template <class Real>
ORTSWEEP_INLINE Real largest_finite(Type type) {
  if (type == Type::float16) return Real(65504);
  if (type == Type::bfloat16) return Real(0x1.fep127f);
  if constexpr (sizeof(Real) == 8) return 0x1.fffffffffffffp1023;
  else return 0x1.fffffep127f;
}

}  // namespace ortsweep
