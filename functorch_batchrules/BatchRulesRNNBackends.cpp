#include <ATen/ATen.h>
#include <ATen/OpMathType.h>
#include <ATen/functorch/BatchRulesHelperAutocast.h>
#include <ATen/native/RNNLayers.h>
#include <c10/util/irange.h>
#include <torch/library.h>

// vmap over the backward pass of a graph that oneDNN or cuDNN recorded outside the transform.
// Their workspaces are opaque and their weight gradients are summed over all rows, so the rules run
// the forward pass again with _rnn_scan, once for all samples, and backpropagate through that.

namespace at::functorch {
namespace {

using namespace at::native::rnn;
using OptionalTensor = std::optional<Tensor>;

struct Gradients {
  LayerData x;
  std::vector<Weights> weights;
};

Tensor or_zeros(const Tensor& grad, const Tensor& like) {
  return grad.defined() || !like.defined() ? grad : at::zeros_like(like);
}

// The reverse of Layers::run, without dropout.
Gradients backpropagate(const Layers& layers, const LayerData& x, const LayerData& grad) {
  std::vector<ScanRecord> tape;
  const LayerData y = layers.run(x, &tape);
  const auto runs = layers.runs(x.sequence);
  const auto sides = static_cast<int64_t>(layers.reversed.size());
  const auto count = layers.num_layers * sides;

  Gradients result{{or_zeros(grad.sequence, y.sequence), {}, {}}, std::vector<Weights>(count)};
  std::vector<Tensor> grad_h = or_zeros(grad.h, y.h).split(1);
  std::vector<Tensor> grad_c =
      x.c.defined() ? or_zeros(grad.c, y.c).split(1) : std::vector<Tensor>(count);
  for (auto layer = layers.num_layers - 1; layer >= 0; --layer) {
    const auto halves = result.x.sequence.chunk(sides, -1);
    std::vector<Tensor> grad_inputs(runs.size());
    for (auto side = sides - 1; side >= 0; --side) {
      const auto index = layer * sides + side;
      const bool reverse = layers.reversed[side];
      const auto grad_outputs = layers.split(halves[side], runs);
      for (const auto visit : c10::irange(runs.size())) {
        const auto i = reverse ? visit : runs.size() - 1 - visit;
        const auto at_end = [&](const Tensor& state) {
          return Timeline{runs[i].steps, !reverse}.impulse(leading_rows(state, runs[i].rows));
        };
        const ScanRecord record = std::move(tape.back());
        tape.pop_back();
        const Weights& w = record.x.w;
        const ScanInputs g = scan_backward(
            {plus(grad_outputs[i], at_end(grad_h[index])), at_end(grad_c[index]), {}, {}}, record.x,
            record.z, layers.mode, reverse,
            {true, true, x.c.defined(), true, true, w.b_ih.defined(), w.b_hh.defined(),
             w.w_hr.defined()});
        grad_inputs[i] = plus(grad_inputs[i], g.input);
        grad_h[index] = with_leading_rows(grad_h[index], g.h0);
        grad_c[index] = with_leading_rows(grad_c[index], g.c0);
        for (const auto member : parameter_layout(w.b_ih.defined(), w.w_hr.defined())) {
          Tensor& total = result.weights[index].*member;
          total = plus(total, (g.w.*member).squeeze(0));
        }
      }
    }
    result.x.sequence = layers.join(grad_inputs);
  }
  result.x.h = at::cat(grad_h);
  result.x.c = x.c.defined() ? at::cat(grad_c) : Tensor();
  return result;
}

Gradients gradients(Layers layers, const LayerData& x, const LayerData& grad) {
  layers.check_shapes(x);
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const auto dtype = x.sequence.scalar_type();
  const auto wide = toOpMathType(dtype);
  Gradients g = backpropagate(layers.to(wide), cast(x, wide), cast(grad, wide));
  layers.weights = std::move(g.weights);
  return {cast(g.x, dtype), layers.to(dtype).weights};
}

// One direction of one LSTM layer. The input is [T, N, F] whatever batch_first says.
std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor> mkldnn_rnn_layer_backward_decomp(
    const Tensor& input,
    const Tensor& w_ih,
    const Tensor& w_hh,
    const Tensor& b_ih,
    const Tensor& b_hh,
    const Tensor& hx,
    const Tensor& cx,
    const Tensor& /*output*/,
    const Tensor& /*hy*/,
    const Tensor& /*cy*/,
    const OptionalTensor& grad_output,
    const OptionalTensor& grad_hy,
    const OptionalTensor& grad_cy,
    bool reverse,
    int64_t /*mode*/,
    int64_t /*hidden_size*/,
    int64_t /*num_layers*/,
    bool has_biases,
    bool /*train*/,
    bool /*bidirectional*/,
    IntArrayRef /*batch_sizes*/,
    bool /*batch_first*/,
    const Tensor& /*workspace*/) {
  const auto as_layer = [](const OptionalTensor& t) {
    return t && t->defined() ? t->unsqueeze(0) : Tensor();
  };
  const Weights w =
      has_biases ? Weights{w_ih, w_hh, b_ih, b_hh, {}} : Weights{w_ih, w_hh, {}, {}, {}};
  const auto [x, weights] = gradients(
      {Mode::Lstm, {w}, 1, {reverse}}, {input, as_layer(hx), as_layer(cx)},
      {or_undefined(grad_output), as_layer(grad_hy), as_layer(grad_cy)});
  const Weights& g = weights[0];
  return {x.sequence, g.w_ih, g.w_hh, g.b_ih, g.b_hh, x.h.squeeze(0), x.c.squeeze(0)};
}

std::tuple<Tensor, Tensor, Tensor, std::vector<Tensor>> cudnn_rnn_backward_decomp(
    const Tensor& input,
    TensorList weight,
    int64_t weight_stride0,
    const Tensor& /*weight_buf*/,
    const Tensor& hx,
    const OptionalTensor& cx,
    const Tensor& /*output*/,
    const OptionalTensor& grad_output,
    const OptionalTensor& grad_hy,
    const OptionalTensor& grad_cy,
    int64_t mode,
    c10::SymInt /*hidden_size*/,
    c10::SymInt proj_size,
    int64_t num_layers,
    bool batch_first,
    double dropout,
    bool train,
    bool bidirectional,
    c10::SymIntArrayRef batch_sizes,
    const OptionalTensor& /*dropout_state*/,
    const Tensor& /*reserve*/,
    std::array<bool, 4> /*output_mask*/) {
  TORCH_CHECK(
      !train || dropout == 0 || num_layers == 1,
      "vmap: cannot map over the backward pass of a cuDNN RNN with dropout, because cuDNN does not "
      "reveal its masks. Run the forward pass inside torch.func.vjp, or with "
      "torch.backends.cudnn.flags(enabled=False).");
  const bool projected = proj_size > 0;
  const bool has_biases =
      weight_stride0 == static_cast<int64_t>(parameter_layout(true, projected).size());
  const auto by_time = [&](const Tensor& t) {
    return batch_first && batch_sizes.empty() && t.defined() ? t.transpose(0, 1) : t;
  };
  const auto [x, weights] = gradients(
      {to_mode(mode), unpack_parameters(weight, has_biases, projected), num_layers,
       directions(bidirectional), 0, C10_AS_INTARRAYREF_SLOW(batch_sizes).vec()},
      {by_time(input), hx, or_undefined(cx)},
      {by_time(or_undefined(grad_output)), or_undefined(grad_hy), or_undefined(grad_cy)});
  std::vector<Tensor> grad_weight;
  for (const auto& w : weights) {
    for (const auto member : parameter_layout(has_biases, projected)) {
      grad_weight.push_back(w.*member);
    }
  }
  return {by_time(x.sequence), x.h, x.c, grad_weight};
}

} // namespace

TORCH_LIBRARY_IMPL(aten, FuncTorchBatched, m) {
  m.impl(
      "mkldnn_rnn_layer_backward",
      as_kernel(with_autocast(boxed(mkldnn_rnn_layer_backward_decomp), Autocast::Whole)));
  m.impl(
      "_cudnn_rnn_backward",
      as_kernel(with_autocast(boxed(cudnn_rnn_backward_decomp), Autocast::Whole)));
}

} // namespace at::functorch
