#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

// Some results depend on an argument for which their forward formula has no term. Reverse mode
// refuses those in check_no_requires_grad, and this refuses their tangents. Its key lies just below
// the autograd kernels, and still sees them.

namespace at::native {
namespace {

class RefuseTangents final : public c10::OperatorKernel {
 public:
  explicit RefuseTangents(std::vector<std::string> names) : names_(std::move(names)) {}

  void operator()(const c10::OperatorHandle& op, DispatchKeySet keys, torch::jit::Stack* stack) {
    const auto& schema = op.schema();
    const auto values = torch::jit::last(*stack, schema.arguments().size());
    for (const auto& name : names_) {
      const auto& value = values[schema.argumentIndexWithName(name).value()];
      if (value.isTensor() && value.toTensor()._fw_grad(/*level=*/0).defined()) {
        // In training, batch norm does not read its running statistics.
        const auto training = schema.argumentIndexWithName("training");
        TORCH_CHECK(
            training && values[*training].toBool(), "The function '",
            schema.name().substr(std::string_view("aten::").size()),
            "' is not differentiable with respect to argument '", name,
            "'. This input cannot have a tangent.");
      }
    }
    op.redispatchBoxed(keys & c10::after_ADInplaceOrView_keyset, stack);
  }

 private:
  std::vector<std::string> names_;
};

torch::CppFunction refuse(std::vector<std::string> names) {
  return torch::CppFunction::makeFromBoxedFunctor(
      std::make_unique<RefuseTangents>(std::move(names)));
}

} // namespace

TORCH_LIBRARY_IMPL(aten, ADInplaceOrView, m) {
  for (const char* name :
       {"_batch_norm_no_update", "_native_batch_norm_legit", "_native_batch_norm_legit_no_training",
        "cudnn_batch_norm", "miopen_batch_norm", "native_batch_norm"}) {
    m.impl(name, refuse({"running_mean", "running_var"}));
  }
  for (const char* name :
       {"binary_cross_entropy", "binary_cross_entropy_backward", "nll_loss2d_forward",
        "nll_loss_forward"}) {
    m.impl(name, refuse({"weight"}));
  }
  m.impl("binary_cross_entropy_with_logits", refuse({"weight", "pos_weight"}));
  m.impl("soft_margin_loss", refuse({"target"}));
}

} // namespace at::native
