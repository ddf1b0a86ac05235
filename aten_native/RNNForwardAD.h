#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/native/RNNCells.h>

#include <optional>
#include <tuple>

namespace at::native::rnn {

// oneDNN, cuDNN and the fused cells of accelerators have no forward derivatives. If one of them
// would receive a dual tensor of torch.autograd.forward_ad, these compute the results with
// _rnn_scan instead; otherwise they return nothing, and the caller goes on as usual.

// Returns (output, h, c). batch_sizes is defined for a packed input.
TORCH_API std::optional<std::tuple<Tensor, Tensor, Tensor>> layers_for_forward_ad(
    Mode mode,
    const Tensor& input,
    const Tensor& batch_sizes,
    TensorList hx,
    TensorList params,
    bool has_biases,
    int64_t num_layers,
    double dropout,
    bool train,
    bool bidirectional,
    bool batch_first);

// Returns (h, c).
TORCH_API std::optional<std::tuple<Tensor, Tensor>> cell_for_forward_ad(
    Mode mode,
    const Tensor& input,
    TensorList hx,
    const Tensor& w_ih,
    const Tensor& w_hh,
    const Tensor& b_ih,
    const Tensor& b_hh);

} // namespace at::native::rnn
