// A mixture of experts: products of groups of rows, each with its own matrix. ir/experts.py describes the tensors.
#pragma once

#include "product.h"

namespace ortsweep {

// Stands for the thread pool within one of its tasks.
struct OneThread {
  template <class Task>
  void parallel(Index tasks, const Task& task) {
    for (Index number = 0; number < tasks; ++number) task(number);
  }
};

// Runs product_of(expert, first row, rows) for each expert. A busy one has all threads, and any other has one.
template <class Make>
void for_each_expert(Call& call, const Input<int64_t>& ends, Index all_rows, const Make& product_of) {
  const auto start = [&](Index expert) { return expert ? ends[expert - 1] : 0; };
  const auto make = [&](Index expert) { return product_of(expert, start(expert), ends[expert] - start(expert)); };
  require(ends.size > 0 && ends[0] >= 0 && std::is_sorted(ends.data, ends.data + ends.size) &&
              ends[ends.size - 1] == all_rows,
          "the experts' rows do not add up");
  std::vector<Index> quiet;
  for (Index expert = 0; expert < ends.size; ++expert) {
    if ((ends[expert] - start(expert)) * 8 * all_threads() > all_rows) {
      make(expert).run(call);
    } else {
      quiet.push_back(expert);
    }
  }
  std::atomic<size_t> next{0};
  call.parallel(std::min<Index>(all_threads(), quiet.size()), [&](Index) {
    OneThread alone;
    for (size_t at = next++; at < quiet.size(); at = next++) make(quiet[at]).run(alone);
  });
}

inline void expert_product(Call& call) {
  const auto x = call.input(), stack = call.input();
  const auto ends = call.input<int64_t>();
  const Index is_turned = call.input<int64_t>()[0];
  require(x.shape.size() == 3 && stack.shape.size() == 3 && stack.shape[0] == ends.size &&
              stack.shape[1 + is_turned] == x.shape[2],
          "the operands of the experts' product do not fit each other");
  const Index depth = x.shape[2], columns = stack.shape[2 - is_turned];
  const Rows result{call.output({x.shape[0], x.shape[1], columns}), columns};
  for_each_expert(call, ends, x.shape[0] * x.shape[1], [&](Index expert, Index first, Index rows) {
    const Matrix own{stack.data + expert * depth * columns, stack.shape[2], 1};
    return Product(Matrix{x.data, depth, 1}.from(first), is_turned ? own.transposed() : own, result.from(first), {},
                   rows, depth, columns);
  });
}

// The addend is optional, and may be the result's own memory.
inline void expert_weight_gradient(Call& call) {
  const auto a = call.input(), b = call.input();
  const auto ends = call.input<int64_t>();
  const auto addend = call.input();
  require(a.shape.size() == 3 && b.shape.size() == 3 && a.shape[0] * a.shape[1] == b.shape[0] * b.shape[1],
          "the operands of the experts' gradient do not fit each other");
  const Index height = a.shape[2], width = b.shape[2];
  require(!addend.size || addend.size == ends.size * height * width, "the experts' gradient so far does not fit");
  const Rows result{call.output({ends.size, height, width}), width};
  for_each_expert(call, ends, a.shape[0] * a.shape[1], [&](Index expert, Index first, Index rows) {
    return Product(Matrix{a.data, height, 1}.from(first).transposed(), Matrix{b.data, width, 1}.from(first),
                   result.from(expert * height), ConstRows{addend.data, width}.from(expert * height), height, rows, width);
  });
}

inline void sum_of_picks(Call& call) {
  const auto rows = call.input();
  const auto places = call.input<int64_t>();
  require(rows.shape.size() == 3 && places.size == rows.shape[0] * rows.shape[1], "the picks' places do not fit");
  const Index tokens = rows.shape[0], picks = rows.shape[1], width = rows.shape[2];
  float* const sums = call.output({tokens, width});
  call.in_blocks(tokens, picks * width, [&](Index first, Index end) {
    for (Index token = first; token < end; ++token) {
      float* const sum = sums + token * width;
      std::fill(sum, sum + width, 0.0f);
      for (Index pick = 0; pick < picks; ++pick) {
        const float* const row = rows.data + places[token * picks + pick] * width;
#pragma omp simd
        for (Index i = 0; i < width; ++i) sum[i] += row[i];
      }
    }
  });
}

}  // namespace ortsweep
