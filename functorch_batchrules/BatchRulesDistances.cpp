#include <ATen/functorch/BatchRulesSamples.h>

namespace at::functorch {
namespace {

constexpr int64_t kWithoutMatmul = 2;

// These operators broadcast their leading dimensions, so the mapped one must come before all.
template <typename Body, typename... Tensors>
Tensor with_aligned(Body body, const Tensors&... tensors) {
  const auto rank = std::max({tensors.dim()...});
  return with_batch_dim(body, pad_rank(tensors, rank)...);
}

Tensor euclidean_dist(const Tensor& x1, const Tensor& x2) {
  return with_aligned(at::_euclidean_dist, x1, x2);
}

Tensor cdist_forward(const Tensor& x1, const Tensor& x2, double p, std::optional<int64_t> mode) {
  return with_aligned([&](auto a, auto b) { return at::_cdist_forward(a, b, p, mode); }, x1, x2);
}

template <auto backward>
Tensor cdist_backward(
    const Tensor& grad,
    const Tensor& x1,
    const Tensor& x2,
    double p,
    const Tensor& cdist) {
  const auto run = [&](const Tensor& g, const Tensor& a, const Tensor& b, const Tensor& d) {
    return backward(g.contiguous(), a, b, p, d.contiguous());
  };
  return with_aligned(run, grad, x1, x2, cdist);
}

// Where pdist's results lie in the flattened matrix of all distances.
Tensor upper_triangle(const Tensor& points) {
  const auto n = points.size(0);
  const auto pairs = at::triu_indices(n, n, 1, points.options().dtype(kLong));
  return pairs[0] * n + pairs[1];
}

// pdist has neither a batch dimension nor a forward or second derivative, and cdist has them all.
Tensor pdist_forward(const Tensor& self, double p) {
  return at::_cdist_forward(self, self, p, kWithoutMatmul)
      .flatten()
      .index_select(0, upper_triangle(self));
}

Tensor pdist_backward(const Tensor& grad, const Tensor& self, double p, const Tensor& pdist) {
  const auto n = self.size(0);
  const auto symmetric = [&, upper = upper_triangle(self)](const Tensor& t) {
    const auto half = t.new_zeros(n * n).index_copy(0, upper, t).view({n, n});
    return half + half.t();
  };
  return at::_cdist_gradient(symmetric(grad), self, self, p, symmetric(pdist));
}

} // namespace

TORCH_LIBRARY_IMPL(aten, FuncTorchBatched, m) {
  m.impl("_euclidean_dist", euclidean_dist);
  m.impl("_cdist_forward", cdist_forward);
  m.impl("_cdist_backward", cdist_backward<&ATEN_FN(_cdist_backward)>);
  m.impl("_cdist_gradient", cdist_backward<&ATEN_FN(_cdist_gradient)>);
  m.impl("_pdist_backward", pdist_backward);
}

TORCH_LIBRARY_IMPL(aten, FuncTorchDynamicLayerFrontMode, m) {
  m.impl("pdist", composite_kernel());
  m.impl("_pdist_forward", pdist_forward);
}

} // namespace at::functorch
