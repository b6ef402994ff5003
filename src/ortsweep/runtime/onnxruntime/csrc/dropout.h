// The masks of compiler/frontend/dropout.py, which are cheaper to compute again than to store.
#pragma once

#include "arithmetic.h"

namespace ortsweep {

// The table behind a mask, from some element on. Compilers vectorize its 64-bit products badly, above all for AVX2.
class OddNumbers {
 public:
  OddNumbers(uint64_t step, Index first) : stride_(kLanes * step) {
    for (int half = 0; half < 2; ++half) {
      Words places;
      for (int lane = 0; lane < kLanes / 2; ++lane) places[lane] = 2 * lane + half;
      const Words weyl = (places + uint64_t(first + 1)) * step;
      halves_[half] = {weyl, weyl * (weyl + 1), (2 * weyl + stride_ + 1) * stride_};
    }
  }

  // Writes the next ones, in whole vectors.
  void write(int32_t* out, Index count) {
    Sequence even = halves_[0], odd = halves_[1];
    const uint64_t stride = stride_;
    for (Index i = 0; i < count; i += kLanes) {
      const Words pairs = (even.next(stride) | odd.next(stride) << 32) << 1 | 0x100000001;
      std::memcpy(out + i, &pairs, sizeof pairs);
    }
    halves_[0] = even, halves_[1] = odd;
  }

 private:
  typedef uint64_t Words __attribute__((vector_size(4 * kLanes)));
  typedef int64_t SignedWords __attribute__((vector_size(4 * kLanes)));

  // x / 2^32 with its sign, rounded towards zero, in the lower half of each word. The upper half is 0.
  static Words middle(Words x) { return (x + (Words(SignedWords(x) < 0) >> 32)) >> 32; }

  // Of the lower halves, with their signs.
  static Words squares(Words x) {
#if defined(__AVX512F__)
    return Words(_mm512_mul_epi32(__m512i(x), __m512i(x)));
#elif defined(__AVX2__)
    return Words(_mm256_mul_epi32(__m256i(x), __m256i(x)));
#else
    const SignedWords wide = SignedWords(x << 32) >> 32;
    return Words(wide * wide);
#endif
  }

  // Every kLanes-th element of a Weyl sequence. Its first square comes from sums of differences.
  struct Sequence {
    Words weyl, square_and_weyl, difference;

    Words next(uint64_t stride) {
      const Words state = middle(squares(middle(squares(middle(square_and_weyl)) + weyl)) + weyl);
      weyl += stride, square_and_weyl += difference, difference += 2 * stride * stride;
      return state;
    }
  };

  const uint64_t stride_;
  Sequence halves_[2];
};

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
      const uint32_t key = keys_[run % keys_.size];
      if (is_computed()) {
        OddNumbers numbers(recipe_.step, at + recipe_.outer.before(at) + recipe_.inner.before(at));
        alignas(64) int32_t table[kAtOnce];
        for (Index done = 0; done < length; done += kAtOnce) {
          numbers.write(table, std::min(kAtOnce, length - done));
          mask(in + done, out + done, std::min(kAtOnce, length - done), table, key);
        }
      } else {
        mask(in, out, length, table_.data + at, key);
      }
      in += length, out += length, first += length, count -= length;
    }
  }

 private:
  static constexpr Index kAtOnce = 256;

  void mask(const float* in, float* out, Index count, const int32_t* table, uint32_t key) const {
    fill(out, count, [=, below = threshold_[0], factor = scale_[0]](Index i) {
      return in[i] * (int32_t(table[i] * key) < below ? factor : 0.0f);
    });
  }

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
