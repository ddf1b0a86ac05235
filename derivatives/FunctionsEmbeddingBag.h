#pragma once

#include <ATen/native/EmbeddingBagGradient.h>

// A gradient that may be differentiated comes from Bags, and any other from the backward kernels.

namespace torch::autograd::generated::details {

at::Tensor embedding_bag_table_vjp(
    const at::native::Bags& bags,
    const at::Tensor& offset2bag,
    const at::Tensor& grad,
    const std::optional<at::Tensor>& weights,
    const c10::SymInt& rows,
    bool sparse);

at::Tensor embedding_bag_weights_vjp(
    const at::native::Bags& bags,
    const at::Tensor& offset2bag,
    const at::Tensor& grad,
    const at::Tensor& table);

at::Tensor embedding_bag_jvp(
    const at::native::Bags& bags,
    bool include_last_offset,
    const at::Tensor& table,
    const at::Tensor& table_t,
    const at::Tensor& weights,
    const at::Tensor& weights_t);

} // namespace torch::autograd::generated::details
