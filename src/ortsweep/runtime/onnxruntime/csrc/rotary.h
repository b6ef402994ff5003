// Rotary embeddings: x * cos + concat(-second half of x, first half of x) * sin.
#pragma once

#include "heads.h"

namespace ortsweep {

// x has four axes, of which the features are the last. `places` says which axis of the tables each of the others is.
template <bool IsGradient>
void rotary(Call& call) {
  const auto x = call.input(), cosines = call.input(), sines = call.input();
  const auto places = call.input<int64_t>();
  require(x.shape.size() == 4 && x.shape[3] % 2 == 0 && cosines.shape == sines.shape, "the rotary tables do not fit");
  const Heads table(cosines.shape);
  std::array<Index, 4> whole;
  for (int axis = 0; axis < 4; ++axis) whole[places[axis]] = x.shape[axis];
  require(table.spreads_over(whole), "the rotary tables do not fit");
  const Index width = x.shape[3], half = width / 2, inner = x.shape[2];
  float* y = call.output(x.shape);
  call.in_blocks(x.shape[0] * x.shape[1], inner * width, [&](Index first, Index end) {
    for (Index outer = first; outer < end; ++outer) {
      Index at = outer / x.shape[1] * table.strides[places[0]] + outer % x.shape[1] * table.strides[places[1]];
      for (Index row = outer * inner; row < (outer + 1) * inner; ++row, at += table.strides[places[2]]) {
        const float *in = x.data + row * width, *c = cosines.data + at, *s = sines.data + at;
        float* out = y + row * width;
#pragma omp simd
        for (Index i = 0; i < half; ++i) {
          const float lower = in[i], upper = in[half + i];
          out[i] = lower * c[i] + upper * (IsGradient ? s[half + i] : -s[i]);
          out[half + i] = upper * c[half + i] + lower * (IsGradient ? -s[i] : s[half + i]);
        }
      }
    }
  });
}

}  // namespace ortsweep
