// Registers the kernels with ONNX Runtime, as operators of the domain "ortsweep.cpu".
#include <cctype>
#include <iterator>

#include "attention.h"
#include "elementwise.h"
#include "experts.h"
#include "loss.h"
#include "normalization.h"
#include "packed.h"
#include "rotary.h"
#include "windows.h"

namespace ortsweep {
namespace {

struct Kernel {
  // A letter for each tensor: f float32, b uint8, i int32, l int64. It is a capital if the tensor is optional.
  const char *name, *inputs, *outputs;
  void (*run)(Call&);
};

const Kernel kKernels[] = {
    {"Attention", "ffffiiiflfIFfL", "f", [](Call& call) { Attention(call, false).forward(); }},
    {"AttentionGrad", "ffffiiiflffIFflL", "fffF", [](Call& call) { Attention(call, true).backward(); }},
    {"BatchNorm", "fffff", "ffff", batch_norm},
    {"BatchNormGrad", "ffffff", "fff", batch_norm_gradient},
    {"ChunkedCrossEntropy", "ffFlfllFF", "fffff", chunked_cross_entropy},
    {"ConvWeightGrad", "ffi", "f", convolution_weight_gradient},
    {"CrossEntropyGrad", "flf", "f", cross_entropy_gradient},
    {"EmbeddingGrad", "llffF", "f", embedding_gradient},
    {"ExactGelu", "f", "f", gelu<exact_gate>},
    {"ExactGeluGrad", "ff", "f", gelu_gradient<exact_gate>},
    {"ExpertProduct", "ffll", "f", expert_product},
    {"ExpertWeightGrad", "fflF", "f", expert_weight_gradient},
    {"LayerNorm", "ffff", "fff", layer_norm},
    {"LayerNormGrad", "fffff", "fff", layer_norm_gradient},
    {"MaskedDropout", "fiiifL", "f", dropout},
    {"MatrixProduct", "fflF", "f", matrix_product},
    {"Pool", "fi", "fl", max_pool},
    {"PoolGrad", "fll", "f", max_pool_gradient},
    {"RectifierGrad", "ff", "f", relu_gradient},
    {"RmsNorm", "fff", "ff", rms_norm},
    {"RmsNormGrad", "ffff", "ff", rms_norm_gradient},
    {"Rotary", "fffl", "f", rotary<false>},
    {"RotaryGrad", "fffl", "f", rotary<true>},
    {"RowSoftmaxGrad", "ff", "f", softmax_gradient},
    {"SumOfPicks", "fl", "f", sum_of_picks},
    {"SumOfRows", "f", "f", sum_of_rows},
    {"Swiglu", "ff", "f", swiglu},
    {"SwigluGrad", "fff", "ff", swiglu_gradient},
    {"TanhGelu", "f", "f", gelu<tanh_gate>},
    {"TanhGeluGrad", "ff", "f", gelu_gradient<tanh_gate>},
    {"Unpack", "bffl", "f", unpack},
};

int onnx_type(char letter) {
  const int lower = std::tolower(letter);
  return lower == 'f' ? 1 : lower == 'b' ? 2 : lower == 'i' ? 6 : 7;
}
int is_optional(char letter) { return std::isupper(letter) != 0; }

Status compute(const Kernel* kernel, void* context) {
  constexpr int kRuntimeException = 6;
  try {
    Call call(context);
    kernel->run(call);
    return nullptr;
  } catch (const Failure& failure) {
    return failure.status;
  } catch (const std::exception& error) {
    return invoke(Function::CreateStatus, kRuntimeException, error.what());
  }
}

// OrtCustomOp as of kApiVersion, and then our own data.
struct Operator {
  using Self = const Operator*;

  uint32_t version = kApiVersion;
  void* create_without_status = nullptr;
  const char* (*name)(Self) = [](Self self) { return self->kernel->name; };
  const char* (*provider)(Self) = [](Self) { return "CPUExecutionProvider"; };
  int (*input_type)(Self, size_t) = [](Self self, size_t i) { return onnx_type(self->kernel->inputs[i]); };
  size_t (*input_count)(Self) = [](Self self) { return std::strlen(self->kernel->inputs); };
  int (*output_type)(Self, size_t) = [](Self self, size_t i) { return onnx_type(self->kernel->outputs[i]); };
  size_t (*output_count)(Self) = [](Self self) { return std::strlen(self->kernel->outputs); };
  void* compute_without_status = nullptr;
  void (*destroy)(void*) = [](void*) {};
  int (*input_is_optional)(Self, size_t) = [](Self self, size_t i) { return is_optional(self->kernel->inputs[i]); };
  int (*output_is_optional)(Self, size_t) = [](Self self, size_t i) { return is_optional(self->kernel->outputs[i]); };
  int (*input_memory_type)(Self, size_t) = [](Self, size_t) { return 0; };
  void* for_variadic_operators[4] = {};
  Status (*create)(Self, void*, void*, const Kernel**) = [](Self self, void*, void*, const Kernel** made) -> Status {
    *made = self->kernel;
    return nullptr;
  };
  Status (*run)(const Kernel*, void*) = compute;
  void* infer_shapes = nullptr;
  int (*first_opset)(Self) = [](Self) { return 1; };
  int (*last_opset)(Self) = first_opset;
  void* of_later_versions[8] = {};

  const Kernel* kernel = nullptr;
};

// Sessions refer to it for as long as they live, so it is made once and never released.
void* make_domain() {
  static Operator operators[std::size(kKernels)];
  void* domain;
  checked(Function::CreateCustomOpDomain, "ortsweep.cpu", &domain);
  for (size_t i = 0; i < std::size(kKernels); ++i) {
    operators[i].kernel = &kKernels[i];
    checked(Function::AddToDomain, domain, &operators[i]);
  }
  return domain;
}

struct ApiBase {
  void* const* (*get_api)(uint32_t);
};

}  // namespace
}  // namespace ortsweep

extern "C" __attribute__((visibility("default"))) void SetPoolSize(int threads) { ortsweep::pool_size = std::max(threads, 1); }
extern "C" __attribute__((visibility("default"))) void SetTeamSize(int threads) { ortsweep::team_size = threads; }

extern "C" __attribute__((visibility("default"))) void* RegisterCustomOps(void* options, const void* api_base) {
  using namespace ortsweep;
  api = static_cast<const ApiBase*>(api_base)->get_api(kApiVersion);
  try {
    static void* const domain = make_domain();
    return invoke(Function::AddDomain, options, domain);
  } catch (const Failure& failure) {
    return failure.status;
  }
}
