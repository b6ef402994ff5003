// LayerNorm, RMSNorm and BatchNorm.
#pragma once

#include "arithmetic.h"

namespace ortsweep {

// Over the last axis.
inline void layer_norm(Call& call) {
  const auto x = call.input(), scale = call.input(), bias = call.input(), epsilon = call.input();
  const Index width = x.shape.back();
  require(scale.size == width && bias.size == width, "the norm's weights do not fit its input");
  Shape reduced = x.shape;
  reduced.back() = 1;
  float *y = call.output(x.shape), *means = call.output(reduced), *inverses = call.output(reduced);
  call.in_blocks(x.size / width, width, [&](Index first, Index end) {
    for (Index row = first; row < end; ++row) {
      const float* in = x.data + row * width;
      const float mean = means[row] = sum_of(width, [=](Index i) { return in[i]; }) / width;
      const float variance = sum_of(width, [=](Index i) { return (in[i] - mean) * (in[i] - mean); }) / width;
      const float inverse = inverses[row] = 1 / std::sqrt(variance + epsilon[0]);
      fill(y + row * width, width, [=, scale = scale.data, bias = bias.data](Index i) {
        return (in[i] - mean) * inverse * scale[i] + bias[i];
      });
    }
  });
}

inline void layer_norm_gradient(Call& call) {
  const auto dy = call.input(), x = call.input(), scales = call.input(), means = call.input(), inverses = call.input();
  const Index width = x.shape.back();
  float* dx = call.output(x.shape);
  const auto totals = call.summed(x.size / width, width, 2 * width, [&](Index first, Index end, float* sums) {
    for (Index row = first; row < end; ++row) {
      const float *in = x.data + row * width, *gradient = dy.data + row * width, *scale = scales.data;
      const float mean = means[row], inverse = inverses[row];
      float along = 0, offset = 0;
#pragma omp simd reduction(+ : along, offset)
      for (Index i = 0; i < width; ++i) {
        const float of_scale = gradient[i] * (in[i] - mean) * inverse;
        sums[i] += of_scale;
        sums[width + i] += gradient[i];
        along += of_scale * scale[i];
        offset += gradient[i] * scale[i];
      }
      along *= inverse / width;
      offset /= width;
      fill(dx + row * width, width,
           [=](Index i) { return (gradient[i] * scale[i] - offset - (in[i] - mean) * along) * inverse; });
    }
  });
  std::copy_n(totals.data(), width, call.output(scales.shape));
  std::copy_n(totals.data() + width, width, call.output(scales.shape));
}

// Over the last axis.
inline void rms_norm(Call& call) {
  const auto x = call.input(), scale = call.input(), epsilon = call.input();
  const Index width = x.shape.back();
  require(scale.size == width, "the norm's weights do not fit its input");
  Shape reduced = x.shape;
  reduced.back() = 1;
  float *y = call.output(x.shape), *inverses = call.output(reduced);
  call.in_blocks(x.size / width, width, [&](Index first, Index end) {
    for (Index row = first; row < end; ++row) {
      const float* in = x.data + row * width;
      const float mean_square = sum_of(width, [=](Index i) { return in[i] * in[i]; }) / width;
      const float inverse = inverses[row] = 1 / std::sqrt(mean_square + epsilon[0]);
      fill(y + row * width, width, [=, scale = scale.data](Index i) { return in[i] * inverse * scale[i]; });
    }
  });
}

inline void rms_norm_gradient(Call& call) {
  const auto dy = call.input(), x = call.input(), scales = call.input(), inverses = call.input();
  const Index width = x.shape.back();
  require(dy.size == x.size, "the gradient does not fit the norm");
  float* dx = call.output(x.shape);
  const auto totals = call.summed(x.size / width, width, width, [&](Index first, Index end, float* sums) {
    for (Index row = first; row < end; ++row) {
      const float *in = x.data + row * width, *gradient = dy.data + row * width, *scale = scales.data;
      const float inverse = inverses[row];
      const float along = inverse / width * sum_of(width, [=](Index i) {
        const float of_scale = gradient[i] * in[i] * inverse;
        sums[i] += of_scale;
        return of_scale * scale[i];
      });
      fill(dx + row * width, width, [=](Index i) { return (gradient[i] * scale[i] - in[i] * along) * inverse; });
    }
  });
  std::copy_n(totals.data(), width, call.output(scales.shape));
}

// The elements of one channel of [batch, channels, ...]. All passes over them run together, while they are in cache.
struct Channel {
  Index first, end, stride, plane;

  Channel(const Shape& shape, Index number)
      : first(number * product(shape, 2)), end(product(shape)), stride(product(shape, 1)), plane(product(shape, 2)) {}

  Index size() const { return end / stride * plane; }

  template <class Term>
  float mean(const Term& term) const {
    double total = 0;
    for (Index at = first; at < end; at += stride) total += sum_of(plane, [=](Index i) { return term(at + i); });
    return static_cast<float>(total / size());
  }

  template <class Value>
  void write(float* out, const Value& value) const {
    for (Index at = first; at < end; at += stride) fill(out + at, plane, [=](Index i) { return value(at + i); });
  }
};

// `floor` is 0 for a ReLU that follows, and otherwise minus infinity.
inline void batch_norm(Call& call) {
  const auto x = call.input(), scale = call.input(), bias = call.input(), epsilon = call.input(), floor = call.input();
  float* y = call.output(x.shape);
  float *means = call.output(scale.shape), *variances = call.output(scale.shape), *inverses = call.output(scale.shape);
  call.parallel(x.shape[1], [&](Index c) {
    const Channel channel(x.shape, c);
    const float* in = x.data;
    const float mean = means[c] = channel.mean([=](Index i) { return in[i]; });
    variances[c] = channel.mean([=](Index i) { return (in[i] - mean) * (in[i] - mean); });
    inverses[c] = 1 / std::sqrt(variances[c] + epsilon[0]);
    channel.write(y, [=, factor = inverses[c] * scale[c], shift = bias[c], lowest = floor[0]](Index i) {
      const float value = (in[i] - mean) * factor + shift;
      return value < lowest ? lowest : value;
    });
  });
}

// `rectified` is the result of the ReLU that follows, if there is one.
inline void batch_norm_gradient(Call& call) {
  const auto dy = call.input(), x = call.input(), scale = call.input(), means = call.input(), inverses = call.input();
  const auto rectified = call.input();
  float *dx = call.output(x.shape), *of_scale = call.output(scale.shape), *of_bias = call.output(scale.shape);
  call.parallel(x.shape[1], [&](Index c) {
    const Channel channel(x.shape, c);
    const float *in = x.data, *gradient = dy.data, mean = means[c], inverse = inverses[c];
    if (rectified.size) {
      channel.write(dx, [=, y = rectified.data](Index i) {
        const float passed = gradient[i];
        return y[i] > 0 ? passed : 0.0f;
      });
      gradient = dx;
    }
    const float offset = channel.mean([=](Index i) { return gradient[i]; });
    const float along = channel.mean([=](Index i) { return gradient[i] * (in[i] - mean); }) * inverse;
    channel.write(dx, [=, factor = scale[c] * inverse](Index i) {
      return (gradient[i] - offset - (in[i] - mean) * inverse * along) * factor;
    });
    of_scale[c] = along * channel.size();
    of_bias[c] = offset * channel.size();
  });
}

}  // namespace ortsweep
