// The innermost loops of matrix products, on one thread: a tile of the result in registers, and packed operands.
#pragma once

#include <array>
#include <utility>

#include "arithmetic.h"

namespace ortsweep {

constexpr Index kStrip = 6, kPanel = kLanes * kTileVectors;  // the rows and the columns of a tile
constexpr Index kLine = 16;                                  // floats in a cache line

struct Matrix {
  const float* data;
  Index row_stride, column_stride;

  const float& at(Index row, Index column) const { return data[row * row_stride + column * column_stride]; }
  Matrix from(Index row, Index column = 0) const {
    return {data + row * row_stride + column * column_stride, row_stride, column_stride};
  }
  Matrix transposed() const { return {data, column_stride, row_stride}; }
};

// A matrix whose rows are contiguous, `pitch` elements apart. Without data it stands for zeros.
template <class T>
struct RowsOf {
  T* data = nullptr;
  Index pitch = 0;

  T* operator[](Index row) const { return data + row * pitch; }
  RowsOf from(Index row, Index column = 0) const { return {data ? data + row * pitch + column : data, pitch}; }
  operator RowsOf<const T>() const { return {data, pitch}; }
  operator Matrix() const { return {data, pitch, 1}; }
};
using Rows = RowsOf<float>;
using ConstRows = RowsOf<const float>;

#if defined(__AVX2__) && !defined(__AVX512F__)
// AVX2 shuffles only within the halves of a vector, so the loads bring the right halves together.
inline void transpose_square(ConstRows from, Rows to) {
#pragma GCC unroll 2
  for (int half = 0; half < 8; half += 4) {
    const auto both = [=](int row) { return _mm256_loadu2_m128(from[row + 4] + half, from[row] + half); };
    const __m256 a = both(0), b = both(1), c = both(2), d = both(3);
    const __m256 low_ab = _mm256_unpacklo_ps(a, b), high_ab = _mm256_unpackhi_ps(a, b);
    const __m256 low_cd = _mm256_unpacklo_ps(c, d), high_cd = _mm256_unpackhi_ps(c, d);
    vector_at(to[half]) = _mm256_shuffle_ps(low_ab, low_cd, 0x44);
    vector_at(to[half + 1]) = _mm256_shuffle_ps(low_ab, low_cd, 0xEE);
    vector_at(to[half + 2]) = _mm256_shuffle_ps(high_ab, high_cd, 0x44);
    vector_at(to[half + 3]) = _mm256_shuffle_ps(high_ab, high_cd, 0xEE);
  }
}
#else
// Alternates between the elements of `a` and of `b`, from the element First on.
template <int First, int... Lane>
inline Vector interleaved(Vector a, Vector b, std::integer_sequence<int, Lane...>) {
  return ORTSWEEP_SHUFFLE(a, b, (First + Lane / 2 + Lane % 2 * kLanes)...);
}

inline void transpose_square(ConstRows from, Rows to) {
  constexpr auto kAll = std::make_integer_sequence<int, kLanes>();
  Vector rows[kLanes], mixed[kLanes];
#pragma GCC unroll 16
  for (int i = 0; i < kLanes; ++i) rows[i] = vector_at(from[i]);
#pragma GCC unroll 4
  for (int round = 0; round < __builtin_ctz(kLanes); ++round) {
#pragma GCC unroll 8
    for (int i = 0; i < kLanes / 2; ++i) {
      mixed[2 * i] = interleaved<0>(rows[i], rows[i + kLanes / 2], kAll);
      mixed[2 * i + 1] = interleaved<kLanes / 2>(rows[i], rows[i + kLanes / 2], kAll);
    }
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) rows[i] = mixed[i];
  }
#pragma GCC unroll 16
  for (int i = 0; i < kLanes; ++i) vector_at(to[i]) = rows[i];
}
#endif

// Copies a matrix, and fills each row with zeros up to a whole number of vectors.
inline void pack(Matrix from, Index rows, Index columns, Rows to) {
  const Index whole_columns = from.column_stride == 1 || from.row_stride == 1 ? columns / kLanes * kLanes : 0;
  const Index whole_rows = from.column_stride == 1 ? rows : rows / kLanes * kLanes;
  if (from.column_stride == 1) {
    for (Index row = 0; row < rows; ++row)
      for (Index i = 0; i < whole_columns; i += kLanes) vector_at(to[row] + i) = vector_at(&from.at(row, i));
  } else {
    for (Index i = 0; i < whole_columns; i += kLanes)
      for (Index row = 0; row < whole_rows; row += kLanes)
        transpose_square({&from.at(row, i), from.column_stride}, to.from(row, i));
  }
  for (Index row = whole_columns == columns ? whole_rows : 0; row < rows; ++row) {
    for (Index i = row < whole_rows ? whole_columns : 0; i < columns; ++i) to[row][i] = from.at(row, i);
    std::fill(to[row] + columns, to[row] + padded(columns), 0.0f);
  }
}

// Asks for a block of memory a few lines at a time, during the arithmetic that comes before its use.
class Prefetch {
 public:
  Prefetch() = default;
  Prefetch(Matrix block, Index rows, Index columns, Index steps) {
    if (block.column_stride != 1) block = block.transposed(), std::swap(rows, columns);
    next_ = block.data, left_ = lines_ = divide_up(columns, kLine), rows_ = columns > 0 ? rows : 0;
    skip_ = block.row_stride - lines_ * kLine;
    per_step_ = std::min<Index>(divide_up(rows_ * lines_, std::max<Index>(steps, 1)), 16);
  }

  void step() {
    for (Index i = 0; i < per_step_ && rows_ > 0; ++i) {
      __builtin_prefetch(next_, 0, 2);
      next_ += kLine;
      if (--left_ == 0) next_ += skip_, left_ = lines_, --rows_;
    }
  }

 private:
  const float* next_ = nullptr;
  Index left_ = 0, lines_ = 0, rows_ = 0, skip_ = 0, per_step_ = 0;
};

constexpr Index kTermsPerStep = 32;  // of a tile's sums, between two steps of a Prefetch

struct Ahead {
  Prefetch a, b;
};

// c = addend + a b. Each element is summed in the order of its terms, whatever the tile's size.
template <int Height, int Vectors>
void multiply_tile(const Matrix& left, ConstRows b, Rows c, ConstRows addend, Index depth, Ahead* ahead) {
  const Matrix a = left;
  Vector sums[Height][Vectors] = {};
  if (ahead) {
#pragma GCC unroll 8
    for (int row = 0; row < Height; ++row)
#pragma GCC unroll 4
      for (int i = 0; i < Vectors * kLanes; i += kLine) __builtin_prefetch(c[row] + i, 1);
  }
  for (Index k = 0; k < depth;) {
    if (ahead) ahead->a.step(), ahead->b.step();
#pragma GCC unroll 2
    for (const Index end = ahead ? std::min(k + kTermsPerStep, depth) : depth; k < end; ++k) {
#pragma GCC unroll 8
      for (int row = 0; row < Height; ++row)
#pragma GCC unroll 4
        for (int v = 0; v < Vectors; ++v) sums[row][v] += a.at(row, k) * vector_at(b[k] + v * kLanes);
    }
  }
#pragma GCC unroll 8
  for (int row = 0; row < Height; ++row)
#pragma GCC unroll 4
    for (int v = 0; v < Vectors; ++v)
      vector_at(c[row] + v * kLanes) = addend.data ? vector_at(addend[row] + v * kLanes) + sums[row][v] : sums[row][v];
}

template <int... Number>
constexpr auto tiles_by_size(std::integer_sequence<int, Number...>) {
  return std::array{multiply_tile<Number / kTileVectors + 1, Number % kTileVectors + 1>...};
}

// The same for up to kStrip rows and kPanel columns. Rows of b, c and addend must be whole vectors long.
inline void multiply_tile(Matrix a, ConstRows b, Rows c, ConstRows addend, Index rows, Index depth, Index columns,
                          Ahead* ahead = nullptr) {
  static constexpr auto kTiles = tiles_by_size(std::make_integer_sequence<int, kStrip * kTileVectors>());
  kTiles[(rows - 1) * kTileVectors + (columns - 1) / kLanes](a, b, c, addend, depth, ahead);
}

// c = a b, or c += a b, for operands that fit the cache. Rows of b and c must be whole vectors long.
inline void multiply(Matrix a, ConstRows b, Rows c, Index rows, Index depth, Index columns, bool add = false) {
  constexpr Index kDepth = 128;  // a panel of b then stays in the first-level cache
  for (Index k = 0; k < depth; k += kDepth) {
    const Rows addend = add || k > 0 ? c : Rows();
    for (Index column = 0; column < columns; column += kPanel) {
      for (Index row = 0; row < rows; row += kStrip) {
        multiply_tile(a.from(row, k), b.from(k, column), c.from(row, column), addend.from(row, column),
                      std::min(kStrip, rows - row), std::min(kDepth, depth - k), std::min(kPanel, columns - column));
      }
    }
  }
}

}  // namespace ortsweep
