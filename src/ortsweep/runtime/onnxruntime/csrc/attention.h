// dropout(softmax(mask(scale * q k') + bias)) v, for a few queries of one head at a time, in a thread's cache.
//
// The probabilities are never stored: the backward pass computes them again. Keys that all of those queries have
// masked are skipped. Several heads may share their keys and values. Each tensor comes with the order of its axes in
// memory, so that no transposed copy is needed. Without padding, the operands are one row of all texts' tokens, and
// the masks are still those of padded rows.
#pragma once

#include "dropout.h"
#include "heads.h"
#include "rows.h"

namespace ortsweep {

class Attention {
 public:
  Attention(Call& call, bool is_backward)
      : call_(call), q_(call.input()), k_(call.input()), v_(call.input()), bias_(call.input()), dropout_(call),
        axes_(call.input<int64_t>()), factors_(call.input()), dy_(is_backward ? call.input() : Input<float>{}),
        spans_(call.input<int32_t>()), visible_(call.input()), hiding_(call.input()),
        wanted_(is_backward ? call.input<int64_t>() : Input<int64_t>{}), texts_(call.input<int64_t>()), rank_(q_.shape.size()),
        query_(q_.shape, axes(0)), key_(k_.shape, axes(1)), value_(v_.shape, axes(2)), biases_(bias_.shape),
        visibles_(visible_.shape), heads_(query_.sizes[1]), group_(heads_ / key_.sizes[1]),
        samples_(texts_.size ? texts_.size - 2 : query_.sizes[0]), queries_(texts_.size ? texts_[0] : query_.sizes[2]),
        keys_(texts_.size ? texts_[0] : key_.sizes[2]), depth_(key_.sizes[3]), width_(value_.sizes[3]), pitch_(padded(keys_) + kLine),
        zeros_(keys_, 0.0f), ones_(keys_, 1.0f) {
    require(key_.sizes[0] == query_.sizes[0] && group_ * key_.sizes[1] == heads_ &&
                std::equal(key_.sizes, key_.sizes + 3, value_.sizes), "attention's operands differ in their heads");
    const std::array<Index, 4> scores{samples_, heads_, queries_, keys_};
    require((!bias_.size || biases_.spreads_over(scores)) && (!visible_.size || visibles_.spreads_over(scores)) &&
                (!spans_.size || spans_.size == 2 * queries_), "attention's mask does not fit");
    require(!texts_.size || texts_[samples_ + 1] == query_.sizes[2], "the texts do not fit attention's operands");
    require(!dropout_.is_present() || dropout_.size() == tasks() * queries_ * keys_, "the dropout mask does not fit");
  }

  void forward() {
    const Result result = output(3, heads_, query_.sizes[2], width_);
    const Index wide = padded(width_);
    call_.parallel(tasks(), [&](Index task) {
      const Text text = text_of(task / heads_);
      const Index h = task % heads_;
      const auto memory = carve(depth_ * pitch_, keys_ * wide, kRows * pitch_, kRows * wide);
      const Rows keys{memory[0], pitch_}, values{memory[1], wide}, weights{memory[2], pitch_}, mixed{memory[3], wide};
      pack(text.in(key_, k_.data, h / group_).transposed(), depth_, text.keys, keys);
      pack(text.in(value_, v_.data, h / group_), text.keys, width_, values);
      for (Index first = 0; first < text.queries; first += kRows) {
        const Block block = probabilities({text, h, first, std::min(kRows, text.queries - first)}, keys, weights);
        for (Index row = 0; row < block.rows && dropout_.is_present(); ++row) drop(block, row, weights[row], weights[row]);
        multiply(weights, values.from(block.key), mixed, block.rows, block.keys, width_);
        result.write(text, h, first, block.rows, mixed, 1);
      }
    });
  }

  // A gradient that is not wanted is empty. Heads that share keys give a fourth result, the memory for their terms.
  void backward() {
    const auto gradient_of = [&](Index operand, Index heads, Index positions, Index features) {
      if (wanted_[operand]) return output(4 + operand, heads, positions, features);
      call_.output({0});
      return Result{nullptr, Heads({})};
    };
    const Result dq = gradient_of(0, heads_, query_.sizes[2], depth_);
    const Result dk = gradient_of(1, heads_ / group_, key_.sizes[2], depth_);
    const Result dv = gradient_of(2, heads_ / group_, key_.sizes[2], width_);
    const Index deep = padded(depth_), wide = padded(width_), per_head = keys_ * (in_lines(depth_) + in_lines(width_));
    float* terms = group_ > 1 ? call_.output({samples_, heads_, per_head}) : nullptr;
    const Heads gradient(dy_.shape, axes(3));

    call_.parallel(tasks(), [&](Index task) {
      const Text text = text_of(task / heads_);
      const Index h = task % heads_;
      const auto memory = carve(depth_ * pitch_, keys_ * deep, width_ * pitch_, kRows * pitch_, kRows * pitch_, pitch_,
                                kRows * std::max(deep, wide), terms ? 0 : per_head);
      const Rows keys{memory[0], pitch_}, key_rows{memory[1], deep}, values{memory[2], pitch_};
      const Rows weights{memory[3], pitch_}, of_weights{memory[4], pitch_}, few_deep{memory[6], deep}, few_wide{memory[6], wide};
      const Rows of_keys{terms ? terms + task * per_head : memory[7], deep}, of_values{of_keys[text.keys], wide};
      std::fill_n(of_keys.data, text.keys * (deep + wide), 0.0f);
      pack(text.in(key_, k_.data, h / group_).transposed(), depth_, text.keys, keys);
      pack(text.in(key_, k_.data, h / group_), text.keys, depth_, key_rows);
      pack(text.in(value_, v_.data, h / group_).transposed(), width_, text.keys, values);
      for (Index first = 0; first < text.queries; first += kRows) {
        const Block block = probabilities({text, h, first, std::min(kRows, text.queries - first)}, keys, weights);
        const Matrix incoming = text.in(gradient, dy_.data, h).from(first);
        multiply(incoming, values.from(0, block.key), of_weights, block.rows, width_, block.keys);
        for (Index row = 0; row < block.rows; ++row) through_softmax(block, row, weights[row], of_weights[row], memory[5]);
        if (dv.data) {
          pack(incoming, block.rows, width_, few_wide);
          multiply(Matrix(weights).transposed(), few_wide, of_values.from(block.key), block.keys, block.rows, width_, true);
        }
        if (dk.data) {
          pack(text.in(query_, q_.data, h).from(first), block.rows, depth_, few_deep);
          multiply(Matrix(of_weights).transposed(), few_deep, of_keys.from(block.key), block.keys, block.rows, depth_, true);
        }
        if (dq.data) {
          multiply(of_weights, key_rows.from(block.key), few_deep, block.rows, block.keys, depth_);
          dq.write(text, h, first, block.rows, few_deep, factors_[1]);
        }
      }
      if (terms) return;
      dk.write(text, h, 0, text.keys, of_keys, factors_[2]);
      dv.write(text, h, 0, text.keys, of_values, 1);
    });

    // One task for the keys and one for the values of each group.
    call_.parallel(terms ? 2 * tasks() / group_ : 0, [&](Index task) {
      const Index head = task / 2 * group_;
      const Text text = text_of(head / heads_);
      const bool are_keys = task % 2 == 0;
      const Rows sums{terms + head * per_head + (are_keys ? 0 : text.keys * deep), are_keys ? deep : wide};
      for (Index other = 1; other < group_; ++other) add_to(sums.data, sums.data + other * per_head, text.keys * sums.pitch);
      (are_keys ? dk : dv).write(text, head % heads_ / group_, 0, text.keys, sums, are_keys ? factors_[2] : 1);
    });
  }

 private:
  static constexpr Index kRows = 48;
  static constexpr float kMasking = -1e4f;  // as in ir/attention.py

  // The elements of `hiding_`. A hidden key's score is the filler, plus what of its score and its bias is kept.
  enum { kFiller, kKeepsScore, kKeepsBias, kZeroesEmptyRows };

  // A sample, and where it lies in the operands.
  struct Text {
    Index sample, row, start, queries, keys;
    Matrix in(const Heads& view, const float* data, Index head) const { return view.of(data, row, head).from(start); }
  };

  Text text_of(Index sample) const {
    if (!texts_.size) return {sample, sample, 0, queries_, keys_};
    const Index start = texts_[1 + sample], length = texts_[2 + sample] - start;
    return {sample, 0, start, length, length};
  }

  // Some queries of a head, and the keys that matter to them.
  struct Block {
    Text text;
    Index head, query, rows, key = 0, keys = 0;
    bool has_dim_row = false;  // in which even hidden keys may get weight
  };

  struct Result {
    float* data;
    Heads view;

    void write(const Text& text, Index head, Index first, Index rows, ConstRows packed, float factor) const {
      const Index width = view.sizes[3], step = view.strides[3];
      for (Index row = 0; row < rows && data; ++row) {
        float* out = data + view.offset(text.row, head) + (text.start + first + row) * view.strides[2];
        if (step == 1) {
          fill(out, width, [=, in = packed[row]](Index i) { return in[i] * factor; });
        } else {
          for (Index i = 0; i < width; ++i) out[i * step] = packed[row][i] * factor;
        }
      }
    }
  };

  // The graph declares the memory for the terms, so its size must not depend on the processor.
  static Index in_lines(Index size) { return divide_up(size, kLine) * kLine; }

  const int64_t* axes(Index tensor) const { return axes_.data + tensor * rank_; }
  Index tasks() const { return samples_ * heads_; }
  float hiding(int element) const { return hiding_.size ? hiding_[element] : 0; }

  Result output(Index tensor, Index heads, Index positions, Index features) {
    const Index sizes[4] = {query_.sizes[0], heads, positions, features};
    Shape shape(rank_);
    for (Index i = 0; i < rank_; ++i) shape[axes(tensor)[i]] = sizes[4 - rank_ + i];
    return {call_.output(shape), Heads(shape, axes(tensor))};
  }

  // What masks one query, from the block's first key on. A key is visible if it is within the span and not 0.
  struct RowMask {
    const float *bias, *visible;
    int32_t first, end;

    // Keys are counted in 32 bits, or a vector of scores would need two of their numbers.
    bool shows(int32_t key) const { return (key >= first) & (key < end) & (visible[key] != 0); }
  };

  RowMask mask_of(const Block& block, Index row) const {
    const Index query = block.query + row;
    const float* bias = bias_.size ? &biases_.of(bias_.data, block.text.sample, block.head).at(query, 0) : zeros_.data();
    const float* visible = visible_.size ? &visibles_.of(visible_.data, block.text.sample, block.head).at(query, 0) : ones_.data();
    const Index first = spans_.size ? spans_[2 * query] : 0, end = spans_.size ? spans_[2 * query + 1] : keys_;
    return {bias + block.key, visible + block.key, int32_t(first - block.key), int32_t(end - block.key)};
  }

  // Leaves out the keys at both ends that no query of the block sees.
  Block narrowed(Block block) const {
    const Index all = block.text.keys;
    Index first = all, end = 0;
    for (Index row = block.rows - 1; row >= 0; --row) {
      const RowMask mask = mask_of(block, row);
      const auto is_masked = [&](Index key) { return mask.visible[key] == 0 || mask.bias[key] <= kMasking; };
      Index low = std::max(mask.first, 0), high = std::min<Index>(mask.end, all);
      while (high > std::max(low, end) && is_masked(high - 1)) --high;
      while (low < std::min(high, first) && is_masked(low)) ++low;
      if (low < high) first = std::min(first, low), end = std::max(end, high);
    }
    block.key = first < end ? first / kLanes * kLanes : 0;
    block.keys = (first < end ? std::min(padded(end), all) : all) - block.key;
    return block;
  }

  // Writes the probabilities of the keys that matter, and returns the block with those keys.
  Block probabilities(const Block& queries, ConstRows keys, Rows out) const {
    Block block = narrowed(queries);
    write_softmax(block, keys, out);
    if (block.has_dim_row && block.keys < block.text.keys) {
      block.key = 0, block.keys = block.text.keys;
      write_softmax(block, keys, out);
    }
    return block;
  }

  void write_softmax(Block& block, ConstRows keys, Rows out) const {
    const Index count = block.keys;
    const Matrix queries = block.text.in(query_, q_.data, block.head).from(block.query);
    multiply(queries, keys.from(0, block.key), out, block.rows, depth_, count);
    const float scale = factors_[0], filler = hiding(kFiller), of_score = hiding(kKeepsScore), of_bias = hiding(kKeepsBias);
    float highest[kRows], totals[kRows];  // a pass over all rows at a time lets their reductions overlap
    for (Index row = 0; row < block.rows; ++row) {
      fill<int32_t>(out[row], count, [=, in = out[row], mask = mask_of(block, row)](int32_t i) {
        const float score = in[i] * scale, bias = mask.bias[i];
        const float hidden = (of_score != 0 ? score : 0) + filler + (of_bias != 0 ? bias : 0);
        return mask.shows(i) ? score + bias : hidden;
      });
      highest[row] = largest_of(out[row], count);
      block.has_dim_row |= highest[row] <= kMasking / 2;
    }
    for (Index row = 0; row < block.rows; ++row) {
      fill(out[row], count, [in = out[row], shift = highest[row]](Index i) { return exp_of_negative(in[i] - shift); });
      totals[row] = total_of(out[row], count);
    }
    for (Index row = 0; row < block.rows; ++row) {
      if (highest[row] == -INFINITY && hiding(kZeroesEmptyRows)) {
        std::fill_n(out[row], count, 0.0f);
      } else {
        fill(out[row], count, [in = out[row], inverse = 1 / totals[row]](Index i) { return in[i] * inverse; });
      }
    }
  }

  void drop(const Block& block, Index row, const float* in, float* out) const {
    const Index query = (block.text.sample * heads_ + block.head) * queries_ + block.query + row;
    dropout_.apply(in, out, query * keys_ + block.key, block.keys);
  }

  // Turns the gradient of a row's weights into that of its scores, and applies dropout to the weights.
  void through_softmax(const Block& block, Index row, float* weights, float* gradient, float* spare) const {
    const float* kept = weights;
    if (dropout_.is_present()) drop(block, row, weights, spare), kept = spare;
    fill(gradient, block.keys, [=](Index i) { return gradient[i] * kept[i]; });
    const float along = total_of(gradient, block.keys);
    fill(gradient, block.keys, [=](Index i) { return gradient[i] - weights[i] * along; });
    if (kept != weights) fill(weights, block.keys, [=](Index i) { return kept[i]; });
    if (block.has_dim_row && !hiding(kKeepsScore))
      fill(gradient, block.keys, [=, mask = mask_of(block, row)](Index i) { return mask.shows(i) ? gradient[i] : 0.0f; });
  }

  Call& call_;
  const Input<float> q_, k_, v_, bias_;
  const Mask dropout_;
  const Input<int64_t> axes_;   // for q, k, v, the result or its gradient, and the gradients of q, k and v
  const Input<float> factors_;  // on the scores, and on the gradients of q and k
  const Input<float> dy_;
  const Input<int32_t> spans_;  // for each query, the first key that it may see, and the end of them
  const Input<float> visible_, hiding_;
  const Input<int64_t> wanted_;  // of the gradients of q, k and v
  const Input<int64_t> texts_;   // without padding: the rows' length, each text's first token, and the end of all
  const Index rank_;
  const Heads query_, key_, value_, biases_, visibles_;
  const Index heads_, group_, samples_, queries_, keys_, depth_, width_, pitch_;
  const std::vector<float> zeros_, ones_;  // for a bias and a visibility that are absent
};

}  // namespace ortsweep
