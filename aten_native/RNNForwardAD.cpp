#define TORCH_ASSERT_ONLY_METHOD_OPERATORS
#include <ATen/native/RNNForwardAD.h>

#include <ATen/native/RNNLayers.h>

#include <algorithm>

namespace at::native::rnn {
namespace {

bool any_dual(TensorList tensors) {
  return std::any_of(tensors.begin(), tensors.end(), [](const Tensor& t) {
    return t.defined() && t._fw_grad(/*level=*/0).defined();
  });
}

LayerData with_states(Mode mode, const Tensor& sequence, TensorList hx) {
  TORCH_CHECK(mode != Mode::Lstm || hx.size() == 2, "lstm expects two hidden states");
  return {sequence, hx[0], hx.size() > 1 ? hx[1] : Tensor()};
}

} // namespace

std::optional<std::tuple<Tensor, Tensor, Tensor>> layers_for_forward_ad(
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
    bool batch_first) {
  if (!any_dual(input) && !any_dual(hx) && !any_dual(params)) {
    return std::nullopt;
  }
  const auto by_time = [&](const Tensor& t) { return batch_first ? t.transpose(0, 1) : t; };
  const LayerData x = with_states(mode, by_time(input), hx);
  if (input.is_cpu() && (batch_sizes.defined() || !eager_uses_onednn(mode, x))) {
    return std::nullopt;
  }
  const Layers layers{
      mode,
      unpack_parameters(params, has_biases, has_projection(x)),
      num_layers,
      directions(bidirectional),
      train ? dropout : 0,
      batch_sizes.defined() ? read_batch_sizes(batch_sizes) : std::vector<int64_t>()};
  layers.check_shapes(x);
  layers.check_types(x);
  const LayerData y = layers.forward(x);
  return std::make_tuple(by_time(y.sequence), y.h, y.c);
}

std::optional<std::tuple<Tensor, Tensor>> cell_for_forward_ad(
    Mode mode,
    const Tensor& input,
    TensorList hx,
    const Tensor& w_ih,
    const Tensor& w_hh,
    const Tensor& b_ih,
    const Tensor& b_hh) {
  if (input.is_cpu() || (!any_dual({input, w_ih, w_hh, b_ih, b_hh}) && !any_dual(hx))) {
    return std::nullopt;
  }
  const Layers layers{mode, {{w_ih, w_hh, b_ih, b_hh, {}}}};
  const LayerData x = one_step(with_states(mode, input, hx));
  layers.check_shapes(x);
  layers.check_types(x);
  const LayerData y = layers.forward(x, /*is_cell=*/true);
  return std::make_tuple(y.h.squeeze(0), y.c.defined() ? y.c.squeeze(0) : y.c);
}

} // namespace at::native::rnn
