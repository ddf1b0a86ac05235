#include <ATen/functorch/BatchRulesHelper.h>

// The pointwise halves of CUDA's GRU and LSTM cells. All their tensors but the biases are
// [rows, *] and rows are independent, so samples become rows. The kernels take one bias for all
// rows, and sum its gradient over all rows, so the rules do that part themselves.

namespace at::functorch {
namespace {

using BatchDim = std::optional<int64_t>;
using OptionalTensor = std::optional<Tensor>;

class SampleRows {
 public:
  // The first operand is a [rows, *] tensor that is always present.
  SampleRows(std::initializer_list<std::pair<OptionalTensor, BatchDim>> operands) {
    for (const auto& [tensor, bdim] : operands) {
      if (bdim) {
        samples_ = tensor->sym_size(*bdim);
      }
    }
    const auto& [first, bdim] = *operands.begin();
    rows_ = batched(*first, bdim, 2).sym_size(1);
  }

  Tensor fold(const Tensor& t, BatchDim bdim) const {
    return batched(t, bdim, 2).flatten(0, 1);
  }
  OptionalTensor fold(const OptionalTensor& t, BatchDim bdim) const {
    return t && t->defined() ? OptionalTensor(fold(*t, bdim)) : std::nullopt;
  }

  Tensor fold_with_bias(
      const Tensor& gates,
      BatchDim gates_bdim,
      const OptionalTensor& bias,
      BatchDim bias_bdim) const {
    if (!bias || !bias->defined()) {
      return fold(gates, gates_bdim);
    }
    const auto wide = batched(gates, gates_bdim, 2);
    const auto row = batched(*bias, bias_bdim, 1);
    TORCH_CHECK(
        row.sym_size(1) == wide.sym_size(2), "Expected a bias of ", wide.sym_size(2),
        " elements, but got ", row.sym_size(1));
    return wide.add(row.unsqueeze(1)).flatten(0, 1);
  }

  Tensor unfold(const Tensor& t) const {
    return t.defined() ? t.reshape_symint({samples_, rows_, t.sym_size(1)}) : t;
  }

 private:
  Tensor batched(const Tensor& t, BatchDim bdim, int64_t rank) const {
    TORCH_CHECK(
        rankWithoutBatchDim(t, bdim) == rank, "Expected ", rank, "-dimensional tensor, but got ",
        rankWithoutBatchDim(t, bdim), "-dimensional tensor");
    return ensure_has_bdim(moveBatchDimToFront(t, bdim), bdim.has_value(), samples_);
  }

  c10::SymInt samples_;
  c10::SymInt rows_;
};

// Interleaves results, some of them undefined, with their batch dimension.
template <typename... Tensors>
auto at_front(const Tensors&... results) {
  return std::tuple_cat(
      std::make_tuple(results, results.defined() ? BatchDim(0) : std::nullopt)...);
}

Tensor bias_gradient(const Tensor& grad_gates, bool has_bias) {
  return has_bias && grad_gates.defined() ? grad_gates.sum(1) : Tensor();
}

template <auto kCell>
auto fused_cell_batch_rule(
    const Tensor& input_gates,
    BatchDim input_gates_bdim,
    const Tensor& hidden_gates,
    BatchDim hidden_gates_bdim,
    const Tensor& state,
    BatchDim state_bdim,
    const OptionalTensor& input_bias,
    BatchDim input_bias_bdim,
    const OptionalTensor& hidden_bias,
    BatchDim hidden_bias_bdim) {
  const SampleRows rows{
      {input_gates, input_gates_bdim},
      {hidden_gates, hidden_gates_bdim},
      {state, state_bdim},
      {input_bias, input_bias_bdim},
      {hidden_bias, hidden_bias_bdim}};
  const bool shared = !input_bias_bdim && !hidden_bias_bdim;
  const OptionalTensor none;
  const auto results = kCell(
      rows.fold_with_bias(
          input_gates, input_gates_bdim, shared ? none : input_bias, input_bias_bdim),
      rows.fold_with_bias(
          hidden_gates, hidden_gates_bdim, shared ? none : hidden_bias, hidden_bias_bdim),
      rows.fold(state, state_bdim), shared ? input_bias : none, shared ? hidden_bias : none);
  return std::apply([&](const auto&... t) { return at_front(rows.unfold(t)...); }, results);
}

auto fused_gru_cell_backward_batch_rule(
    const Tensor& grad_hy,
    BatchDim grad_hy_bdim,
    const Tensor& workspace,
    BatchDim workspace_bdim,
    bool has_bias) {
  const SampleRows rows{{workspace, workspace_bdim}, {grad_hy, grad_hy_bdim}};
  const auto grads = at::_thnn_fused_gru_cell_backward(
      rows.fold(grad_hy, grad_hy_bdim), rows.fold(workspace, workspace_bdim), /*has_bias=*/false);
  const auto input_gates = rows.unfold(std::get<0>(grads));
  const auto hidden_gates = rows.unfold(std::get<1>(grads));
  return at_front(
      input_gates, hidden_gates, rows.unfold(std::get<2>(grads)),
      bias_gradient(input_gates, has_bias), bias_gradient(hidden_gates, has_bias));
}

auto fused_lstm_cell_backward_batch_rule(
    const OptionalTensor& grad_hy,
    BatchDim grad_hy_bdim,
    const OptionalTensor& grad_cy,
    BatchDim grad_cy_bdim,
    const Tensor& cx,
    BatchDim cx_bdim,
    const Tensor& cy,
    BatchDim cy_bdim,
    const Tensor& workspace,
    BatchDim workspace_bdim,
    bool has_bias) {
  const SampleRows rows{
      {workspace, workspace_bdim},
      {grad_hy, grad_hy_bdim},
      {grad_cy, grad_cy_bdim},
      {cx, cx_bdim},
      {cy, cy_bdim}};
  const auto grads = at::_thnn_fused_lstm_cell_backward_impl(
      rows.fold(grad_hy, grad_hy_bdim), rows.fold(grad_cy, grad_cy_bdim), rows.fold(cx, cx_bdim),
      rows.fold(cy, cy_bdim), rows.fold(workspace, workspace_bdim), /*has_bias=*/false);
  const auto gates = rows.unfold(std::get<0>(grads));
  return at_front(gates, rows.unfold(std::get<1>(grads)), bias_gradient(gates, has_bias));
}

} // namespace

TORCH_LIBRARY_IMPL(aten, FuncTorchBatched, m) {
  VMAP_SUPPORT(_thnn_fused_gru_cell, fused_cell_batch_rule<at::_thnn_fused_gru_cell>);
  VMAP_SUPPORT(_thnn_fused_lstm_cell, fused_cell_batch_rule<at::_thnn_fused_lstm_cell>);
  VMAP_SUPPORT(_thnn_fused_gru_cell_backward, fused_gru_cell_backward_batch_rule);
  VMAP_SUPPORT(_thnn_fused_lstm_cell_backward_impl, fused_lstm_cell_backward_batch_rule);
}

TORCH_LIBRARY_IMPL(aten, FuncTorchBatchedDecomposition, m) {
  OP_DECOMPOSE(_thnn_fused_lstm_cell_backward);
  OP_DECOMPOSE(_thnn_differentiable_gru_cell_backward);
  OP_DECOMPOSE(_thnn_differentiable_lstm_cell_backward);
}

} // namespace at::functorch
