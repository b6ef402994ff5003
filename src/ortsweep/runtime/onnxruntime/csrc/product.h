// Matrix products of any size, on all threads.
//
// A thread takes a block of the result's columns. It packs that block of b, which then stays in its second-level cache
// while the rows of a pass by. Meanwhile it prefetches the next block, since weights come from main memory.
#pragma once

#include "tiles.h"

namespace ortsweep {

// c = addend + a b, where the addend may be c itself, or one row with a pitch of 0. The threads do not change a bit.
class Product {
 public:
  Product(Matrix a, Matrix b, Rows c, ConstRows addend, Index rows, Index depth, Index columns)
      : a_(a), b_(b), c_(c), addend_(addend), rows_(rows), depth_(depth), columns_(columns),
        slab_(padded(divide_up(depth, std::max<Index>(divide_up(depth, kDepth), 1)))) {}

  template <class Pool>
  void run(Pool& call) {
    if (rows_ == 0 || columns_ == 0) return;
    const Index threads = std::clamp<Index>(rows_ * depth_ * columns_ / kTermsPerThread, 1, pool_size);
    divide(threads);
    std::atomic<Index> next{threads};  // each has its first block for certain, even if it wakes late
    call.parallel(threads, [&](Index number) {
      while (number < blocks()) number = compute(number, next);
    });
  }

 private:
  static constexpr Index kDepth = 256, kWidth = kLanes == 16 ? 320 : 160;  // of a packed block
  static constexpr Index kGroup = 48;  // rows of a, in whole strips and vectors
  static constexpr Index kTermsPerThread = 1 << 18;

  struct Block {
    Index row, rows, column, columns;
  };

  Index blocks() const { return row_parts_ * column_parts_; }

  // Into a multiple of `threads` blocks. Each part of the rows packs b again, and each part of the columns reads a.
  void divide(Index threads) {
    const Index fewest = divide_up(columns_, kWidth);
    Index least_cost = INT64_MAX;
    for (Index down = 1; down <= std::min(threads, divide_up(rows_, kStrip)); ++down) {
      const Index teams = threads / down;
      const Index across = std::min(divide_up(fewest, teams) * teams, divide_up(columns_, kLine));
      const Index height = divide_up(rows_, down), width = divide_up(columns_, across * kLine) * kLine;
      const Index cost = divide_up(across, teams) * (height + 24) * (width + 16);
      if (cost < least_cost) least_cost = cost, row_parts_ = down, column_parts_ = across;
    }
  }

  Block block(Index number) const {
    // The larger parts come first, so that the threads end together.
    const auto edge = [](Index size, Index unit, Index part, Index parts) {
      const Index units = divide_up(size, unit);
      return std::min(size, (units / parts * part + std::min(part, units % parts)) * unit);
    };
    const Index down = number % row_parts_, across = number / row_parts_;
    // Whole panels are fastest, and with enough of them the threads' shares are even all the same.
    const Index unit = columns_ >= 16 * kWidth && columns_ >= 2 * kPanel * column_parts_ ? kPanel : kLine;
    const Index row = edge(rows_, kStrip, down, row_parts_), column = edge(columns_, unit, across, column_parts_);
    return {row, edge(rows_, kStrip, down + 1, row_parts_) - row, column,
            edge(columns_, unit, across + 1, column_parts_) - column};
  }

  // Returns the number of the block that this thread takes next.
  Index compute(Index number, std::atomic<Index>& next) const {
    const Block own = block(number);
    const Index pitch = slab_ + kLine, panels = divide_up(own.columns, kPanel);
    const auto [packed, group] = carve(slab_ * panels * kPanel, kGroup * pitch);
    for (Index k = 0; k < std::max<Index>(depth_, 1); k += slab_ ? slab_ : 1) {
      const Index depth = std::min(slab_, depth_ - k), steps_per_strip = panels * divide_up(depth, kTermsPerStep);
      pack_panels(b_.from(k, own.column), depth, own.columns, packed);

      const bool is_last = k + depth == depth_;
      if (is_last) number = next++;
      const Block coming = !is_last ? own : number < blocks() ? block(number) : Block{};
      const Index coming_k = is_last ? 0 : k + depth, coming_depth = std::min(slab_, depth_ - coming_k);
      Ahead ahead;
      ahead.b = {b_.from(coming_k, coming.column), coming_depth, coming.columns, own.rows / kStrip * steps_per_strip};

      for (Index row = own.row, end = own.row + own.rows; row < end; row += kGroup) {
        const Index rows = std::min(kGroup, end - row), steps = rows / kStrip * steps_per_strip;
        if (row + rows < end) {
          ahead.a = {a_.from(row + rows, k), std::min(kGroup, end - row - rows), depth, steps};
        } else {
          ahead.a = {a_.from(coming.row, coming_k), std::min(kGroup, coming.rows), coming_depth, steps};
        }
        Matrix a = a_.from(row, k);
        if (a.column_stride != 1) pack(a, rows, depth, {group, pitch}), a = {group, pitch, 1};
        const ConstRows addend = k > 0 ? ConstRows(c_) : addend_;
        multiply_group(a, packed, c_.from(row, own.column), addend.from(row, own.column), rows, depth, own.columns, ahead);
      }
    }
    return number;
  }

  static void pack_panels(Matrix b, Index depth, Index columns, float* packed) {
    // In the order in which b lies in memory.
    const Index at_once = b.column_stride == 1 ? 8 : depth;
    for (Index k = 0; k < depth; k += at_once) {
      for (Index column = 0; column < columns; column += kPanel) {
        const Rows panel{packed + column * depth, kPanel};
        pack(b.from(k, column), std::min(at_once, depth - k), std::min(kPanel, columns - column), panel.from(k));
      }
    }
  }

  static void multiply_group(Matrix a, const float* packed, Rows c, ConstRows addend, Index rows, Index depth,
                             Index columns, Ahead& ahead) {
    for (Index row = 0; row < rows; row += kStrip) {
      for (Index column = 0; column < columns; column += kPanel) {
        const Index height = std::min(kStrip, rows - row), width = std::min(kPanel, columns - column);
        const ConstRows panel{packed + column * depth, kPanel}, own = addend.from(row, column);
        if (width % kLanes == 0) {
          multiply_tile(a.from(row), panel, c.from(row, column), own, height, depth, width, &ahead);
          continue;
        }
        alignas(64) float edge[kStrip * kPanel];
        multiply_tile(a.from(row), panel, {edge, kPanel}, {}, height, depth, width, &ahead);
        for (Index r = 0; r < height; ++r)
          for (Index i = 0; i < width; ++i)
            c[row + r][column + i] = own.data ? own[r][i] + edge[r * kPanel + i] : edge[r * kPanel + i];
      }
    }
  }

  const Matrix a_, b_;
  const Rows c_;
  const ConstRows addend_;
  const Index rows_, depth_, columns_, slab_;  // a slab is the part of the depth that is packed at once
  Index row_parts_ = 1, column_parts_ = 1;
};

inline Matrix matrix_of(const Input<float>& x, bool is_transposed) {
  require(x.shape.size() == 2, "an operand of a product is not a matrix");
  const Matrix plain{x.data, x.shape[1], 1};
  return is_transposed ? plain.transposed() : plain;
}

// Gemm without factors. The addend is optional, and is a row or a matrix.
inline void matrix_product(Call& call) {
  const auto a = call.input(), b = call.input();
  const auto transposes = call.input<int64_t>();
  const auto addend = call.input();
  const Matrix left = matrix_of(a, transposes[0]), right = matrix_of(b, transposes[1]);
  const Index rows = a.shape[transposes[0]], depth = b.shape[transposes[1]], columns = b.shape[1 - transposes[1]];
  require(a.shape[1 - transposes[0]] == depth, "the operands of a product do not fit each other");
  require(!addend.size || addend.size == columns || addend.size == rows * columns, "a product's addend does not fit");
  const ConstRows added{addend.data, addend.size == columns ? 0 : columns};
  Product(left, right, {call.output({rows, columns}), columns}, added, rows, depth, columns).run(call);
}

}  // namespace ortsweep
