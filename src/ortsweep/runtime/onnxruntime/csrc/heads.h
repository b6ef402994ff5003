// Tensors with attention's axes, in any order in memory.
#pragma once

#include "tiles.h"

namespace ortsweep {

constexpr int64_t kInOrder[4] = {0, 1, 2, 3};

// A tensor seen as [batch, head, position, feature]. One of fewer axes lacks the first ones.
struct Heads {
  Index sizes[4] = {1, 1, 1, 1}, strides[4] = {0, 0, 0, 0};

  // `axes` gives, for each of the tensor's axes in that view, its place in `shape`. Axes of size 1 broadcast.
  explicit Heads(const Shape& shape, const int64_t* axes = kInOrder) {
    require(shape.size() <= 4, "a tensor of attention has more than four axes");
    for (size_t i = 0, absent = 4 - shape.size(); i < shape.size(); ++i) {
      sizes[absent + i] = shape[axes[i]];
      strides[absent + i] = shape[axes[i]] == 1 ? 0 : product(shape, axes[i] + 1);
    }
  }

  // Whether it broadcasts to these sizes. The last axis must be there in full.
  bool spreads_over(const std::array<Index, 4>& whole) const {
    for (int axis = 0; axis < 3; ++axis)
      if (sizes[axis] != 1 && sizes[axis] != whole[axis]) return false;
    return sizes[3] == whole[3];
  }

  Index offset(Index batch, Index head) const { return batch * strides[0] + head * strides[1]; }
  Matrix of(const float* data, Index batch, Index head) const { return {data + offset(batch, head), strides[2], strides[3]}; }
};

}  // namespace ortsweep
