// Activations and softmax.
#pragma once

#include "arithmetic.h"

namespace ortsweep {

struct Gate {
  float value, slope;  // GELU is x * value
};

// The normal distribution's tail by Abramowitz and Stegun, 26.2.17, to 8e-8.
inline Gate exact_gate(float x) {
  const float density = 0.39894228f * exp_of_negative(-0.5f * x * x), t = 1 / (1 + 0.2316419f * std::fabs(x));
  const float tail =
      density * t * (0.31938153f + t * (-0.356563782f + t * (1.781477937f + t * (-1.821255978f + t * 1.330274429f))));
  return {x < 0 ? tail : 1 - tail, density};
}

inline Gate tanh_gate(float x) {
  constexpr float kLinear = 1.59576912f, kCubic = kLinear * 0.044715f;
  const float small = exp_of_negative(-std::fabs(x) * (kLinear + kCubic * x * x)), upper = 1 / (1 + small);
  return {x < 0 ? small * upper : upper, small * upper * upper * (kLinear + 3 * kCubic * x * x)};
}

template <class Value>
void map(Call& call, const Shape& shape, const Value& value) {
  float* out = call.output(shape);
  call.in_blocks(product(shape), 1, [&](Index first, Index end) {
    fill(out + first, end - first, [value, first](Index i) { return value(first + i); });
  });
}

template <Gate (*gate)(float)>
void gelu(Call& call) {
  const auto x = call.input();
  map(call, x.shape, [x = x.data](Index i) { return x[i] * gate(x[i]).value; });
}

template <Gate (*gate)(float)>
void gelu_gradient(Call& call) {
  const auto dy = call.input(), x = call.input();
  map(call, x.shape, [dy = dy.data, x = x.data](Index i) {
    const Gate at = gate(x[i]);
    return dy[i] * (at.value + x[i] * at.slope);
  });
}

inline void relu_gradient(Call& call) {
  const auto dy = call.input(), y = call.input();
  map(call, y.shape, [dy = dy.data, y = y.data](Index i) {
    const float passed = dy[i];
    return y[i] > 0 ? passed : 0.0f;
  });
}

inline float sigmoid(float x) {
  const float small = exp_of_negative(-std::fabs(x));
  return (x < 0 ? small : 1) / (1 + small);
}

// silu(gate) * x
inline void swiglu(Call& call) {
  const auto gate = call.input(), x = call.input();
  require(gate.size == x.size, "the gate does not fit what it gates");
  map(call, x.shape, [gate = gate.data, x = x.data](Index i) { return gate[i] * sigmoid(gate[i]) * x[i]; });
}

inline void swiglu_gradient(Call& call) {
  const auto dy = call.input(), gates = call.input(), xs = call.input();
  require(gates.size == xs.size && dy.size == xs.size, "the gate does not fit what it gates");
  float *of_gate = call.output(xs.shape), *of_x = call.output(xs.shape);
  call.in_blocks(xs.size, 1, [=, dy = dy.data, gates = gates.data, xs = xs.data](Index first, Index end) {
#pragma omp simd
    for (Index i = first; i < end; ++i) {
      const float gate = gates[i], open = sigmoid(gate), passed = dy[i] * open;
      of_gate[i] = passed * xs[i] * (1 + gate * (1 - open));
      of_x[i] = passed * gate;
    }
  });
}

inline void softmax_gradient_of_row(const float* dy, const float* y, float* dx, Index width) {
  const float along = sum_of(width, [=](Index i) { return dy[i] * y[i]; });
  fill(dx, width, [=](Index i) { return y[i] * (dy[i] - along); });
}

inline void softmax_gradient(Call& call) {
  const auto dy = call.input(), y = call.input();
  const Index width = y.shape.back();
  float* dx = call.output(y.shape);
  call.in_blocks(y.size / width, width, [&](Index first, Index end) {
    for (Index at = first * width; at < end * width; at += width)
      softmax_gradient_of_row(dy.data + at, y.data + at, dx + at, width);
  });
}

// The gradient of one chosen element in each row of LogSoftmax.
inline void cross_entropy_gradient(Call& call) {
  const auto dy = call.input();
  const auto chosen = call.input<int64_t>();
  const auto logs = call.input();
  const Index width = logs.shape.back();
  require(chosen.size * width == logs.size && dy.size == chosen.size, "there is not one label for each row");
  for (Index row = 0; row < chosen.size; ++row)
    require(-width <= chosen[row] && chosen[row] < width, "a label is out of range");
  float* dx = call.output(logs.shape);
  call.in_blocks(chosen.size, width, [&](Index first, Index end) {
    for (Index row = first; row < end; ++row) {
      fill(dx + row * width, width,
           [factor = -dy[row], own = logs.data + row * width](Index i) { return factor * exp_of_negative(own[i]); });
      dx[row * width + (chosen[row] + width) % width] += dy[row];
    }
  });
}

}  // namespace ortsweep
