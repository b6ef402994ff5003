// Sums of rows: the gradients of a bias and of an embedding.
#pragma once

#include "arithmetic.h"

namespace ortsweep {

inline void add_to(float* sums, const float* row, Index width) {
  fill(sums, width, [=](Index i) { return sums[i] + row[i]; });
}

inline void sum_of_rows(Call& call) {
  const auto x = call.input();
  require(x.shape.size() == 2, "the rows to sum are not a matrix");
  const Index width = x.shape[1];
  const auto totals = call.summed(x.shape[0], width, width, [&](Index first, Index end, float* sums) {
    for (Index row = first; row < end; ++row) add_to(sums, x.data + row * width, width);
  });
  std::copy(totals.begin(), totals.end(), call.output({width}));
}

// The rows are added to `so_far`, or to zeros without it. Where it is the result's memory, only they are touched.
// `tied` is optional, and is the gradient from another use of the table.
inline void embedding_gradient(Call& call) {
  const auto sizes = call.input<int64_t>(), chosen = call.input<int64_t>();
  const auto dy = call.input(), so_far = call.input(), tied = call.input();
  const Shape shape(sizes.data, sizes.data + sizes.size);
  const Index rows = shape[0], width = product(shape, 1);
  require(dy.size == chosen.size * width, "the gradient does not fit the embedding");
  require(!tied.size || tied.size == rows * width, "the tied gradient does not fit the embedding");
  for (Index i = 0; i < chosen.size; ++i) require(-rows <= chosen[i] && chosen[i] < rows, "an index is out of range");
  float* table = call.output(shape);
  // Each task owns some rows, so that none is written by two threads.
  const Index parts = std::clamp<Index>((rows + chosen.size) * width / 65536, 1, 32);
  call.parallel(parts, [&](Index part) {
    const Index first = rows * part / parts, end = rows * (part + 1) / parts;
    if (tied.size) {
      const float *other = tied.data + first * width, *before = so_far.size ? so_far.data + first * width : nullptr;
      if (before) fill(table + first * width, (end - first) * width, [=](Index i) { return before[i] + other[i]; });
      if (!before) std::copy_n(other, (end - first) * width, table + first * width);
    } else if (!so_far.size) {
      std::fill(table + first * width, table + end * width, 0.0f);
    } else if (so_far.data != table) {
      std::copy(so_far.data + first * width, so_far.data + end * width, table + first * width);
    }
    for (Index i = 0; i < chosen.size; ++i) {
      const Index row = chosen[i] < 0 ? chosen[i] + rows : chosen[i];
      if (first <= row && row < end) add_to(table + row * width, dy.data + i * width, width);
    }
  });
}

}  // namespace ortsweep
