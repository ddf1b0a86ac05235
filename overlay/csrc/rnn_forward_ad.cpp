// What the series adds to the top of the composites in RNN.cpp, wrapped around the stock ones.

#include <ATen/native/RNNForwardAD.h>
#include <ATen/native/RNNScanMath.h>

namespace at::native::rnn {
namespace {

template <Mode kMode>
using States = std::conditional_t<kMode == Mode::Lstm, TensorList, const Tensor&>;
template <Mode kMode>
using Result = std::conditional_t<
    kMode == Mode::Lstm,
    std::tuple<Tensor, Tensor, Tensor>,
    std::tuple<Tensor, Tensor>>;
template <Mode kMode>
using Padded = Result<
    kMode> (*)(const Tensor&, States<kMode>, TensorList, bool, int64_t, double, bool, bool, bool);
template <Mode kMode>
using Packed = Result<kMode> (*)(
    const Tensor&,
    const Tensor&,
    States<kMode>,
    TensorList,
    bool,
    int64_t,
    double,
    bool,
    bool);

template <Mode kMode>
Result<kMode> trimmed(const std::tuple<Tensor, Tensor, Tensor>& y) {
  if constexpr (kMode == Mode::Lstm) {
    return y;
  } else {
    return {std::get<0>(y), std::get<1>(y)};
  }
}

template <Mode kMode, Padded<kMode> kStock, typename... Options>
Result<kMode> padded(const Tensor& input, States<kMode> hx, TensorList params, Options... options) {
  const auto y = layers_for_forward_ad(kMode, input, {}, hx, params, options...);
  return y ? trimmed<kMode>(*y) : kStock(input, hx, params, options...);
}

template <Mode kMode, Packed<kMode> kStock, typename... Options>
Result<kMode> packed(
    const Tensor& data,
    const Tensor& batch_sizes,
    States<kMode> hx,
    TensorList params,
    Options... options) {
  const auto y = layers_for_forward_ad(kMode, data, batch_sizes, hx, params, options..., false);
  return y ? trimmed<kMode>(*y) : kStock(data, batch_sizes, hx, params, options...);
}

template <Mode kMode, auto kStock>
auto cell(
    const Tensor& input,
    States<kMode> hx,
    const Tensor& w_ih,
    const Tensor& w_hh,
    const std::optional<Tensor>& b_ih,
    const std::optional<Tensor>& b_hh) {
  const auto y =
      cell_for_forward_ad(kMode, input, hx, w_ih, w_hh, or_undefined(b_ih), or_undefined(b_hh));
  if (!y) {
    return kStock(input, hx, w_ih, w_hh, b_ih, b_hh);
  }
  if constexpr (kMode == Mode::Lstm) {
    return *y;
  } else {
    return std::get<0>(*y);
  }
}

template <Mode kMode, Padded<kMode> kPadded, Packed<kMode> kPacked>
void wrap_layers(torch_batchrules::Registrar& m, const std::string& name) {
  m.impl(
      (name + ".input").c_str(), &padded<kMode, kPadded, bool, int64_t, double, bool, bool, bool>);
  m.impl((name + ".data").c_str(), &packed<kMode, kPacked, bool, int64_t, double, bool, bool>);
}

} // namespace

TORCH_LIBRARY_IMPL(aten, CompositeImplicitAutograd, m) {
  wrap_layers<Mode::Relu, native::rnn_relu, native::rnn_relu>(m, "rnn_relu");
  wrap_layers<Mode::Tanh, native::rnn_tanh, native::rnn_tanh>(m, "rnn_tanh");
  wrap_layers<Mode::Gru, native::gru, native::gru>(m, "gru");
  wrap_layers<Mode::Lstm, native::lstm, native::lstm>(m, "lstm");
  m.impl("gru_cell", &cell<Mode::Gru, native::gru_cell>);
  m.impl("lstm_cell", &cell<Mode::Lstm, native::lstm_cell>);
}

} // namespace at::native::rnn
