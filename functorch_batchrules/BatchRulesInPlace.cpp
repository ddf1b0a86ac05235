#include <ATen/functorch/BatchRulesSamples.h>

namespace at::functorch {
namespace {

// "add_.Tensor" gives "add.Tensor".
std::string functional_name(std::string name) {
  return name.erase(std::min(name.find('.'), name.size()) - 1, 1);
}

// The composite writes through as_strided, which sees the mapped dimension's stride.
Tensor& fill_diagonal_(Tensor& self, const Scalar& value, bool wrap) {
  TORCH_CHECK(self.dim() >= 2, "dimensions must larger than 1");
  const auto longs = self.options().dtype(kLong);
  if (self.dim() == 2 && wrap) {
    const auto rows = at::arange(self.sym_size(0), longs).remainder(self.sym_size(1) + 1);
    return self.masked_fill_(rows.unsqueeze(1).eq(at::arange(self.sym_size(1), longs)), value);
  }
  auto diagonal = self;
  while (diagonal.dim() > 1) {
    TORCH_CHECK(
        self.dim() == 2 || diagonal.sym_size(0) == diagonal.sym_size(1),
        "all dimensions of input must be of equal length");
    diagonal = diagonal.diagonal();
  }
  diagonal.fill_(value);
  return self;
}

} // namespace

TORCH_LIBRARY_IMPL(aten, FuncTorchBatched, m) {
  for (const char* name :
       {"addbmm_",
        "addcdiv_",
        "addcmul_",
        "addmm_",
        "addmv_",
        "addr_",
        "baddbmm_",
        "clamp_",
        "clamp_.Tensor",
        "conj_physical_",
        "cumprod_",
        "cumsum_",
        "div_.Scalar_mode",
        "eq_.Scalar",
        "eq_.Tensor",
        "fmod_.Scalar",
        "fmod_.Tensor",
        "ge_.Scalar",
        "ge_.Tensor",
        "gelu_",
        "gt_.Scalar",
        "gt_.Tensor",
        "heaviside_",
        "hypot_",
        "igamma_",
        "igammac_",
        "le_.Scalar",
        "le_.Tensor",
        "lerp_.Scalar",
        "lerp_.Tensor",
        "lt_.Scalar",
        "lt_.Tensor",
        "ne_.Scalar",
        "ne_.Tensor",
        "nextafter_",
        "remainder_.Scalar",
        "remainder_.Tensor",
        "xlogy_.Scalar_Other",
        "xlogy_.Tensor"}) {
    m.impl(name, in_place_kernel(functional_name(name)));
  }
  m.impl("floor_divide_.Scalar", in_place_kernel("floor_divide.Scalar"));
  m.impl("floor_divide_.Tensor", in_place_kernel("floor_divide"));
  m.impl("pow_.Tensor", in_place_kernel("pow.Tensor_Tensor"));
}

TORCH_LIBRARY_IMPL(aten, FuncTorchDynamicLayerFrontMode, m) {
  m.impl("fill_diagonal_", fill_diagonal_);
}

TORCH_LIBRARY_IMPL(aten, FuncTorchBatchedDecomposition, m) {
  for (const char* name :
       {"clip_",
        "clip_.Tensor",
        "divide_.Scalar",
        "fix_",
        "float_power_.Scalar",
        "float_power_.Tensor",
        "greater_.Scalar",
        "greater_.Tensor",
        "greater_equal_.Scalar",
        "greater_equal_.Tensor",
        "less_.Scalar",
        "less_.Tensor",
        "less_equal_.Scalar",
        "less_equal_.Tensor",
        "negative_",
        "not_equal_.Scalar",
        "not_equal_.Tensor",
        "square_",
        "subtract.Scalar",
        "subtract_.Scalar",
        "subtract_.Tensor"}) {
    m.impl(name, composite_kernel());
  }
  // A composite in some releases only.
  m.impl("ldexp_", in_place_kernel("ldexp.Tensor"));
}

} // namespace at::functorch
