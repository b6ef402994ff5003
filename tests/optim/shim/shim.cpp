// Runs the CUDA kernels' own source on the host. Each thread of a block is a coroutine that runs alone until its next
// barrier, so a missing barrier gives wrong sums every time, not by chance.
#include <ucontext.h>

#include <cstdint>
#include <memory>

#include "cuda.cu"

// Mirrored by ShimState in harness.py.
struct ShimState {
  int64_t launches, launches_on_expected_stream, expected_stream;
  int64_t backwards;    // runs blocks and threads in the opposite order
  int64_t block_limit;  // if not 0, only the last so many blocks of a grid run
};

extern "C" {
__attribute__((visibility("default"))) ShimState shim_state;
}

dim3 blockIdx, threadIdx;

namespace {

constexpr unsigned kMostThreads = 1024;

struct Thread {
  ucontext_t context;
  char stack[32768];
};

const std::unique_ptr<Thread[]> threads(new Thread[kMostThreads]);
ucontext_t scheduler;
const std::function<void()>* thread_body;
unsigned threads_at_barrier;

unsigned in_order(unsigned position, unsigned count) { return shim_state.backwards ? count - 1 - position : position; }

// Every thread of every block starts here, and waits here for the next block.
void run_thread() {
  for (;;) {
    (*thread_body)();
    swapcontext(&threads[threadIdx.x].context, &scheduler);
  }
}

void reset_threads(unsigned count) {
  for (unsigned index = 0; index < count; ++index) {
    Thread& thread = threads[index];
    getcontext(&thread.context);
    thread.context.uc_stack.ss_sp = thread.stack;
    thread.context.uc_stack.ss_size = sizeof thread.stack;
    makecontext(&thread.context, run_thread, 0);
  }
}

bool run_block(unsigned count) {
  do {
    threads_at_barrier = 0;
    for (unsigned position = 0; position < count; ++position) {
      threadIdx.x = in_order(position, count);
      swapcontext(&scheduler, &threads[threadIdx.x].context);
    }
  } while (threads_at_barrier == count);
  return threads_at_barrier == 0;
}

}  // namespace

void __syncthreads() {
  ++threads_at_barrier;
  swapcontext(&threads[threadIdx.x].context, &scheduler);
}

cudaError_t run_grid(const cudaLaunchConfig_t& config, const std::function<void()>& thread) {
  const unsigned blocks = config.gridDim.x, count = config.blockDim.x;
  if (blocks == 0 || blocks > INT32_MAX || count == 0 || count > kMostThreads) return cudaErrorInvalidConfiguration;
  ++shim_state.launches;
  shim_state.launches_on_expected_stream += reinterpret_cast<int64_t>(config.stream) == shim_state.expected_stream;
  thread_body = &thread;
  reset_threads(count);
  for (unsigned position = 0; position < blocks; ++position) {
    blockIdx.x = in_order(position, blocks);
    if (shim_state.block_limit && blocks - blockIdx.x > shim_state.block_limit) continue;
    if (!run_block(count)) return cudaErrorDivergentBarrier;
  }
  return cudaSuccess;
}
