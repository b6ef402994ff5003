// Operators that slide a window over [batch, channels, ...], in any number of dimensions.
//
// The geometry comes as a table, [window..., result...], of the place in a plane that each element of each window
// reads.
#pragma once

#include "rows.h"
#include "tiles.h"

namespace ortsweep {

inline Shape joined(Shape leading, Shape::const_iterator first, Shape::const_iterator end) {
  leading.insert(leading.end(), first, end);
  return leading;
}

// In this table, padding repeats a place that is inside the window.
inline void max_pool(Call& call) {
  const auto x = call.input();
  const auto table = call.input<int32_t>();
  const Shape shape = joined({x.shape[0], x.shape[1]}, table.shape.begin() + table.shape.size() / 2, table.shape.end());
  const Index plane = product(x.shape, 2), results = product(shape, 2), taps = table.size / results;
  float* y = call.output(shape);
  int64_t* winners = call.output<int64_t>(shape);
  call.in_blocks(x.size / plane, table.size, [&](Index first, Index end) {
    float* values = scratch(2 * padded(results));
    int32_t* best_places = reinterpret_cast<int32_t*>(values + padded(results));
    for (Index number = first; number < end; ++number) {
      const float* in = x.data + number * plane;
      float* best = y + number * results;
      for (Index i = 0; i < results; ++i) best[i] = in[best_places[i] = table[i]];
      for (Index tap = 1; tap < taps; ++tap) {
        const int32_t* places = table.data + tap * results;
        for (Index i = 0; i < results; ++i) values[i] = in[places[i]];
#pragma omp simd
        for (Index i = 0; i < results; ++i) {
          const float value = values[i], held = best[i];
          const int32_t place = places[i], held_place = best_places[i];
          const bool wins = (value > held) | (value != value);
          best[i] = wins ? value : held;
          best_places[i] = wins ? place : held_place;
        }
      }
      for (Index i = 0; i < results; ++i) winners[number * results + i] = number * plane + best_places[i];
    }
  });
}

inline void max_pool_gradient(Call& call) {
  const auto dy = call.input();
  const auto winners = call.input<int64_t>(), sizes = call.input<int64_t>();
  const Shape shape(sizes.data, sizes.data + sizes.size);
  const Index plane = product(shape, 2), results = product(dy.shape, 2);
  float* dx = call.output(shape);
  call.in_blocks(dy.size / results, plane, [&](Index first, Index end) {
    std::fill(dx + first * plane, dx + end * plane, 0.0f);
    // ONNX Runtime's own MaxPool names no place in a window that has only NaN or minus infinity.
    for (Index i = first * results; i < end * results; ++i)
      if (first * plane <= winners[i] && winners[i] < end * plane) dx[winners[i]] += dy[i];
  });
}

// In this table, padding is the place after the plane's last. The convolution has one group.
inline void convolution_weight_gradient(Call& call) {
  const auto dy = call.input(), x = call.input();
  const auto table = call.input<int32_t>();
  const Index batch = x.shape[0], inputs = x.shape[1], outputs = dy.shape[1], pitch = padded(outputs);
  const Index plane = product(x.shape, 2), results = product(dy.shape, 2), taps = table.size / results;
  float* dw = call.output(joined({outputs, inputs}, table.shape.begin(), table.shape.begin() + table.shape.size() / 2));

  // A task takes some channels of some samples. It builds the transposed gradient, so that vectors run over outputs.
  constexpr Index kResultsAtOnce = 256;
  const Index channels = std::min(inputs, divide_up(512, taps)), groups = divide_up(inputs, channels);
  const Index slices = std::min(batch, divide_up(16, groups)), whole = inputs * taps * pitch;
  std::vector<float> sums(slices * whole);
  call.parallel(slices * groups, [&](Index task) {
    const Index slice = task / groups, first = task % groups * channels, count = std::min(channels, inputs - first);
    float* responses = scratch(kResultsAtOnce * (pitch + count * taps) + count * (plane + 1));
    float *patches = responses + kResultsAtOnce * pitch, *planes = patches + kResultsAtOnce * count * taps;
    for (Index sample = batch * slice / slices; sample < batch * (slice + 1) / slices; ++sample) {
      for (Index c = 0; c < count; ++c)
        *std::copy_n(x.data + (sample * inputs + first + c) * plane, plane, planes + c * (plane + 1)) = 0;
      for (Index start = 0; start < results; start += kResultsAtOnce) {
        const Index length = std::min(kResultsAtOnce, results - start);
        pack({dy.data + sample * outputs * results + start, 1, results}, length, outputs, {responses, pitch});
        for (Index row = 0; row < count * taps; ++row) {
          const float* in = planes + row / taps * (plane + 1);
          const int32_t* places = table.data + row % taps * results + start;
          fill(patches + row * length, length, [=](Index i) { return in[places[i]]; });
        }
        float* out = sums.data() + slice * whole + first * taps * pitch;
        multiply({patches, length, 1}, {responses, pitch}, {out, pitch}, count * taps, length, outputs, true);
      }
    }
  });
  call.in_blocks(inputs * taps, pitch * slices, [&](Index first, Index end) {
    for (Index slice = 1; slice < slices; ++slice)
      add_to(&sums[first * pitch], &sums[slice * whole + first * pitch], (end - first) * pitch);
    for (Index o = 0; o < outputs; ++o)
      for (Index row = first; row < end; ++row) dw[o * inputs * taps + row] = sums[row * pitch + o];
  });
}

}  // namespace ortsweep
