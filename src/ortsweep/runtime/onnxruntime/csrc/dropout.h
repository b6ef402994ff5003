// The masks of compiler/frontend/dropout.py, which are cheaper to compute again than to store.
#pragma once

#include "arithmetic.h"

namespace ortsweep {

// An element of the table behind a mask, from its place in a Weyl sequence.
inline uint32_t odd_number(uint64_t weyl) {
  const auto middle = [=](uint64_t square) { return int64_t(square + weyl) / (int64_t(1) << 32); };
  int64_t state = middle(weyl * weyl);
  state = middle(state * state);
  return 2 * uint32_t(middle(state * state)) + 1;
}

class Mask {
 public:
  explicit Mask(Call& call)
      : table_(call.input<int32_t>()), keys_(call.input<int32_t>()), threshold_(call.input<int32_t>()), scale_(call.input()) {
    if (is_computed()) {
      std::memcpy(&recipe_, table_.data, sizeof recipe_);
    } else if (is_present()) {
      recipe_ = {0, table_.size / table_.shape.back(), table_.shape.back(), 0, {INT64_MAX, 0}, {INT64_MAX, 0}};
    }
  }

  bool is_present() const { return table_.size > 0; }
  Index size() const { return recipe_.runs * recipe_.per_run * keys_.size; }

  // `in` and `out` point at the element `first` of the masked tensor.
  void apply(const float* in, float* out, Index first, Index count) const {
    while (count > 0) {
      const Index run = first / recipe_.per_run, within = first % recipe_.per_run;
      const Index at = recipe_.skipped + run / keys_.size * recipe_.per_run + within;
      const Index length = std::min({count, recipe_.per_run - within, recipe_.inner.span - at % recipe_.inner.span});
      const auto masked = [=, key = uint32_t(keys_[run % keys_.size]), below = threshold_[0], factor = scale_[0]](
                              Index i, uint32_t odd) { return in[i] * (int32_t(odd * key) < below ? factor : 0.0f); };
      if (is_computed()) {
        const uint64_t step = recipe_.step;
        uint64_t weyl = (at + recipe_.outer.before(at) + recipe_.inner.before(at) + 1) * step;
#pragma omp simd linear(weyl : step)
        for (Index i = 0; i < length; ++i) {
          out[i] = masked(i, odd_number(weyl));
          weyl += step;
        }
      } else {
        fill(out, length, [=, own = table_.data + at](Index i) { return masked(i, own[i]); });
      }
      in += length, out += length, first += length, count -= length;
    }
  }

 private:
  // In a tensor of shortened texts, `length` elements were cut off after each `span`. They keep their numbers.
  struct Gap {
    Index span, length;

    Index before(Index element) const { return element / span * length; }
  };

  // The table is [runs, 1, per_run]. In the place of a large one stand the bytes of this, with one axis.
  struct Recipe {
    uint64_t step;
    Index runs, per_run, skipped;
    Gap outer, inner;
  };

  bool is_computed() const { return table_.shape.size() == 1 && table_.size * sizeof(int32_t) == sizeof(Recipe); }

  const Input<int32_t> table_, keys_, threshold_;
  const Input<float> scale_;
  Recipe recipe_{};
};

inline void dropout(Call& call) {
  const auto x = call.input();
  const Mask mask(call);
  const auto places = call.input<int64_t>();  // without padding: of each token among the rows that the mask is for
  float* y = call.output(x.shape);
  if (places.size) {
    const Index width = x.size / places.size;
    require((places[places.size - 1] + 1) * width <= mask.size(), "the dropout mask does not fit its tokens");
    return call.in_blocks(places.size, width, [&](Index first, Index end) {
      for (Index at = first; at < end; ++at) mask.apply(x.data + at * width, y + at * width, places[at] * width, width);
    });
  }
  require(mask.size() == x.size, "the dropout mask does not fit its tensor");
  call.in_blocks(x.size, 1, [&](Index first, Index end) { mask.apply(x.data + first, y + first, first, end - first); });
}

}  // namespace ortsweep
