// Stands in for the series' call of TransposedBackward.h, where stock raises for want of a formula.

#include <torch/csrc/autograd/TransposedBackward.h>
#include <torch/csrc/autograd/jit_decomp_interface.h>

namespace torch_batchrules {
namespace {

using namespace torch::autograd::impl;

class Transposing final : public JitDecompInterface {
 public:
  bool has_jit_decomposition(const c10::FunctionSchema& schema) const override {
    // Its backward, which is newer than the pin, has a derivative of NaN.
    return schema.name() != "aten::_pdist_backward";
  }
  void run_jit_decomposition(const c10::OperatorHandle& op, torch::jit::Stack* stack)
      const override {
    stock_->has_jit_decomposition(op.schema()) ? stock_->run_jit_decomposition(op, stack)
                                               : forward_by_transposed_backward(op, stack);
  }

 private:
  JitDecompInterface* stock_ = getJitDecompImpl();
};

} // namespace

void install_forward_fallback() {
  setJitDecompImpl(new Transposing());
}

} // namespace torch_batchrules
