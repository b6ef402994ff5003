// Runs the rules on a GPU: one block per chunk, so one launch covers any number of tensors. It uses no torch header.
//
// There are no atomics: sums are added in an order that only the sizes and the alignment decide.
#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "device.h"

namespace ortsweep {
namespace {

constexpr int kThreads = 256;
constexpr int kAccessBytes = 16;
// Sets the budget of registers. Left to itself, the assembler spills a few to fit in one more block.
template <class Real>
constexpr int kFewestResidentBlocks = sizeof(Real) == 8 ? 2 : 3;

template <class T>
struct alignas(kAccessBytes) Packet {
  static constexpr int kCount = kAccessBytes / sizeof(T);
  T at[kCount];
};

// Several elements move as whole packets, and must be aligned. A single one moves alone.
template <class T, int kLanes>
__device__ __forceinline__ void load(const char* address, int first, T (&values)[kLanes]) {
  const T* source = reinterpret_cast<const T*>(address) + first;
  if constexpr (kLanes == 1) {
    values[0] = *source;
  } else {
    for (int lane = 0; lane < kLanes; lane += Packet<T>::kCount) {
      const Packet<T> packet = *reinterpret_cast<const Packet<T>*>(source + lane);
      for (int i = 0; i < Packet<T>::kCount; ++i) values[lane + i] = packet.at[i];
    }
  }
}

template <class T, int kLanes>
__device__ __forceinline__ void store(char* address, int first, const T (&values)[kLanes]) {
  T* target = reinterpret_cast<T*>(address) + first;
  if constexpr (kLanes == 1) {
    *target = values[0];
  } else {
    for (int lane = 0; lane < kLanes; lane += Packet<T>::kCount) {
      Packet<T> packet;
      for (int i = 0; i < Packet<T>::kCount; ++i) packet.at[i] = values[lane + i];
      *reinterpret_cast<Packet<T>*>(target + lane) = packet;
    }
  }
}

// `kMixed` says that some column has 16-bit elements. Which ones do is tested at run time: all threads branch alike,
// and one kernel then serves every combination of types.
template <bool kMixed, class Real, int kLanes>
__device__ __forceinline__ void read_column(const char* address, Type type, int first, Real (&values)[kLanes]) {
  if constexpr (kMixed) {
    if (is_narrow(type)) {
      uint16_t bits[kLanes];
      load(address, first, bits);
      for (int lane = 0; lane < kLanes; ++lane) {
        values[lane] = type == Type::float16 ? Float16::widen(bits[lane]) : BFloat16::widen(bits[lane]);
      }
      return;
    }
  }
  load(address, first, values);
}

template <bool kMixed, class Real, int kLanes>
__device__ __forceinline__ void write_column(char* address, Type type, int first, const Real (&values)[kLanes]) {
  if (type == Type::absent) return;
  if constexpr (kMixed) {
    if (is_narrow(type)) {
      uint16_t bits[kLanes];
      for (int lane = 0; lane < kLanes; ++lane) {
        bits[lane] = type == Type::float16 ? Float16::narrow(values[lane]) : BFloat16::narrow(values[lane]);
      }
      return store(address, first, bits);
    }
  }
  store(address, first, values);
}

template <int kLanes, bool kMixed, class Rule, class Real>
__device__ __forceinline__ void apply_to_lanes(const Rule& rule, const Table& table, const Chunk& chunk, int first,
                                               Real (&sums)[2]) {
  Real values[kColumns][kLanes];
  for_columns<Rule::kReads>([&](auto column) {
    read_column<kMixed>(chunk.address[column], table.types[column], first, values[column]);
  });
#pragma unroll
  for (int lane = 0; lane < kLanes; ++lane) {
    Element<Real> x{{}, {sums[0], sums[1]}};
    for_columns<Rule::kReads>([&](auto column) { x.at[column] = values[column][lane]; });
    rule(x);
    for_columns<Rule::kWrites>([&](auto column) { values[column][lane] = x.at[column]; });
    sums[0] = x.sums[0];
    sums[1] = x.sums[1];
  }
  for_columns<Rule::kWrites>([&](auto column) {
    write_column<kMixed>(chunk.address[column], table.types[column], first, values[column]);
  });
}

// How many elements come before the first one that is aligned in every column; all of them if none is.
template <unsigned kUsed, int kLanes>
__device__ __forceinline__ int head_length(const Table& table, const Chunk& chunk) {
  for (int head = 0; head < kLanes && head < chunk.length; ++head) {
    uintptr_t address_bits = 0;
    for_columns<kUsed>([&](auto column) {
      if (!chunk.address[column]) return;
      address_bits |= reinterpret_cast<uintptr_t>(chunk.address[column]) + head * size_of(table.types[column]);
    });
    if (address_bits % kAccessBytes == 0) return head;
  }
  return chunk.length;
}

// Adds up `kWidth` values of every thread. Only the first thread gets the totals. Call it once per kernel.
template <int kWidth, class Real>
__device__ __forceinline__ void add_up_block(Real (&sums)[2]) {
  constexpr int kGroups = 16;
  __shared__ Real shared[kWidth][kThreads];
  const int thread = threadIdx.x;
  for (int sum = 0; sum < kWidth; ++sum) shared[sum][thread] = sums[sum];
  __syncthreads();
  if (thread < kGroups) {
    for (int sum = 0; sum < kWidth; ++sum) {
      for (int other = thread + kGroups; other < kThreads; other += kGroups) sums[sum] += shared[sum][other];
      shared[sum][thread] = sums[sum];
    }
  }
  __syncthreads();
  if (thread == 0) {
    for (int sum = 0; sum < kWidth; ++sum) {
      for (int group = 1; group < kGroups; ++group) sums[sum] += shared[sum][group];
    }
  }
}

template <class Rule, class Real, bool kMixed>
__global__ void __launch_bounds__(kThreads, kFewestResidentBlocks<Real>)
    apply_kernel(const Table table, const Settings settings) {
  constexpr int kLanes = kMixed ? Packet<uint16_t>::kCount : Packet<Real>::kCount;
  if (settings.skips()) return;
  const int64_t index = blockIdx.x;
  const int thread = threadIdx.x;
  const Chunk chunk = table.chunk(index);
  const Rule rule(settings, table, chunk.tensor);
  const int head = head_length<Rule::kReads | Rule::kWrites, kLanes>(table, chunk);
  const int body = (chunk.length - head) / kLanes * kLanes;

  Real sums[2] = {};
#pragma unroll 1
  for (int i = thread * kLanes; i < body; i += kThreads * kLanes) {
    apply_to_lanes<kLanes, kMixed>(rule, table, chunk, head + i, sums);
  }
#pragma unroll 1
  for (int i = thread; i < chunk.length - body; i += kThreads) {
    apply_to_lanes<1, kMixed>(rule, table, chunk, i < head ? i : i + body, sums);
  }

  if constexpr (Rule::kSums > 0) {
    add_up_block<Rule::kSums>(sums);
    if (thread != 0) return;
    for (int sum = 0; sum < Rule::kSums; ++sum) table.chunk_sums[2 * index + sum] = sums[sum];
  }
}

// One block per tensor.
template <int kWidth>
__global__ void __launch_bounds__(kThreads) add_up_chunks_kernel(const Table table, const Settings settings,
                                                                 double* totals) {
  const int64_t tensor = blockIdx.x;
  const int64_t end = settings.skips() ? 0 : table.first_chunk_of(tensor + 1);
  double sums[2] = {};
  for (int64_t index = table.first_chunk_of(tensor) + threadIdx.x; index < end; index += kThreads) {
    for (int sum = 0; sum < kWidth; ++sum) sums[sum] += table.chunk_sums[2 * index + sum];
  }
  add_up_block<kWidth>(sums);
  if (threadIdx.x != 0) return;
  for (int sum = 0; sum < kWidth; ++sum) totals[tensor * kWidth + sum] = sums[sum];
}

__global__ void __launch_bounds__(kThreads) start_step_kernel(const StepStart start, const double* gradient_squares,
                                                              int64_t count) {
  double sums[2] = {};
  for (int64_t index = threadIdx.x; index < count; index += kThreads) sums[0] += gradient_squares[index];
  add_up_block<1>(sums);
  if (threadIdx.x == 0) start(sums[0]);
}

__global__ void __launch_bounds__(kThreads) trust_ratios_kernel(const TrustRatios find, const Settings settings,
                                                                int64_t tensor_count) {
  const int64_t tensor = int64_t(blockIdx.x) * kThreads + threadIdx.x;
  if (tensor < tensor_count && !settings.skips()) find(tensor);
}

template <class... Parameters, class... Arguments>
void launch(void (*kernel)(Parameters...), int64_t blocks, void* stream, const Arguments&... arguments) {
  if (blocks == 0) return;
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(unsigned(blocks));
  config.blockDim = dim3(kThreads);
  config.stream = static_cast<cudaStream_t>(stream);
  if (const cudaError_t error = cudaLaunchKernelEx(&config, kernel, arguments...); error != cudaSuccess) {
    throw std::runtime_error(std::string("An optimizer kernel did not launch: ") + cudaGetErrorString(error));
  }
}

}  // namespace

template <template <class> class Rule>
void apply(const Table& table, const Settings& settings, double* sums, void* stream) {
  bool mixed = false;
  for (int column = 0; column < kColumns; ++column) {
    mixed |= ((Rule<float>::kReads | Rule<float>::kWrites) >> column & 1) && is_narrow(table.types[column]);
  }
  void (*kernel)(Table, Settings) = apply_kernel<Rule<float>, float, false>;
  if (mixed) kernel = apply_kernel<Rule<float>, float, true>;
  if (table.types[kWeights] == Type::float64) kernel = apply_kernel<Rule<double>, double, false>;
  launch(kernel, table.chunk_count, stream, table, settings);
  if constexpr (Rule<float>::kSums > 0) {
    if (sums) launch(add_up_chunks_kernel<Rule<float>::kSums>, table.tensor_count, stream, table, settings, sums);
  }
}

ORTSWEEP_INSTANTIATE_RULES

void start_step(const StepStart& start, const double* gradient_squares, int64_t count, void* stream) {
  launch(start_step_kernel, 1, stream, start, gradient_squares, count);
}

void find_trust_ratios(const TrustRatios& find, const Settings& settings, int64_t tensor_count, void* stream) {
  launch(trust_ratios_kernel, (tensor_count + kThreads - 1) / kThreads, stream, find, settings, tensor_count);
}

}  // namespace ortsweep
