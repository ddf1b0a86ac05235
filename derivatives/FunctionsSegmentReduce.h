#pragma once

#include <ATen/ATen.h>

namespace torch::autograd::generated::details {

// _segment_reduce_backward, as each element's weight times the gradient of its segment. The weights
// are constants, but for a product, whose second derivative raises.
inline at::Tensor segment_reduce_vjp(
    const at::Tensor& grad,
    const at::Tensor& result,
    const at::Tensor& data,
    std::string_view reduce,
    const std::optional<at::Tensor>& lengths,
    const std::optional<at::Tensor>& offsets,
    int64_t axis,
    const std::optional<at::Scalar>& initial) {
  const auto seen = [&](const at::Tensor& t) { return reduce == "prod" ? t : t.detach(); };
  const auto weights = at::_segment_reduce_backward(
      at::ones_like(result), seen(result), seen(data), reduce, lengths, offsets, axis, initial);
  const auto ends = offsets && offsets->defined() ? offsets->slice(-1, 1) : lengths->cumsum(-1);
  auto sizes = ends.sym_sizes().vec();
  sizes.back() = data.sym_size(ends.dim() - 1);
  const auto positions = at::arange(sizes.back(), ends.options()).expand_symint(sizes);
  auto segments =
      at::searchsorted(ends.contiguous(), positions.contiguous(), false, /*right=*/true);
  sizes.resize(data.dim(), 1);
  segments = segments.view_symint(sizes).expand_as(data);
  // What lies beyond the last segment takes a gradient of zero.
  const auto padded =
      at::cat({grad, at::zeros_like(grad.sum(ends.dim() - 1, true))}, ends.dim() - 1);
  auto spread = padded.gather(ends.dim() - 1, segments);
  spread = reduce == "prod" ? spread : at::where(weights.eq(0), 0, spread);
  return weights * spread;
}

} // namespace torch::autograd::generated::details
