// Stands in for CUDA's header, so that cuda.cu compiles unchanged for the host.
#pragma once

#include <functional>

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)
// Blocks run one after another, so one variable serves them all.
#define __shared__ static

struct dim3 {
  unsigned x;
  dim3(unsigned x = 1) : x(x) {}
};

using cudaStream_t = struct Stream*;

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  cudaStream_t stream;
};

enum cudaError_t { cudaSuccess, cudaErrorInvalidConfiguration, cudaErrorDivergentBarrier };

inline const char* cudaGetErrorString(cudaError_t error) {
  return error == cudaErrorDivergentBarrier ? "only some threads reached a barrier" : "invalid configuration";
}

extern dim3 blockIdx, threadIdx;

void __syncthreads();

cudaError_t run_grid(const cudaLaunchConfig_t& config, const std::function<void()>& thread);

template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               const Arguments&... arguments) {
  return run_grid(*config, [&] { kernel(arguments...); });
}
