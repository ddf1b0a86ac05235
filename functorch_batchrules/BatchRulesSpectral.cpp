#include <ATen/functorch/BatchRulesFrontMode.h>
#include <ATen/functorch/BatchRulesHelperBatchDim.h>

namespace at::functorch {

// The composite pads the window in place, and frames the signal with as_strided, which needs the
// samples to lie one after the other. It gets arguments for which neither matters.
void front_mode::stft(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto first = stack->end() - static_cast<int64_t>(op.schema().arguments().size());
  const auto argument = [&](const char* name) -> IValue& {
    return first[op.schema().argumentIndexWithName(name).value()];
  };
  argument("self") = argument("self").toTensor().clone(MemoryFormat::Contiguous);
  const auto window = argument("window").toOptional<Tensor>().value_or(Tensor());
  const auto n_fft = argument("n_fft").toInt();
  const auto length = argument("win_length").toOptional<int64_t>().value_or(n_fft);
  if (window.defined() && window.dim() == 1 && window.sym_size(0) == length && length < n_fft) {
    const auto left = (n_fft - length) / 2;
    // Newer releases can frame the signal by the window's length, which must then stay as it is.
    if (!op.schema().argumentIndexWithName("align_to_window") ||
        !argument("align_to_window").toOptional<bool>().value_or(false)) {
      argument("window") = at::constant_pad_nd(window, {left, n_fft - length - left});
      argument("win_length") = n_fft;
    }
  }
  run_composite(op, stack);
}

TORCH_LIBRARY_IMPL(aten, FuncTorchBatchedDecomposition, m) {
  register_composites(m, {"fft_ihfft2", "fft_ihfftn", "istft"});
}

} // namespace at::functorch
