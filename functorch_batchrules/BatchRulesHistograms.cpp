#include <ATen/functorch/BatchRulesHelperBatchDim.h>
#include <ATen/native/Differentiation.h>

namespace at::functorch {
namespace {

using Range = std::optional<ArrayRef<double>>;
using Weight = const std::optional<Tensor>&;

// If min equals max, histogram and histc widen the range by this much on each side.
constexpr double kHistogramMargin = 0.5, kHistcMargin = 1;

// The limits of one coordinate's bins. By default they are those of each sample's own data.
struct Limits {
  Tensor low, high;

  Limits(Tensor from, Tensor to) : low(std::move(from)), high(std::move(to)) {}

  Limits(const Tensor& values, std::optional<std::pair<double, double>> given, double margin) {
    if (given) {
      const auto [from, to] = *given;
      TORCH_CHECK(
          std::isfinite(from) && std::isfinite(to), "range of [", from, ", ", to,
          "] is not finite");
      TORCH_CHECK(from <= to, "min should not exceed max, but got min ", from, " max ", to);
      margin = from == to ? margin : 0;
      fixed_ = {from - margin, to + margin};
      low = at::full({}, fixed_->first, values.options());
      high = at::full({}, fixed_->second, values.options());
      // Given limits are judged on the CPU, so that nothing waits for a device.
      const auto on_host = values.options().device(kCPU);
      const auto first = at::full({}, fixed_->first, on_host);
      const auto last = at::full({}, fixed_->second, on_host);
      lost_ = margin > 0 ? first.eq(from) | last.eq(to) : first.eq(last);
      span_ = last - first;
      return;
    }
    const auto from = values.amin(), to = values.amax();
    check_all(from.isfinite() & to.isfinite(), "the range of the histogram's input is not finite");
    low = at::where(from == to, from - margin, from);
    high = at::where(from == to, to + margin, to);
    lost_ = from.eq(to) & (low.eq(from) | high.eq(to));
    span_ = high - low;
  }

  // What the kernel does where the limits are too close, or too far apart, for the type of the
  // data differs from release to release.
  void check_ordinary(int64_t bins) const {
    const auto unusual = lost_ | (span_ * bins).isinf();
    if (native::read_any(unusual).value_or(false)) {
      throw LeaveToKernel();
    }
  }

  // A number as the kernels see it, rounded to the type of the data.
  Tensor rounded(int64_t number) const {
    return at::full({}, number, low.options().dtype(kLong)).to(low.scalar_type());
  }

  // A value on an edge must fall as in eager. So this is linspace, or else counts from the nearer
  // end and fuses each product with its sum, as linspace does.
  Tensor edges(int64_t bins) const {
    if (fixed_) {
      return at::linspace(fixed_->first, fixed_->second, bins + 1, low.options());
    }
    const auto type = low.scalar_type();
    const auto i = at::arange(bins + 1, low.options().dtype(kLong));
    const auto lower = i < (bins + 1) / 2;
    const auto from = at::where(lower, low, high), steps = at::where(lower, i, i - bins).to(type);
    const auto step = (high - low) / rounded(bins);
    if (type == kFloat && low.is_cpu()) {
      return (from.to(kDouble) + step.to(kDouble) * steps.to(kDouble)).to(type);
    }
    return from.addcmul(step, steps);
  }

  // The bin that division finds. That is the first where the quotient is not finite.
  Tensor interpolated(const Tensor& x, int64_t bins) const {
    return ((x - low) * rounded(bins) / (high - low)).nan_to_num(0, 0, 0).to(kLong);
  }

 private:
  // Whether rounding has undone the distance between the limits.
  Tensor lost_;
  // The distance between the limits.
  Tensor span_;
  // The limits, where they do not depend on the data.
  std::optional<std::pair<double, double>> fixed_;
};

void check_input(const Tensor& self, IntArrayRef bins) {
  TORCH_CHECK_NOT_IMPLEMENTED(
      self.is_floating_point(), "histograms are not implemented for '", self.scalar_type(), "'");
  for (const auto count : bins) {
    TORCH_CHECK(count > 0, "torch.histogram(): bins must be > 0, but got ", count);
  }
}

// The coordinates of the points, one vector for each.
std::vector<Tensor> coordinates(const Tensor& self, size_t expected) {
  TORCH_CHECK(
      self.dim() >= 2,
      "torch.histogramdd: input tensor should have at least 2 dimensions, but got ", self.dim());
  TORCH_CHECK(
      self.sym_size(-1) == static_cast<int64_t>(expected),
      "histogramdd: The size of bins must be equal to the innermost dimension of the input.");
  return self.detach().flatten(0, -2).unbind(1);
}

std::vector<Tensor>
bin_edges(const Tensor& self, IntArrayRef bins, Range range, Weight /*weight*/, bool /*density*/) {
  check_input(self, bins);
  TORCH_CHECK(
      !range || range->size() == 2 * bins.size(), "torch.histogramdd: range should have ",
      2 * bins.size(), " elements");
  auto edges = coordinates(self, bins.size());
  for (const auto d : c10::irange(edges.size())) {
    std::optional<std::pair<double, double>> given;
    if (range || self.sym_numel() == 0) {
      given = range ? std::pair((*range)[2 * d], (*range)[2 * d + 1]) : std::pair(0., 1.);
    }
    TORCH_CHECK_NOT_IMPLEMENTED(
        given || !isReducedFloatingType(self.scalar_type()),
        "\"histogramdd\" not implemented for '", self.scalar_type(), "'");
    const Limits limits(edges[d], given, kHistogramMargin);
    limits.check_ordinary(bins[d]);
    edges[d] = limits.edges(bins[d]);
  }
  return edges;
}

// Sums `weights` by bin. Points that are not `inside` go to a spare one.
Tensor
count(const Tensor& bin, const Tensor& inside, const Tensor& weights, const c10::SymInt& bins) {
  return weights.new_zeros_symint(bins + 1)
      .scatter_add(0, at::where(inside, bin, bins), weights)
      .narrow_symint(0, 0, bins);
}

// Where the edges are `even`, the kernel searches only beside the bin that division finds.
template <bool even>
Tensor from_edges(const Tensor& self, TensorList edges, Weight weight, bool density) {
  check_input(self, {});
  const auto values = coordinates(self, edges.size());
  if (edges.empty()) {
    return self.new_zeros({});
  }
  auto weights = at::ones_symint(self.sym_sizes().slice(0, self.dim() - 1), self.options());
  if (weight && weight->defined()) {
    TORCH_CHECK(
        weight->scalar_type() == self.scalar_type() &&
            pad_rank(*weight, 1).sym_sizes() == weights.sym_sizes(),
        "torch.histogramdd: if weight tensor is provided it should have the same dtype as the "
        "input "
        "tensor, and the same shape excluding its innermost dimension");
    weights = *weight;
  }
  auto bin = at::zeros_symint(weights.sym_numel(), self.options().dtype(kLong));
  auto inside = bin.eq(0);
  auto volume = at::ones({}, self.options());
  for (const auto d : c10::irange(edges.size())) {
    const auto &e = edges[d], &x = values[d];
    TORCH_CHECK(
        e.dim() == 1 && e.sym_size(0) > 1 && e.scalar_type() == self.scalar_type(),
        "torch.histogramdd: bins tensor should have one dimension, at least two elements and the "
        "same dtype as the input tensor");
    const auto bins = e.sym_size(0) - 1;
    // The last bin includes its right edge.
    auto above = at::searchsorted(e.contiguous(), x.contiguous(), false, /*right=*/true);
    if (even && isReducedFloatingType(x.scalar_type())) {
      const auto near = Limits(e[0], e[-1]).interpolated(x, bins.guard_int(__FILE__, __LINE__));
      above = above.clamp(near - 1, near + 2);
    }
    bin = bin * bins + above.clamp_max(bins) - 1;
    inside = inside & x.ge(e[0]) & x.le(e[-1]);
    volume = volume.unsqueeze(-1) * e.diff();
  }
  const auto hist = count(bin, inside, weights.flatten(), volume.sym_numel()).view_as(volume);
  return density ? hist / hist.sum() / volume : hist;
}

Tensor
from_bin_cts(const Tensor& self, IntArrayRef bins, Range range, Weight weight, bool density) {
  return from_edges<true>(self, bin_edges(self, bins, range, weight, density), weight, density);
}

Tensor as_points(const Tensor& self) {
  return self.flatten().unsqueeze(1);
}

template <bool even>
std::tuple<Tensor, Tensor>
histogram_with_edges(const Tensor& self, const Tensor& edges, Weight weight, bool density) {
  const auto flat = weight && weight->defined() ? weight->flatten() : Tensor();
  return {from_edges<even>(as_points(self), edges, flat, density), edges.clone()};
}

std::tuple<Tensor, Tensor>
histogram(const Tensor& self, int64_t bins, Range range, Weight weight, bool density) {
  const auto edges = bin_edges(as_points(self), bins, range, weight, density);
  return histogram_with_edges<true>(self, edges[0], weight, density);
}

// Unlike histogram, histc finds the bin by division alone.
Tensor histc(const Tensor& self, int64_t bins, const Scalar& min, const Scalar& max) {
  // Only CUDA counts integers.
  const bool integral = self.is_cuda() && !self.is_floating_point();
  const auto x = self.detach().flatten().to(integral ? kDouble : self.scalar_type());
  check_input(x, bins);
  std::optional<std::pair<double, double>> given;
  if (min.toDouble() != max.toDouble() || x.sym_numel() == 0) {
    given = {min.toDouble(), max.toDouble()};
  }
  const Limits limits(x, given, kHistcMargin);
  limits.check_ordinary(bins);
  const auto bin = limits.interpolated(x, bins).clamp_max(bins - 1);
  return count(bin, x.ge(limits.low) & x.le(limits.high), at::ones_like(bin), bins)
      .to(self.scalar_type());
}

// A count in a half type stops growing where adding one changes nothing, and how soon depends on
// the kernel's threads. Samples that can get there are left to the kernel.
int64_t histogram_cost(TensorList tensors) {
  const auto type = tensors[0].scalar_type();
  const bool may_saturate =
      isReducedFloatingType(type) && tensors[0].numel() > (type == kBFloat16 ? 256 : 2048);
  return may_saturate ? std::numeric_limits<int64_t>::max() : all_elements(tensors);
}

// A zero whose derivative in any of the operands raises, as that of a histogram does in eager: it
// is the count of none of their elements. Undefined if nothing differentiates them.
Tensor zero_without_derivative(TensorList operands) {
  const Samples samples(operands);
  std::vector<Tensor> empties;
  for (const auto& t : operands) {
    if (native::is_differentiated(t)) {
      empties.push_back(samples.stacked(t).narrow(0, 0, 0).flatten().to(kCPU, kFloat));
    }
  }
  return empties.empty() ? Tensor() : std::get<0>(at::histogram(at::cat(empties), 1)).squeeze(0);
}

// The parts of these rules have derivatives, so their results must be made to refuse them.
template <typename Rule>
BoxedRule without_derivative(Rule rule) {
  return [rule = boxed(rule)](const c10::OperatorHandle& op, torch::jit::Stack* stack) {
    const auto operands = tensors_among(torch::jit::last(*stack, op.schema().arguments().size()));
    rule(op, stack);
    const auto zero = zero_without_derivative(operands);
    const auto count = zero.defined() ? op.schema().returns().size() : 0;
    const auto tied = [&](const Tensor& t) { return t - zero.to(t.scalar_type()); };
    for (const auto i : c10::irange(count)) {
      auto& result = torch::jit::peek(*stack, i, count);
      result = result.isTensorList() ? IValue(c10::fmap(result.toTensorVector(), tied))
                                     : IValue(tied(result.toTensor()));
    }
  };
}

// The length of the result depends on the data, so all samples must agree on it.
Tensor bincount(const Tensor& self, Weight given, const c10::SymInt& minlength) {
  const auto weights = given.value_or(Tensor());
  TORCH_CHECK(minlength >= 0, "minlength should be >= 0");
  TORCH_CHECK(
      self.dim() == 1 && isIntegralType(self.scalar_type(), /*includeBool=*/false),
      "bincount only supports 1-d non-negative integral inputs.");
  TORCH_CHECK(
      !weights.defined() || weights.sym_sizes() == self.sym_sizes(),
      "weights should be 1-d and have the same length as input");
  const auto run = [&](const Tensor& x, const Tensor& w) {
    const auto samples = x.size(0);
    const auto least = minlength.guard_int(__FILE__, __LINE__);
    // The samples' bins are interleaved, so that their number need not be known.
    const auto all =
        x.to(kLong) * samples + at::arange(samples, x.options().dtype(kLong)).unsqueeze(1);
    const auto counts = at::bincount(all.flatten(), w.defined() ? w.flatten() : w, least * samples);
    const auto bins = samples > 0 ? (counts.size(0) + samples - 1) / samples : least;
    if (bins > least) {
      check_all(
          x.amax(1).eq(bins - 1),
          "vmap: the length of bincount's result differs between samples. Pass a minlength that "
          "exceeds every value");
    }
    // The kernel ignores the weights of an empty input, which a batch of no samples is too.
    const auto type = w.defined() && x.size(1) > 0 ? (w.scalar_type() == kFloat ? kFloat : kDouble)
                                                   : counts.scalar_type();
    return counts.view({bins, samples}).t().contiguous().to(type);
  };
  return with_batch_dim(run, self, weights);
}

} // namespace

TORCH_LIBRARY_IMPL(aten, FuncTorchBatched, m) {
  m.impl("bincount", in_groups(bincount, all_elements));
  m.impl("histc", in_groups(histc, histogram_cost));
  m.impl("histogram.bin_ct", in_groups(without_derivative(histogram), histogram_cost));
  m.impl(
      "histogram.bins_tensor",
      in_groups(without_derivative(histogram_with_edges<false>), histogram_cost));
  m.impl("_histogramdd_bin_edges", like_eager(without_derivative(bin_edges)));
  m.impl("_histogramdd_from_bin_cts", in_groups(without_derivative(from_bin_cts), histogram_cost));
  m.impl(
      "_histogramdd_from_bin_tensors",
      in_groups(without_derivative(from_edges<false>), histogram_cost));
}

TORCH_LIBRARY_IMPL(aten, FuncTorchBatchedDecomposition, m) {
  register_composites(m, {"histogramdd", "histogramdd.int_bins", "histogramdd.TensorList_bins"});
}

} // namespace at::functorch
