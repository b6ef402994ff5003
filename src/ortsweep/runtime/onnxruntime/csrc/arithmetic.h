// Arithmetic that the compiler can keep in vector registers.
#pragma once

#include <cmath>
#include <cstring>

#include "call.h"

namespace ortsweep {

#if defined(__AVX512F__)
constexpr int kLanes = 16, kTileVectors = 4;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kTileVectors = 2;
#else
constexpr int kLanes = 4, kTileVectors = 2;
#endif
typedef float Vector __attribute__((vector_size(4 * kLanes), aligned(4), may_alias));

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

template <class Term>
inline float sum_of(Index count, const Term& term) {
  float total = 0;
#pragma omp simd reduction(+ : total)
  for (Index i = 0; i < count; ++i) total += term(i);
  return total;
}

template <class Value>
inline void fill(float* out, Index count, const Value& value) {
#pragma omp simd
  for (Index i = 0; i < count; ++i) out[i] = value(i);
}

struct Matrix {
  const float* data;
  Index row_stride, column_stride;

  const float& at(Index row, Index column) const { return data[row * row_stride + column * column_stride]; }
  Matrix from(Index row, Index column = 0) const { return {&at(row, column), row_stride, column_stride}; }
  Matrix transposed() const { return {data, column_stride, row_stride}; }
};

// Copies a matrix to rows of padded(columns) elements, as `multiply` takes its right operand.
inline void pack(Matrix from, Index rows, Index columns, float* to) {
  for (Index row = 0; row < rows; ++row, to += padded(columns)) {
    if (from.column_stride == 1) {
      fill(to, columns, [source = &from.at(row, 0)](Index i) { return source[i]; });
    } else {
      for (Index i = 0; i < columns; ++i) to[i] = from.at(row, i);
    }
    std::fill(to + columns, to + padded(columns), 0.0f);
  }
}

template <int Rows, int Vectors>
inline void multiply_tile(Matrix a, const float* b, float* c, Index depth, Index pitch, bool add) {
  Vector sums[Rows][Vectors] = {};
  for (Index k = 0; k < depth; ++k) {
    const Vector* right = reinterpret_cast<const Vector*>(b + k * pitch);
#pragma GCC unroll 8
    for (int row = 0; row < Rows; ++row)
#pragma GCC unroll 4
      for (int v = 0; v < Vectors; ++v) sums[row][v] += a.at(row, k) * right[v];
  }
#pragma GCC unroll 8
  for (int row = 0; row < Rows; ++row) {
    Vector* out = reinterpret_cast<Vector*>(c + row * pitch);
#pragma GCC unroll 4
    for (int v = 0; v < Vectors; ++v) out[v] = add ? out[v] + sums[row][v] : sums[row][v];
  }
}

template <int Vectors>
inline void multiply_panel(Matrix a, const float* b, float* c, Index rows, Index depth, Index pitch, bool add) {
  Index row = 0;
  for (; row + 6 <= rows; row += 6) multiply_tile<6, Vectors>(a.from(row), b, c + row * pitch, depth, pitch, add);
  for (; row + 2 <= rows; row += 2) multiply_tile<2, Vectors>(a.from(row), b, c + row * pitch, depth, pitch, add);
  if (row < rows) multiply_tile<1, Vectors>(a.from(row), b, c + row * pitch, depth, pitch, add);
}

// c = a b, or c += a b, on one thread, for operands that fit its cache. Rows of b and c have padded(columns) elements.
inline void multiply(Matrix a, const float* b, float* c, Index rows, Index depth, Index columns, bool add = false) {
  constexpr Index kDepth = 128;  // a panel of b then stays in the first-level cache
  const Index pitch = padded(columns);
  for (Index k = 0; k < depth; k += kDepth) {
    for (Index column = 0; column < pitch;) {
      const Index left = (pitch - column) / kLanes, vectors = left >= kTileVectors ? kTileVectors : left >= 2 ? 2 : 1;
      auto panel = vectors == kTileVectors ? multiply_panel<kTileVectors> : vectors == 2 ? multiply_panel<2> : multiply_panel<1>;
      panel(a.from(0, k), b + k * pitch + column, c + column, rows, std::min(kDepth, depth - k), pitch, add || k > 0);
      column += vectors * kLanes;
    }
  }
}

// Memory of the calling thread, valid until its next call.
inline float* scratch(Index size) {
  thread_local std::vector<float> memory;
  if (static_cast<Index>(memory.size()) < size + 16) memory.resize(size + 16);
  return reinterpret_cast<float*>((reinterpret_cast<uintptr_t>(memory.data()) + 63) / 64 * 64);
}

}  // namespace ortsweep
