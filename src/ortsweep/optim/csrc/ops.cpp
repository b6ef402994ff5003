// The torch operators: they check their arguments and hand pointers to the device's code. See kernels.py for each.
#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

#include "device.h"

namespace ortsweep {
namespace {

using at::Tensor;
using Optional = std::optional<Tensor>;

const char* const kColumnNames[kColumns] = {"weights",    "gradients", "first_moments", "second_moments",
                                            "directions", "deltas",    "half_weights"};

// One call's device and stream.
class Call {
 public:
  Call(const Tensor& any, int64_t stream) : device_(any.device()), guard_(device_), stream_(stream) {
    TORCH_CHECK_VALUE(device_.type() == c10::DeviceType::ORTSWEEP_DEVICE, "These kernels cannot run on ", device_);
  }

  void* stream() const { return reinterpret_cast<void*>(stream_); }

  template <class T>
  T* pointer(const Optional& tensor, int64_t count, const char* name) const {
    if (!tensor) return nullptr;
    constexpr auto type = c10::CppTypeToScalarType<T>::value;
    TORCH_CHECK_VALUE(
        tensor->scalar_type() == type && tensor->numel() == count && tensor->is_contiguous() &&
            tensor->device() == device_,
        name, " must be a contiguous tensor of ", count, " ", type, " on ", device_, ", not one of ", tensor->numel(),
        " ", tensor->scalar_type(), " on ", tensor->device());
    return static_cast<T*>(tensor->data_ptr());
  }

 private:
  c10::Device device_;
  c10::DeviceGuard guard_;
  int64_t stream_;
};

// A call over a table. `layout` is the tensor count, the element count, and each column's type.
class TableCall : public Call {
 public:
  Table table{};
  Settings settings{};

  TableCall(const Tensor& rows, const Tensor& chunk_sums, at::IntArrayRef layout, int64_t stream) : Call(rows, stream) {
    constexpr int64_t kRowWidth = sizeof(Row) / sizeof(int64_t);
    TORCH_CHECK_VALUE(layout.size() == 2 + kColumns, "The table's layout has the wrong length");
    table.rows = reinterpret_cast<const Row*>(pointer<int64_t>(rows, rows.size(0) * kRowWidth, "rows"));
    table.row_count = rows.size(0) - 1;
    table.chunk_count = chunk_sums.size(0);
    table.chunk_sums = pointer<double>(chunk_sums, 2 * table.chunk_count, "chunk_sums");
    table.tensor_count = layout[0];
    table.element_count = layout[1];
    for (int column = 0; column < kColumns; ++column) table.types[column] = Type(layout[2 + column]);
  }

  double* per_tensor(const Optional& tensor, int width, const char* name) const {
    return pointer<double>(tensor, width * table.tensor_count, name);
  }

  void set_scaling(const Optional& loss_scale, const Optional& scaled_norm, double max_norm) {
    settings.loss_scale = pointer<float>(loss_scale, 1, "loss_scale");
    settings.scaled_norm = pointer<double>(scaled_norm, 1, "scaled_norm");
    settings.max_norm = max_norm;
  }

  void set_rates(double learning_rate, const Optional& rate_scales) {
    settings.learning_rate = learning_rate;
    settings.rate_scales = per_tensor(rate_scales, 1, "rate_scales");
  }

  void set_moments(const Tensor& decays, const Optional& corrections, double alpha, double beta, double epsilon) {
    settings.decays = per_tensor(decays, 1, "decays");
    settings.corrections = pointer<double>(corrections, 2, "corrections");
    settings.alpha = alpha;
    settings.beta = beta;
    settings.epsilon = epsilon;
  }

  template <template <class> class Rule>
  void run(const Optional& sums = {}) const {
    constexpr unsigned kNeeded = (Rule<float>::kReads | Rule<float>::kWrites) & ~kOptionalOutputs;
    for (int column = 0; column < kColumns; ++column) {
      TORCH_CHECK_VALUE(!(kNeeded >> column & 1) || table.types[column] != Type::absent, "The table has no ",
                        kColumnNames[column]);
    }
    apply<Rule>(table, settings, per_tensor(sums, Rule<float>::kSums, "sums"), stream());
  }
};

#define TABLE_PARAMETERS const Tensor &rows, const Tensor &chunk_sums, at::IntArrayRef layout, int64_t stream

template <template <class> class Rule>
void reduce(TABLE_PARAMETERS, const Tensor& sums) {
  TableCall(rows, chunk_sums, layout, stream).run<Rule>(sums);
}

void begin_step(int64_t stream, const Tensor& gradient_squares, const Optional& loss_scale, double alpha, double beta,
                const Tensor& applied_updates, const Tensor& scaled_norm, const Tensor& unscaled_norm,
                const Optional& corrections) {
  const Call call(gradient_squares, stream);
  const StepStart start{alpha,
                        beta,
                        call.pointer<float>(loss_scale, 1, "loss_scale"),
                        call.pointer<int64_t>(applied_updates, 1, "applied_updates"),
                        call.pointer<double>(scaled_norm, 1, "scaled_norm"),
                        call.pointer<double>(unscaled_norm, 1, "unscaled_norm"),
                        call.pointer<double>(corrections, 2, "corrections")};
  const int64_t count = gradient_squares.numel();
  start_step(start, call.pointer<double>(gradient_squares, count, "gradient_squares"), count, call.stream());
}

void lamb_direction(TABLE_PARAMETERS, const Optional& loss_scale, const Optional& scaled_norm, double max_norm,
                    const Tensor& decays, const Optional& corrections, double alpha, double beta, double epsilon,
                    const Optional& sums) {
  TableCall call(rows, chunk_sums, layout, stream);
  call.set_scaling(loss_scale, scaled_norm, max_norm);
  call.set_moments(decays, corrections, alpha, beta, epsilon);
  call.run<LambDirection>(sums);
}

void lamb_update(TABLE_PARAMETERS, const Optional& scaled_norm, double learning_rate, const Optional& rate_scales,
                 double ratio_min, double ratio_max, const Tensor& sums, const Tensor& ratios) {
  TableCall call(rows, chunk_sums, layout, stream);
  const TrustRatios find{ratio_min, ratio_max, call.per_tensor(sums, 2, "sums"), call.per_tensor(ratios, 1, "ratios")};
  call.set_scaling({}, scaled_norm, INFINITY);
  call.set_rates(learning_rate, rate_scales);
  call.settings.ratios = find.ratios;
  find_trust_ratios(find, call.settings, call.table.tensor_count, call.stream());
  call.run<LambUpdate>();
}

void adam_update(TABLE_PARAMETERS, const Optional& loss_scale, const Optional& scaled_norm, double max_norm,
                 const Tensor& decays, const Optional& corrections, double alpha, double beta, double epsilon,
                 double learning_rate, const Optional& rate_scales, int64_t weight_decay_mode) {
  TableCall call(rows, chunk_sums, layout, stream);
  call.set_scaling(loss_scale, scaled_norm, max_norm);
  call.set_moments(decays, corrections, alpha, beta, epsilon);
  call.set_rates(learning_rate, rate_scales);
  call.settings.weight_decay_mode = int(weight_decay_mode);
  call.run<AdamUpdate>();
}

void sgd_update(TABLE_PARAMETERS, const Optional& loss_scale, const Optional& scaled_norm, double max_norm,
                double learning_rate, const Optional& rate_scales, const Optional& decays, double momentum,
                bool nesterov) {
  TableCall call(rows, chunk_sums, layout, stream);
  call.set_scaling(loss_scale, scaled_norm, max_norm);
  call.set_rates(learning_rate, rate_scales);
  call.settings.decays = call.per_tensor(decays, 1, "decays");
  call.settings.momentum = momentum;
  call.settings.nesterov = nesterov;
  if (momentum == 0) call.run<SgdUpdate>();
  else call.run<MomentumUpdate>();
}

// See native.py. From Python, reading this much of each tensor would take longer than the rest of a step.
std::tuple<Tensor, std::vector<int64_t>> describe(at::TensorList params, at::TensorList others) {
  std::vector<int64_t> facts, gradient_addresses;
  facts.reserve(8 * (2 * params.size() + others.size()));
  const auto read = [&facts](const Tensor& tensor, std::vector<int64_t>& addresses) {
    if (!tensor.defined() || tensor.layout() != c10::kStrided) return facts.push_back(-1);
    const c10::Device device = tensor.device();
    facts.push_back(tensor.dim() << 32 | int(tensor.scalar_type()) << 16 | int(device.type()) << 8 |
                    uint8_t(device.index()));
    for (const int64_t size : tensor.sizes()) facts.push_back(size);
    for (const int64_t stride : tensor.strides()) facts.push_back(stride);
    addresses.push_back(reinterpret_cast<int64_t>(tensor.data_ptr()));
  };
  for (const Tensor& param : params) {
    read(param, facts);
    read(param.grad(), gradient_addresses);
  }
  for (const Tensor& tensor : others) read(tensor, facts);
  Tensor layout = at::empty({int64_t(facts.size())}, at::TensorOptions(at::kLong).device(at::kCPU));
  std::copy(facts.begin(), facts.end(), static_cast<int64_t*>(layout.data_ptr()));
  return {layout, gradient_addresses};
}

}  // namespace

// Each library has its own namespace under torch.ops. The extra macro expands its name before torch quotes it.
#define ORTSWEEP_LIBRARY(name, library) TORCH_LIBRARY(name, library)

ORTSWEEP_LIBRARY(ORTSWEEP_NAMESPACE, library) {
  library.def("gradient_squares", reduce<GradientSquares>);
  library.def("describe", describe);
  library.def("begin_step", begin_step);
  library.def("lamb_direction", lamb_direction);
  library.def("lamb_reduction", reduce<LambReduction>);
  library.def("lamb_update", lamb_update);
  library.def("adam_update", adam_update);
  library.def("sgd_update", sgd_update);
}

}  // namespace ortsweep
