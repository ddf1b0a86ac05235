#pragma once

#include <ATen/native/RNNScanBackward.h>

#include <vector>

// Whole recurrent modules in terms of _rnn_scan: layers, directions, packing and dropout. Nothing
// here works in place or reads a tensor's storage, so it runs under any function transform.

namespace at::native::rnn {

// NOTE [ RNN parameter list ]
// For each layer and direction the list holds w_ih, w_hh, then b_ih, b_hh if there are biases, then
// w_hr if there is a projection. cuDNN's flat buffer has an order of its own, of which the list's
// tensors are views; so go by the list, and never by an offset.
TORCH_API std::vector<Tensor Weights::*> parameter_layout(bool has_biases, bool has_projection);
TORCH_API std::vector<Weights>
unpack_parameters(TensorList params, bool has_biases, bool has_projection);

// A sequence and the states at one of its ends, or their gradients.
struct LayerData {
  // [T, N, F], or a packed sequence's [sum(batch_sizes), F]
  Tensor sequence;
  // [layers * directions, N, *]; only an LSTM has c
  Tensor h, c;
};

// Whether the states are those of an LSTM with a projection.
TORCH_API bool has_projection(const LayerData& x);

// Consecutive steps with the same number of rows. Each such run is one call of _rnn_scan, so a
// packed sequence costs nothing for padding.
struct Run {
  c10::SymInt steps;
  c10::SymInt rows;
};

// What the backward pass needs of one call of _rnn_scan.
struct ScanRecord {
  ScanInputs x;
  Sequences z;
};

struct TORCH_API Layers {
  Mode mode;
  // By layer, then by direction.
  std::vector<Weights> weights;
  int64_t num_layers = 1;
  // For each direction, whether it runs from the last step to the first.
  std::vector<bool> reversed = {false};
  double dropout = 0;
  // Those of a packed sequence, or empty.
  std::vector<int64_t> batch_sizes = {};

  void check_shapes(const LayerData& x) const;
  void check_types(const LayerData& x) const;

  // Computes 16-bit types in float, and returns the dtypes that eager would, under autocast too.
  // `is_cell` says that the caller is one of the *_cell operators.
  LayerData forward(const LayerData& x, bool is_cell = false) const;

  // forward() for arguments that are checked and have one dtype. Appends its scans to `tape`.
  LayerData run(const LayerData& x, std::vector<ScanRecord>* tape = nullptr) const;

  Layers to(ScalarType dtype) const;
  std::vector<Run> runs(const Tensor& sequence) const;
  // Between a sequence and its runs, each [1, rows, steps, F].
  std::vector<Tensor> split(const Tensor& sequence, const std::vector<Run>& runs) const;
  Tensor join(const std::vector<Tensor>& pieces) const;
};

inline std::vector<bool> directions(bool bidirectional) {
  return bidirectional ? std::vector<bool>{false, true} : std::vector<bool>{false};
}

TORCH_API LayerData cast(const LayerData& x, ScalarType dtype);
// A cell's [N, *] arguments as those of one layer over one step.
TORCH_API LayerData one_step(const LayerData& x);

// The first rows of a [1, N, F] state, and that state with its first rows replaced.
TORCH_API Tensor leading_rows(const Tensor& state, const c10::SymInt& rows);
TORCH_API Tensor with_leading_rows(const Tensor& state, const Tensor& rows);

// Whether eager would hand this padded sequence to oneDNN.
TORCH_API bool eager_uses_onednn(Mode mode, const LayerData& x);

// The values of a packed sequence's batch_sizes, checked. Looks through the wrappers of transforms.
TORCH_API std::vector<int64_t> read_batch_sizes(const Tensor& batch_sizes);

} // namespace at::native::rnn
