// Matrix products of any size, on all threads.
//
// A thread takes a block of the result's columns. It packs that block of b, which then stays in its second-level cache
// while the rows of a pass by. Meanwhile it prefetches the next block, since weights come from main memory.
#pragma once

#include <unistd.h>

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
    const Index threads = std::clamp<Index>(rows_ * depth_ * columns_ / kTermsPerThread, 1, all_threads());
    divide(threads);
    std::atomic<Index> next{threads};  // each has its first block for certain, even if it wakes late
    std::vector<Untaken> last_slabs(blocks());
    call.parallel(threads, [&](Index number) {
      while (number < blocks()) number = compute(number, next, last_slabs[number]);
      // No two cores are equally fast, so one that is done takes rows from those that are not.
      for (Index other = blocks() - 1; other >= std::max<Index>(blocks() - 2 * threads, 0); --other) {
        if (last_slabs[other].rows.load(std::memory_order_relaxed) > 2 * portion(0))
          compute_slab(block(other), last_slab(), last_slabs[other], {}, 0);
      }
    });
  }

 private:
  // Of a packed block. Processors without AVX-512 often have only 512 KB of that cache, and it takes a third.
  static constexpr Index kDepth = kLanes == 16 ? 256 : 288, kWide = 320, kWidth = kLanes == 16 ? kWide : 160;
  static constexpr Index kGroup = 48;  // rows of a, in whole strips and vectors
  static constexpr Index kTermsPerThread = 1 << 18;

  struct Block {
    Index row, rows, column, columns;
  };

  // How many of a block's last rows no thread has begun, in one slab.
  struct alignas(64) Untaken {
    std::atomic<Index> rows{0};
  };

  // Each block of columns transposes a again if it must, so wide ones pay where they fit. The bits stay the same.
  static bool has_large_cache() {
#ifdef _SC_LEVEL2_CACHE_SIZE
    static const bool is_large = sysconf(_SC_LEVEL2_CACHE_SIZE) >= 1 << 20;
    return is_large;
#else
    return false;
#endif
  }

  Index last_slab() const { return depth_ ? (depth_ - 1) / slab_ * slab_ : 0; }

  // The rows to take at once. At the end they are few, unless they must be transposed.
  Index portion(Index left) const { return a_.column_stride != 1 || left > 2 * kGroup ? kGroup : 2 * kStrip; }

  Index blocks() const { return row_parts_ * column_parts_; }

  // Into a multiple of `threads` blocks. Each part of the rows packs b again, and each part of the columns reads a.
  void divide(Index threads) {
    const Index fewest = divide_up(columns_, a_.column_stride != 1 && has_large_cache() ? kWide : kWidth);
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
  Index compute(Index number, std::atomic<Index>& next, Untaken& shared) const {
    const Block own = block(number);
    for (Index k = 0; k < last_slab(); k += slab_) {
      Untaken alone{own.rows};
      compute_slab(own, k, alone, own, k + slab_);
    }
    number = next++;
    shared.rows = own.rows;
    compute_slab(own, last_slab(), shared, number < blocks() ? block(number) : Block{}, 0);
    return number;
  }

  // Adds the terms from k on to the rows that it can take, and prefetches those of the coming block from coming_k on.
  void compute_slab(const Block& own, Index k, Untaken& untaken, const Block& coming, Index coming_k) const {
    const Index pitch = slab_ + kLine, panels = divide_up(own.columns, kPanel), end = own.row + own.rows;
    const Index depth = std::min(slab_, depth_ - k), coming_depth = std::min(slab_, depth_ - coming_k);
    const Index steps_per_strip = panels * divide_up(depth, kTermsPerStep);
    const auto [packed, group] = carve(slab_ * panels * kPanel, kGroup * pitch);
    pack_panels(b_.from(k, own.column), depth, own.columns, packed);
    Ahead ahead;
    ahead.b = {b_.from(coming_k, coming.column), coming_depth, coming.columns, own.rows / kStrip * steps_per_strip};

    for (Index left = untaken.rows; left > 0; left = untaken.rows) {
      const Index rows = std::min(portion(left), left), row = end - left, steps = rows / kStrip * steps_per_strip;
      if (!untaken.rows.compare_exchange_weak(left, left - rows)) continue;
      if (rows < left) {
        ahead.a = {a_.from(row + rows, k), std::min(portion(left - rows), left - rows), depth, steps};
      } else {
        ahead.a = {a_.from(coming.row, coming_k), std::min(kGroup, coming.rows), coming_depth, steps};
      }
      Matrix a = a_.from(row, k);
      if (a.column_stride != 1) pack(a, rows, depth, {group, pitch}), a = {group, pitch, 1};
      const ConstRows addend = k > 0 ? ConstRows(c_) : addend_;
      multiply_group(a, packed, c_.from(row, own.column), addend.from(row, own.column), rows, depth, own.columns, ahead);
    }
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
