#include <ATen/functorch/BatchRulesHelperBatchDim.h>
#include <ATen/native/Differentiation.h>

// The usual rules leave the affine part to several more passes over the input. The kernels can do
// it: the backward one gives a gradient for each row, if all rows are the channels of one.

namespace at::functorch {
namespace {

bool is_dense(const Tensor& x, const SymInt& rows, const SymInt& channels, const SymInt& places) {
  return is_mapped(x) && x.dim() > 1 && x.sym_size(0) == rows && x.sym_size(1) == channels &&
      x.sym_numel() == rows * channels * places && x.sym_numel() > 0 && Samples(x).size() > 0 &&
      x.is_contiguous();
}

bool is_shared_vector(const IValue& value, const Tensor& x) {
  if (!value.isTensor() || !value.toTensor().defined()) {
    return false;
  }
  const auto& t = value.toTensor();
  return !is_mapped(t) && t.dim() == 1 && t.sym_size(0) == x.sym_size(1) &&
      t.options().type_equal(x.options());
}

bool is_traced(const Tensor& x) {
  return is_mapped(x) && Samples(x).stacked(x).unsafeGetTensorImpl()->is_python_dispatch();
}

void finish(const RuleCall& call, const std::tuple<Tensor, Tensor, Tensor>& results) {
  torch::jit::drop(*call.stack, call.op.schema().arguments().size());
  torch::jit::push(*call.stack, std::get<0>(results), std::get<1>(results), std::get<2>(results));
}

// input, weight, bias, N, C, HxW, group, eps
void forward(const RuleCall& call) {
  const auto x = call[0].toTensor();
  if (is_traced(x) || !is_dense(x, call[3].toSymInt(), call[4].toSymInt(), call[5].toSymInt()) ||
      !is_shared_vector(call[1], x) || !is_shared_vector(call[2], x)) {
    return call.run_rule();
  }
  const auto run = [&](const Tensor& rows) {
    return at::native_group_norm(
        rows.contiguous(), call[1].toTensor().contiguous(), call[2].toTensor().contiguous(),
        rows.size(0), call[4].toInt(), call[5].toInt(), call[6].toInt(), call[7].toDouble());
  };
  finish(call, with_folded(run, x));
}

// grad, input, mean, rstd, weight, N, C, HxW, group, output_mask
void backward(const RuleCall& call) {
  const auto grad = call[0].toTensor(), x = call[1].toTensor();
  const auto mean = call[2].toTensor(), rstd = call[3].toTensor();
  const auto has_a_value_for_each_group = [&](const Tensor& t) {
    return t.numel() == x.size(0) * call[8].toInt() && t.options().type_equal(x.options());
  };
  const auto operands = tensors_among(torch::jit::last(*call.stack, 10));
  if (is_traced(x) || !is_dense(x, call[5].toSymInt(), call[6].toSymInt(), call[7].toSymInt()) ||
      !is_shared_vector(call[4], x) || grad.sizes() != x.sizes() ||
      !grad.options().type_equal(x.options()) || !has_a_value_for_each_group(mean) ||
      !has_a_value_for_each_group(rstd) || call[8].toInt() < 1 || x.size(1) % call[8].toInt() ||
      std::any_of(operands.begin(), operands.end(), native::is_differentiated)) {
    return call.run_rule();
  }
  const auto mask = call[9].toBoolList();
  const auto run = [&](const Tensor& g, const Tensor& all, const Tensor& m, const Tensor& r) {
    const auto rows = all.size(0) * all.size(1), channels = rows * all.size(2);
    const auto as_one = [](const Tensor& t, int64_t n) { return t.contiguous().view({1, n, -1}); };
    const auto [dx, dweight, dbias] = at::native_group_norm_backward(
        as_one(g, channels), as_one(all, channels), m.reshape({1, -1}).contiguous(),
        r.reshape({1, -1}).contiguous(), call[4].toTensor().repeat({rows}), 1, channels,
        call[7].toInt(), rows * call[8].toInt(), {mask[0], mask[1], mask[2]});
    const auto by_sample = [&](const Tensor& t) {
      return t.defined() ? t.view(all.sizes().slice(0, 3)).sum(1) : t;
    };
    return std::make_tuple(
        dx.defined() ? dx.view(all.sizes()) : dx, by_sample(dweight), by_sample(dbias));
  };
  finish(call, with_batch_dim(run, grad, x, mean, rstd));
}

} // namespace

TORCH_LIBRARY_IMPL(aten, FuncTorchVmapMode, m) {
  m.impl("native_group_norm", before_rule<forward>());
  m.impl("native_group_norm_backward", before_rule<backward>());
}

} // namespace at::functorch
