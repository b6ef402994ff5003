// One call of a kernel: its tensors, and ONNX Runtime's thread pool.
//
// The wheels ship no headers. The C API is a table of functions that only ever grows at its end, so the few that are
// needed are named here by their places in it.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <stdexcept>
#include <vector>

namespace ortsweep {

using Index = int64_t;
using Shape = std::vector<Index>;
using Status = void*;  // null for success

constexpr uint32_t kApiVersion = 17;  // the first with ParallelFor

enum class Function {
  CreateStatus = 0,
  CreateCustomOpDomain = 26,
  AddToDomain = 27,
  AddDomain = 28,
  GetTensorData = 51,
  GetRank = 61,
  GetDimensions = 62,
  GetTypeAndShape = 65,
  GetInput = 90,
  GetOutput = 91,
  ReleaseTypeAndShape = 99,
  ParallelFor = 274,
};

inline void* const* api = nullptr;
inline std::atomic<Index> pool_size{1};  // the API does not tell
// Above the pool's size, so many of OpenMP's threads take its place. ONNX Runtime's own kernels keep the pool, since
// their results can depend on its size.
inline std::atomic<Index> team_size{0};

// It decides how work is divided, and never a result.
inline Index all_threads() { return std::max<Index>(pool_size, team_size); }

template <class Result = Status, class... Arguments>
Result invoke(Function function, Arguments... arguments) {
  return reinterpret_cast<Result (*)(Arguments...)>(api[static_cast<int>(function)])(arguments...);
}

struct Failure {
  Status status;
};

template <class... Arguments>
void checked(Function function, Arguments... arguments) {
  if (Status status = invoke(function, arguments...)) throw Failure{status};
}

inline void require(bool holds, const char* otherwise) {
  if (!holds) throw std::invalid_argument(otherwise);
}

inline Index product(const Shape& shape, size_t first = 0) {
  Index size = 1;
  for (size_t axis = first; axis < shape.size(); ++axis) size *= shape[axis];
  return size;
}

inline Index divide_up(Index total, Index part) { return (total + part - 1) / part; }

// An operand that is absent has no elements, and no data.
template <class T>
struct Input {
  const T* data;
  Shape shape;
  Index size;

  T operator[](Index index) const { return data[index]; }
};

class Call {
 public:
  explicit Call(void* context) : context_(context) {}

  // Inputs and outputs are each taken in the order of the operator's signature.
  template <class T = float>
  Input<T> input() {
    void *value, *info;
    size_t rank;
    checked(Function::GetInput, context_, inputs_++, &value);
    if (!value) return {nullptr, {}, 0};
    checked(Function::GetTypeAndShape, value, &info);
    checked(Function::GetRank, info, &rank);
    Shape shape(rank);
    checked(Function::GetDimensions, info, shape.data(), rank);
    invoke<void>(Function::ReleaseTypeAndShape, info);
    const Index size = product(shape);
    return {size ? data_of<T>(value) : nullptr, shape, size};
  }

  template <class T = float>
  T* output(const Shape& shape) {
    void* value;
    checked(Function::GetOutput, context_, outputs_++, shape.data(), shape.size(), &value);
    return data_of<T>(value);
  }

  template <class Task>
  void parallel(Index tasks, const Task& task) {
    // An exception must not leave one of the pool's threads, and only an allocation can throw there.
    std::atomic<bool> failed{false};
    auto guarded = [&](size_t number) {
      try {
        task(static_cast<Index>(number));
      } catch (const std::bad_alloc&) {
        failed = true;
      }
    };
    void (*run)(void*, size_t) = [](void* self, size_t number) { (*static_cast<decltype(guarded)*>(self))(number); };
    if (const int team = team_size; tasks > 1 && team > pool_size) {
#pragma omp parallel for schedule(dynamic) num_threads(team)
      for (Index number = 0; number < tasks; ++number) run(&guarded, number);
    } else if (tasks > 0) {
      checked(Function::ParallelFor, context_, run, size_t(tasks), size_t(0), &guarded);
    }
    if (failed) throw std::bad_alloc();
  }

  // Calls task(first, end) on blocks of `items`, each of about the work that makes a thread worth waking.
  template <class Task>
  void in_blocks(Index items, Index elements_per_item, const Task& task) {
    const Index block = divide_up(16384, std::max<Index>(elements_per_item, 1));
    parallel(divide_up(items, block), [&](Index at) { task(at * block, std::min(items, (at + 1) * block)); });
  }

  // Sums over items into `width` totals: task(first, end, sums) adds its items to a row of zeros. The rows are added
  // in order, and their number depends on the sizes alone, so the result does not depend on the threads.
  template <class Task>
  std::vector<float> summed(Index items, Index elements_per_item, Index width, const Task& task) {
    const Index worthwhile = items * elements_per_item / std::max<Index>(16384, 8 * width);
    const Index parts = std::max<Index>(1, std::min<Index>({worthwhile, items, 32}));
    const Index pitch = width + 16;  // keeps threads off each other's cache lines
    std::vector<float> sums(parts * pitch);
    parallel(parts, [&](Index part) { task(items * part / parts, items * (part + 1) / parts, &sums[part * pitch]); });
    for (Index part = 1; part < parts; ++part)
      for (Index i = 0; i < width; ++i) sums[i] += sums[part * pitch + i];
    sums.resize(width);
    return sums;
  }

 private:
  template <class T>
  static T* data_of(void* value) {
    void* data;
    checked(Function::GetTensorData, value, &data);
    return static_cast<T*>(data);
  }

  void* context_;
  size_t inputs_ = 0, outputs_ = 0;
};

}  // namespace ortsweep
