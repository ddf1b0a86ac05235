#pragma once

#include <ATen/native/RNNCellPass.h>
#include <ATen/native/RNNScanMath.h>

// The scans of NOTE [ RNN scan operators ], one time step after the other, on any device.
//
// The results start as all that does not wait for an earlier step, and each step adds the rest in
// place. So a step is one matrix product and one elementwise kernel, and one more product with a
// projection. No value is read on the host, so that a scan can be captured in a CUDA graph.

namespace at::native::rnn {

// Where the type or the device has no kernel for it, it is spelled out in tensor operations.
void cell_pass(Mode mode, Pass pass, const CellOperands<Tensor>& operands);

// Fills `z`, which is contiguous and not empty.
class StepwiseScan {
 public:
  StepwiseScan(Mode mode, bool reverse, const Tensor& w_hh, const Tensor& w_hr, Sequences z);

  // `bias` is both biases in the order of the gates.
  void forward(const Tensor& input, const Tensor& w_ih, const Tensor& bias, Sequences before) const;
  void tangent(const Sequences& u, const StepInput& point) const;
  void adjoint(const Sequences& u, const StepInput& point) const;

 private:
  int64_t time(int64_t step) const;
  Sequences results_at(int64_t step) const;
  StepInput point_at(int64_t step, const StepInput& point) const;
  void start_from(const Sequences& u) const;

  Mode mode_;
  bool reverse_;
  int64_t steps_;
  Tensor w_hh_, w_hr_;
  Sequences z_;
};

} // namespace at::native::rnn
