#include <torch/csrc/autograd/TransposedBackward.h>

#include <ATen/ATen.h>
#include <torch/csrc/autograd/autograd.h>

// Under torch.func this runs inside one level, on its wrappers. tensor_data() then drops the
// history of that level alone, and the others keep theirs.

namespace torch::autograd::impl {
namespace {

using at::Tensor;

bool has_tangent(const Tensor& t) {
  return t.defined() && t._fw_grad(/*level=*/0).defined();
}

variable_list transposed(
    const variable_list& outputs,
    const variable_list& inputs,
    const variable_list& tangents,
    bool create_graph) {
  const auto cotangents =
      c10::fmap(outputs, [](const Tensor& y) { return at::zeros_like(y).set_requires_grad(true); });
  const auto gradients = grad(outputs, inputs, cotangents, true, true, /*allow_unused=*/true);
  variable_list linear, weights;
  for (const auto i : c10::irange(inputs.size())) {
    if (gradients[i].defined() && gradients[i].requires_grad()) {
      linear.push_back(gradients[i]);
      weights.push_back(tangents[i]);
    }
  }
  return linear.empty() ? variable_list(outputs.size())
                        : grad(linear, cotangents, weights, true, create_graph, true);
}

} // namespace

void forward_by_transposed_backward(const c10::OperatorHandle& op, jit::Stack* stack) {
  const auto& schema = op.schema();
  const auto refuse = [&](const char* reason) {
    TORCH_CHECK_NOT_IMPLEMENTED(
        false, "Trying to use forward AD with ", schema.name(),
        " that does not support it: it has no formula, and its backward cannot be transposed. Use "
        "reverse mode. ",
        reason);
  };
  const auto last = [&](size_t count) { return stack->end() - static_cast<int64_t>(count); };
  const bool grad_mode = at::GradMode::is_enabled();
  bool is_recorded = false;
  variable_list inputs, tangents, outputs, results;
  {
    const at::AutoGradMode recording(true);
    for (auto arg = last(schema.arguments().size()); arg != stack->end(); ++arg) {
      const auto listed = arg->isTensorList() ? arg->toTensorVector() : variable_list();
      if (std::any_of(listed.begin(), listed.end(), has_tangent)) {
        refuse("A tensor in a list has a tangent.");
      }
      is_recorded |= arg->isTensor() && arg->toTensor().requires_grad();
      if (arg->isTensor() && has_tangent(arg->toTensor())) {
        tangents.push_back(arg->toTensor()._fw_grad(/*level=*/0));
        is_recorded |= tangents.back().requires_grad();
        const Tensor primal = arg->toTensor()._fw_primal(/*level=*/0);
        *arg =
            inputs.emplace_back(primal.requires_grad() ? primal : primal.set_requires_grad(true));
      }
    }
    op.callBoxed(stack);
    for (const auto& result : jit::last(*stack, schema.returns().size())) {
      if (result.isTensorList() ||
          (result.isTensor() && result.toTensor().layout() != at::kStrided)) {
        refuse("Only a strided tensor can be given a tangent.");
      }
      if (result.isTensor() && result.toTensor().requires_grad()) {
        outputs.push_back(result.toTensor());
      }
    }
    try {
      results = outputs.empty() ? outputs : transposed(outputs, inputs, tangents, grad_mode);
    } catch (const c10::Error& error) {
      refuse(error.what_without_backtrace());
    } catch (const std::runtime_error& error) {
      refuse(error.what());
    }
  }
  auto tangent = results.begin();
  for (auto result = last(schema.returns().size()); result != stack->end(); ++result) {
    if (result->isTensor() && result->toTensor().requires_grad()) {
      // The caller gives it its own node. Under no_grad, no level may keep what it recorded.
      const Tensor y = grad_mode ? result->toTensor().tensor_data() : result->toTensor().clone();
      if (tangent->defined()) {
        y._set_fw_grad(is_recorded ? *tangent : tangent->tensor_data(), /*level=*/0, false);
      }
      *result = y;
      ++tangent;
    }
  }
}

} // namespace torch::autograd::impl
