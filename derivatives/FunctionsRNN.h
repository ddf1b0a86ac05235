#pragma once

#include <ATen/native/RNNScanBackward.h>

#include <tuple>

// Derivatives of the operators in NOTE [ RNN scan operators ]. `z` is always the operator's result.

namespace torch::autograd::generated::details {

std::tuple<
    at::Tensor,
    at::Tensor,
    at::Tensor,
    at::Tensor,
    at::Tensor,
    at::Tensor,
    at::Tensor,
    at::Tensor>
rnn_scan_backward(
    const at::native::rnn::Sequences& grad,
    const at::Tensor& input,
    const at::Tensor& h0,
    const std::optional<at::Tensor>& c0,
    const at::Tensor& w_ih,
    const at::Tensor& w_hh,
    const std::optional<at::Tensor>& w_hr,
    const at::native::rnn::Sequences& z,
    int64_t mode,
    bool reverse,
    std::array<bool, 8> wanted);

std::tuple<at::Tensor, at::Tensor, at::Tensor, at::Tensor> rnn_scan_jvp(
    const at::native::rnn::ScanInputs& tangent,
    const at::Tensor& input,
    const at::Tensor& h0,
    const at::Tensor& c0,
    const at::Tensor& w_ih,
    const at::Tensor& w_hh,
    const at::Tensor& w_hr,
    const at::native::rnn::Sequences& z,
    int64_t mode,
    bool reverse);

std::tuple<
    at::Tensor,
    at::Tensor,
    at::Tensor,
    at::Tensor,
    at::Tensor,
    at::Tensor,
    at::Tensor,
    at::Tensor>
rnn_linear_scan_backward(
    const at::native::rnn::Sequences& grad,
    const at::Tensor& gates,
    const std::optional<at::Tensor>& carry,
    const at::Tensor& w_hh,
    const std::optional<at::Tensor>& w_hr,
    const at::native::rnn::Sequences& z,
    int64_t mode,
    bool reverse,
    bool transpose,
    std::array<bool, 8> wanted);

std::tuple<at::Tensor, at::Tensor, at::Tensor, at::Tensor> rnn_linear_scan_jvp(
    const at::native::rnn::Sequences& du,
    const at::native::rnn::StepInput& dpoint,
    const at::Tensor& w_hh_t,
    const at::Tensor& w_hr_t,
    const at::native::rnn::StepInput& point,
    const at::Tensor& w_hh,
    const at::Tensor& w_hr,
    const at::native::rnn::Sequences& z,
    int64_t mode,
    bool reverse,
    bool transpose);

std::tuple<at::Tensor, at::Tensor, at::Tensor, at::Tensor, at::Tensor, at::Tensor>
rnn_cell_hvp_backward(
    const at::native::rnn::StepInput& grad,
    const at::Tensor& gates,
    const std::optional<at::Tensor>& carry,
    const at::native::rnn::CellOutput<std::optional<at::Tensor>>& saved_g,
    const at::native::rnn::Joined<std::optional<at::Tensor>>& saved_v,
    int64_t mode,
    std::array<bool, 6> wanted);

std::tuple<at::Tensor, at::Tensor> rnn_cell_hvp_jvp(
    const at::native::rnn::StepInput& dx,
    const at::native::rnn::StepOutput& dg,
    const at::native::rnn::StepInput& dv,
    const at::native::rnn::StepInput& x,
    const at::native::rnn::StepOutput& g,
    const at::native::rnn::StepInput& v,
    const at::Tensor& result_carry,
    int64_t mode);

} // namespace torch::autograd::generated::details
