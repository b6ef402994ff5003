// The tensors of one call, as table.py lays them out, and their division into chunks.
#pragma once

#include <type_traits>

#include "numbers.h"

namespace ortsweep {

// In the order of COLUMNS in table.py.
enum Column : int { kWeights, kGradients, kFirstMoments, kSecondMoments, kDirections, kDeltas, kHalfWeights, kColumns };

// The unit of work and of summation: CHUNK in table.py. Sums depend on it, and not on who computes which chunk.
constexpr int kChunk = 16384;

// A tensor, or a slice of one. Rows are sorted by tensor, and one more row at the end closes the last one's chunks.
struct Row {
  int64_t first_chunk, tensor, length;
  char* address[kColumns];
};

struct Chunk {
  int64_t tensor;
  int length;
  char* address[kColumns];  // null where the column is absent
};

// Calls `visit` with each column of `kMask` as a compile-time constant, so that arrays over columns stay in registers.
template <unsigned kMask, int kColumn = 0, class Visit>
ORTSWEEP_INLINE void for_columns(Visit&& visit) {
  if constexpr (kColumn < kColumns) {
    if constexpr (kMask >> kColumn & 1) visit(std::integral_constant<int, kColumn>{});
    for_columns<kMask, kColumn + 1>(visit);
  }
}

struct Table {
  const Row* rows;
  int64_t row_count, chunk_count, tensor_count, element_count;
  double* chunk_sums;  // [chunk_count, 2], scratch
  Type types[kColumns];

  ORTSWEEP_INLINE Chunk chunk(int64_t index) const {
    const Row& row = rows[rows_before(&Row::first_chunk, index + 1) - 1];
    const int64_t start = (index - row.first_chunk) * kChunk, left = row.length - start;
    Chunk found{row.tensor, left < kChunk ? int(left) : kChunk, {}};
    for_columns<~0u>([&](auto column) {
      constexpr int c = decltype(column)::value;
      found.address[c] = types[c] == Type::absent ? nullptr : row.address[c] + start * size_of(types[c]);
    });
    return found;
  }

  // The chunks of a tensor run from its first chunk to that of the next tensor.
  ORTSWEEP_INLINE int64_t first_chunk_of(int64_t tensor) const {
    return rows[rows_before(&Row::tensor, tensor)].first_chunk;
  }

  ORTSWEEP_INLINE int64_t rows_before(int64_t Row::*key, int64_t value) const {
    int64_t low = 0, high = row_count;
    while (low < high) {
      const int64_t middle = (low + high) / 2;
      if (rows[middle].*key < value) low = middle + 1;
      else high = middle;
    }
    return low;
  }
};

}  // namespace ortsweep
