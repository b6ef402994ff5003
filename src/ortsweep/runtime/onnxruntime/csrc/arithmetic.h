// Arithmetic that the compiler can keep in vector registers.
#pragma once

#include <array>
#include <cmath>
#include <cstring>
#include <utility>

#ifdef __AVX2__
#include <immintrin.h>
#endif

#include "call.h"

namespace ortsweep {

#if defined(__AVX512F__)
constexpr int kLanes = 16, kTileVectors = 4;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kTileVectors = 2;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kTileVectors = 4;
#else
constexpr int kLanes = 4, kTileVectors = 2;
#endif
typedef float Vector __attribute__((vector_size(4 * kLanes), aligned(4), may_alias));

// Picks lanes from two vectors, which are numbered through.
#if defined(__clang__)
#define ORTSWEEP_SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
typedef int32_t Lanes __attribute__((vector_size(4 * kLanes)));
#define ORTSWEEP_SHUFFLE(a, b, ...) __builtin_shuffle(a, b, Lanes{__VA_ARGS__})
#endif

inline Vector& vector_at(float* at) { return *reinterpret_cast<Vector*>(at); }
inline const Vector& vector_at(const float* at) { return *reinterpret_cast<const Vector*>(at); }

inline Index padded(Index size) { return divide_up(size, kLanes) * kLanes; }

// For x <= 0, to 2e-7 relative. It gives 0 in place of a denormal, which would slow all that follows.
inline float exp_of_negative(float x) {
  constexpr float kRounder = 12582912.0f;  // 1.5 * 2^23: the sum's low bits are the nearest whole number
  const float shifted = x * 1.44269504f + kRounder, exponent = shifted - kRounder;
  const float r = x - exponent * 0.693359375f + exponent * 2.12194440e-4f;
  const float series = 1 + r * (1 + r * (0.5f + r * (1 / 6.f + r * (1 / 24.f + r * (1 / 120.f + r * (1 / 720.f))))));
  uint32_t bits;
  std::memcpy(&bits, &shifted, 4);
  bits = (bits + 127) << 23;
  float power;
  std::memcpy(&power, &bits, 4);
  return x < -80.0f ? 0.0f : series * power;
}

// These two take a copy of the function. Through a reference, any store might change what it has captured.
template <class Term>
inline float sum_of(Index count, const Term term) {
  float total = 0;
#pragma omp simd reduction(+ : total)
  for (Index i = 0; i < count; ++i) total += term(i);
  return total;
}

template <class Counter = Index, class Value>
inline void fill(float* out, Index count, const Value value) {
#pragma omp simd
  for (Counter i = 0; i < Counter(count); ++i) out[i] = value(i);
}

// The vector with each lane exchanged for the one that is Distance lanes away.
template <int Distance, int... Lane>
inline Vector exchanged(Vector x, std::integer_sequence<int, Lane...>) {
  return ORTSWEEP_SHUFFLE(x, x, (Lane ^ Distance)...);
}

// Combines a row's elements. A compiler's own reduction ends lane by lane, which costs as much as a short row does.
template <int Distance = kLanes / 2, class Combine>
inline float across_lanes(Vector x, const Combine& combine) {
  x = combine(x, exchanged<Distance>(x, std::make_integer_sequence<int, kLanes>()));
  if constexpr (Distance > 1) return across_lanes<Distance / 2>(x, combine);
  return x[0];
}

template <class Combine>
inline float reduced(const float* row, Index count, float start, const Combine& combine) {
  Vector even = Vector{} + start, odd = even;
  Index i = 0;
  for (; i + 2 * kLanes <= count; i += 2 * kLanes)
    even = combine(even, vector_at(row + i)), odd = combine(odd, vector_at(row + i + kLanes));
  if (i + kLanes <= count) even = combine(even, vector_at(row + i)), i += kLanes;
  float result = across_lanes(combine(even, odd), combine);
  for (; i < count; ++i) result = combine(result, row[i]);
  return result;
}

inline float total_of(const float* row, Index count) {
  return reduced(row, count, 0, [](auto a, auto b) { return a + b; });
}

inline float largest_of(const float* row, Index count) {
  return reduced(row, count, -INFINITY, [](auto a, auto b) { return b > a ? b : a; });
}

// Memory of the calling thread, valid until its next call.
inline float* scratch(Index size) {
  thread_local std::vector<float> memory;
  if (static_cast<Index>(memory.size()) < size + 16) memory.resize(size + 16);
  return reinterpret_cast<float*>((reinterpret_cast<uintptr_t>(memory.data()) + 63) / 64 * 64);
}

// Divides that memory into parts of these sizes.
template <class... Sizes>
std::array<float*, sizeof...(Sizes)> carve(Sizes... sizes) {
  float* next = scratch((padded(sizes) + ...));
  return {std::exchange(next, next + padded(sizes))...};
}

}  // namespace ortsweep
