// dropout(softmax(scale * q k' + bias)) v, one head at a time in a thread's cache.
//
// The probabilities are never stored: the backward pass computes them again. Each tensor comes with the order of its
// axes in memory, so that no transposed copy is needed.
#pragma once

#include <array>
#include <utility>

#include "elementwise.h"

namespace ortsweep {

// A tensor seen as [batch, head, position, feature]. One of fewer axes lacks the first ones.
struct Heads {
  Index sizes[4] = {1, 1, 1, 1}, strides[4] = {0, 0, 0, 0};

  // `axes` gives, for each of the tensor's axes in that view, its place in `shape`. Axes of size 1 broadcast.
  Heads(const Shape& shape, const int64_t* axes) {
    for (size_t i = 0, absent = 4 - shape.size(); i < shape.size(); ++i) {
      sizes[absent + i] = shape[axes[i]];
      strides[absent + i] = shape[axes[i]] == 1 ? 0 : product(shape, axes[i] + 1);
    }
  }

  Index offset(Index batch, Index head) const { return batch * strides[0] + head * strides[1]; }
  Matrix of(const float* data, Index batch, Index head) const { return {data + offset(batch, head), strides[2], strides[3]}; }
};

class Attention {
 public:
  explicit Attention(Call& call)
      : call_(call), q_(call.input()), k_(call.input()), v_(call.input()), bias_(call.input()), mask_(call),
        axes_(call.input<int64_t>()), factors_(call.input()), rank_(q_.shape.size()),
        query_(q_.shape, axes(0)), key_(k_.shape, axes(1)), value_(v_.shape, axes(2)), biases_(bias_.shape, kInOrder),
        heads_(query_.sizes[1]), queries_(query_.sizes[2]), keys_(key_.sizes[2]), depth_(key_.sizes[3]),
        width_(value_.sizes[3]), pitch_(padded(keys_)) {
    for (const Heads* other : {&key_, &value_})
      require(std::equal(query_.sizes, query_.sizes + 2, other->sizes), "attention's operands differ in their heads");
    require(!mask_.is_present() || mask_.size() == tasks() * queries_ * keys_, "the dropout mask does not fit");
  }

  void forward() {
    const Result result = output(3, queries_, width_);
    call_.parallel(tasks(), [&](Index task) {
      const Index b = task / heads_, h = task % heads_;
      const auto [keys, values, weights, mixed] =
          carve(depth_ * pitch_, keys_ * padded(width_), kRows * pitch_, kRows * padded(width_));
      pack(key_.of(k_.data, b, h).transposed(), depth_, keys_, keys);
      pack(value_.of(v_.data, b, h), keys_, width_, values);
      for (Index first = 0; first < queries_; first += kRows) {
        const Index rows = std::min(kRows, queries_ - first);
        probabilities(b, h, first, rows, keys, weights);
        drop(task, first, rows, weights);
        multiply({weights, pitch_, 1}, values, mixed, rows, keys_, width_);
        result.write(b, h, first, rows, mixed, 1);
      }
    });
  }

  void backward() {
    const auto dy = call_.input();
    const Heads gradient(dy.shape, axes(3));
    const Result dq = output(4, queries_, depth_), dk = output(5, keys_, depth_), dv = output(6, keys_, width_);
    const Index deep = padded(depth_), wide = padded(width_);
    call_.parallel(tasks(), [&](Index task) {
      const Index b = task / heads_, h = task % heads_;
      const auto [keys, key_rows, values, of_keys, of_values, weights, of_weights, rows_of] =
          carve(depth_ * pitch_, keys_ * deep, width_ * pitch_, keys_ * deep, keys_ * wide, kRows * pitch_,
                kRows * pitch_, kRows * std::max(deep, wide));
      pack(key_.of(k_.data, b, h).transposed(), depth_, keys_, keys);
      pack(key_.of(k_.data, b, h), keys_, depth_, key_rows);
      pack(value_.of(v_.data, b, h).transposed(), width_, keys_, values);
      for (Index first = 0; first < queries_; first += kRows) {
        const Index rows = std::min(kRows, queries_ - first);
        const Matrix incoming = gradient.of(dy.data, b, h).from(first);
        probabilities(b, h, first, rows, keys, weights);
        multiply(incoming, values, of_weights, rows, width_, keys_);
        drop(task, first, rows, of_weights);
        for (Index at = 0; at < rows * pitch_; at += pitch_)
          softmax_gradient_of_row(of_weights + at, weights + at, of_weights + at, keys_);
        drop(task, first, rows, weights);
        pack(incoming, rows, width_, rows_of);
        multiply({weights, 1, pitch_}, rows_of, of_values, keys_, rows, width_, first > 0);
        pack(query_.of(q_.data, b, h).from(first), rows, depth_, rows_of);
        multiply({of_weights, 1, pitch_}, rows_of, of_keys, keys_, rows, depth_, first > 0);
        multiply({of_weights, pitch_, 1}, key_rows, rows_of, rows, keys_, depth_);
        dq.write(b, h, first, rows, rows_of, factors_[1]);
      }
      dk.write(b, h, 0, keys_, of_keys, factors_[2]);
      dv.write(b, h, 0, keys_, of_values, 1);
    });
  }

 private:
  static constexpr Index kRows = 96;
  static constexpr int64_t kInOrder[4] = {0, 1, 2, 3};

  struct Result {
    float* data;
    Heads view;

    void write(Index batch, Index head, Index first, Index rows, const float* packed, float factor) const {
      const Index width = view.sizes[3], step = view.strides[3];
      for (Index row = first; row < first + rows; ++row, packed += padded(width)) {
        float* out = data + view.offset(batch, head) + row * view.strides[2];
        if (step == 1) {
          fill(out, width, [=](Index i) { return packed[i] * factor; });
        } else {
          for (Index i = 0; i < width; ++i) out[i * step] = packed[i] * factor;
        }
      }
    }
  };

  template <class... Sizes>
  static std::array<float*, sizeof...(Sizes)> carve(Sizes... sizes) {
    float* next = scratch((sizes + ...));
    return {std::exchange(next, next + sizes)...};
  }

  const int64_t* axes(Index tensor) const { return axes_.data + tensor * rank_; }
  Index tasks() const { return query_.sizes[0] * heads_; }

  Result output(Index tensor, Index positions, Index features) {
    const Index sizes[4] = {query_.sizes[0], heads_, positions, features};
    Shape shape(rank_);
    for (Index i = 0; i < rank_; ++i) shape[axes(tensor)[i]] = sizes[4 - rank_ + i];
    return {call_.output(shape), Heads(shape, axes(tensor))};
  }

  void probabilities(Index batch, Index head, Index first, Index rows, const float* keys, float* out) const {
    multiply(query_.of(q_.data, batch, head).from(first), keys, out, rows, depth_, keys_);
    const float scale = factors_[0];
    for (Index row = first; row < first + rows; ++row, out += pitch_) {
      if (bias_.size) {
        const float* bias = &biases_.of(bias_.data, batch, head).at(row, 0);
        fill(out, keys_, [=](Index i) { return out[i] * scale + bias[i]; });
      } else {
        fill(out, keys_, [=](Index i) { return out[i] * scale; });
      }
      softmax_in_place(out, keys_);
    }
  }

  void drop(Index task, Index first, Index rows, float* values) const {
    if (!mask_.is_present()) return;
    const Index start = (task * queries_ + first) * keys_;
    if (pitch_ == keys_) return mask_.apply(values, values, start, rows * keys_);
    for (Index row = 0; row < rows; ++row, values += pitch_) mask_.apply(values, values, start + row * keys_, keys_);
  }

  Call& call_;
  const Input<float> q_, k_, v_, bias_;
  const Mask mask_;
  const Input<int64_t> axes_;   // for q, k, v, the result or its gradient, and the gradients of q, k and v
  const Input<float> factors_;  // on the scores, and on the gradients of q and k
  const Index rank_;
  const Heads query_, key_, value_, biases_;
  const Index heads_, queries_, keys_, depth_, width_, pitch_;
};

}  // namespace ortsweep
