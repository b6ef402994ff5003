// Runs the rules on the CPU: chunks across threads, lanes across a vector register.
#include <ATen/Parallel.h>

#include <algorithm>
#include <atomic>
#include <numeric>

#ifdef __SSE2__
#include <xmmintrin.h>
#endif

#include "device.h"

namespace ortsweep {
namespace {

// Each lane has its own sums. The count is fixed, so that the order of additions is the same for every vector width.
constexpr int kLanes = 16;
// 16-bit columns are converted this many elements at a time, through buffers that stay in the first-level cache. Each
// tile's sums are carried on in double, so that rounding does not build up along a chunk.
constexpr int kTile = 256;
// Below this share, a thread costs more to wake than it saves.
constexpr int64_t kElementsPerThread = 1 << 17;
// The processor's own prefetcher stops at the end of each page. Ours runs on into the next chunk, so a thread takes
// several in a row.
constexpr int kPrefetchBytes = 2048;
constexpr int64_t kChunksPerTurn = 8;

// The moments of a weight that gets no gradient decay into subnormal numbers and stay there, and x86 is many times
// slower on those.
class FlushSubnormals {
#ifdef __SSE2__
  static constexpr unsigned kFlushResultsAndInputs = 0x8040;
  const unsigned saved_ = _mm_getcsr();

 public:
  FlushSubnormals() { _mm_setcsr(saved_ | kFlushResultsAndInputs); }
  ~FlushSubnormals() { _mm_setcsr(saved_); }
#endif
};

template <class Narrow, class Real>
void widen(const uint16_t* from, Real* to, int count) {
  for (int i = 0; i < count; ++i) to[i] = Narrow::widen(from[i]);
}

template <class Narrow, class Real>
void narrow(const Real* from, uint16_t* to, int count) {
  for (int i = 0; i < count; ++i) to[i] = Narrow::narrow(from[i]);
}

template <class Rule, class Real>
ORTSWEEP_INLINE void apply_to_lanes(const Rule& rule, Real* const* columns, int first, int count,
                                    Real (&sums)[2][kLanes]) {
  // Columns may be the same memory, but no element depends on another.
#if defined(__clang__)
#pragma clang loop vectorize(assume_safety)
#else
#pragma GCC ivdep
#pragma GCC unroll 1
#endif
  for (int lane = 0; lane < count; ++lane) {
    Element<Real> x;
    for_columns<Rule::kReads>([&](auto column) { x.at[column] = columns[column][first + lane]; });
    for (int sum = 0; sum < Rule::kSums; ++sum) x.sums[sum] = sums[sum][lane];
    rule(x);
    for (int sum = 0; sum < Rule::kSums; ++sum) sums[sum][lane] = x.sums[sum];
    for_columns<Rule::kWrites>([&](auto column) { columns[column][first + lane] = x.at[column]; });
  }
}

template <class Rule, class Real>
__attribute__((flatten)) void apply_to_chunk(const Table& table, const Settings& settings, int64_t index) {
  const Chunk chunk = table.chunk(index);
  const Rule rule(settings, table, chunk.tensor);
  alignas(64) Real buffers[kColumns][kTile];
  alignas(64) double totals[2][kLanes] = {};

  for (int start = 0; start < chunk.length; start += kTile) {
    const int count = std::min(kTile, chunk.length - start);
    const auto stored = [&](int column) { return reinterpret_cast<uint16_t*>(chunk.address[column]) + start; };
    Real* columns[kColumns];
    for_columns<Rule::kReads | Rule::kWrites>([&](auto column) {
      const bool in_place = chunk.address[column] && !is_narrow(table.types[column]);
      columns[column] = in_place ? reinterpret_cast<Real*>(chunk.address[column]) + start : buffers[column];
    });
    if constexpr (std::is_same_v<Real, float>) {
      for_columns<Rule::kReads>([&](auto column) {
        if (table.types[column] == Type::float16) widen<Float16>(stored(column), buffers[column], count);
        if (table.types[column] == Type::bfloat16) widen<BFloat16>(stored(column), buffers[column], count);
      });
    }
    alignas(64) Real sums[2][kLanes] = {};
    int first = 0;
    for (; first + kLanes <= count; first += kLanes) {
      for_columns<Rule::kReads>([&](auto column) {
        __builtin_prefetch(chunk.address[column] + (start + first) * size_of(table.types[column]) + kPrefetchBytes);
      });
      apply_to_lanes(rule, columns, first, kLanes, sums);
    }
    apply_to_lanes(rule, columns, first, count - first, sums);
    for (int sum = 0; sum < Rule::kSums; ++sum) {
      for (int lane = 0; lane < kLanes; ++lane) totals[sum][lane] += sums[sum][lane];
    }
    if constexpr (std::is_same_v<Real, float>) {
      for_columns<Rule::kWrites>([&](auto column) {
        if (table.types[column] == Type::float16) narrow<Float16>(buffers[column], stored(column), count);
        if (table.types[column] == Type::bfloat16) narrow<BFloat16>(buffers[column], stored(column), count);
      });
    }
  }
  for (int sum = 0; sum < Rule::kSums; ++sum) {
    table.chunk_sums[2 * index + sum] = std::accumulate(totals[sum], totals[sum] + kLanes, 0.0);
  }
}

using ChunkFunction = void (*)(const Table&, const Settings&, int64_t);

// Threads take chunks as they go, so that neither short chunks nor a busy core leaves one waiting for another.
void for_each_chunk(ChunkFunction function, const Table& table, const Settings& settings) {
  const int64_t threads = std::clamp<int64_t>(table.element_count / kElementsPerThread, 1, at::get_num_threads());
  std::atomic<int64_t> next{0};
  at::parallel_for(0, threads, 1, [&](int64_t, int64_t) {
    [[maybe_unused]] const FlushSubnormals flush;
    for (int64_t first; (first = next.fetch_add(kChunksPerTurn)) < table.chunk_count;) {
      const int64_t end = std::min(first + kChunksPerTurn, table.chunk_count);
      for (int64_t index = first; index < end; ++index) function(table, settings, index);
    }
  });
}

void add_up_chunks(const Table& table, int width, double* sums) {
  for (const Row* row = table.rows; row < table.rows + table.row_count; ++row) {
    for (int64_t index = row->first_chunk; index < row[1].first_chunk; ++index) {
      for (int sum = 0; sum < width; ++sum) sums[row->tensor * width + sum] += table.chunk_sums[2 * index + sum];
    }
  }
}

}  // namespace

template <template <class> class Rule>
void apply(const Table& table, const Settings& settings, double* sums, void*) {
  constexpr int kSums = Rule<float>::kSums;
  if (sums) std::fill_n(sums, table.tensor_count * kSums, 0.0);
  if (settings.skips()) return;
  const bool wide = table.types[kWeights] == Type::float64;
  for_each_chunk(wide ? apply_to_chunk<Rule<double>, double> : apply_to_chunk<Rule<float>, float>, table, settings);
  if (sums) add_up_chunks(table, kSums, sums);
}

ORTSWEEP_INSTANTIATE_RULES

void start_step(const StepStart& start, const double* gradient_squares, int64_t count, void*) {
  start(std::accumulate(gradient_squares, gradient_squares + count, 0.0));
}

void find_trust_ratios(const TrustRatios& find, const Settings& settings, int64_t tensor_count, void*) {
  if (settings.skips()) return;
  for (int64_t tensor = 0; tensor < tensor_count; ++tensor) find(tensor);
}

}  // namespace ortsweep
