#include <ATen/functorch/BatchRulesSamples.h>

namespace at::functorch {
namespace {

using Range = std::optional<ArrayRef<double>>;
using Weight = const std::optional<Tensor>&;

// The limits of one coordinate's bins. By default they are those of each sample's own data.
struct Limits {
  Tensor low, high;

  // `margin` widens limits that coincide.
  Limits(const Tensor& values, std::optional<std::pair<double, double>> given, double margin) {
    if (given) {
      const auto [from, to] = *given;
      TORCH_CHECK(
          std::isfinite(from) && std::isfinite(to), "range of [", from, ", ", to,
          "] is not finite");
      TORCH_CHECK(from <= to, "min should not exceed max, but got min ", from, " max ", to);
      margin = from == to ? margin : 0;
      low = at::full({}, from - margin, values.options());
      high = at::full({}, to + margin, values.options());
      return;
    }
    const auto from = values.amin(), to = values.amax();
    check_all(from.isfinite() & to.isfinite(), "the range of the histogram's input is not finite");
    low = at::where(from == to, from - margin, from);
    high = at::where(from == to, to + margin, to);
  }

  // Counts from the nearer end, as linspace does, so that a value on an edge falls as in eager.
  Tensor edges(int64_t bins) const {
    const auto i = at::arange(bins + 1, low.options());
    const auto step = (high - low) / bins;
    return at::where(i < (bins + 1) / 2, low.addcmul(step, i), high.addcmul(step, i - bins));
  }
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
    edges[d] = Limits(edges[d], given, 0.5).edges(bins[d]);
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

Tensor from_bin_tensors(const Tensor& self, TensorList edges, Weight weight, bool density) {
  check_input(self, {});
  const auto values = coordinates(self, edges.size());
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
    const auto above = at::searchsorted(e.contiguous(), x.contiguous(), false, /*right=*/true);
    bin = bin * bins + above.clamp_max(bins) - 1;
    inside = inside & x.ge(e[0]) & x.le(e[-1]);
    volume = volume.unsqueeze(-1) * e.diff();
  }
  const auto hist = count(bin, inside, weights.flatten(), volume.sym_numel()).view_as(volume);
  return density ? hist / hist.sum() / volume : hist;
}

Tensor
from_bin_cts(const Tensor& self, IntArrayRef bins, Range range, Weight weight, bool density) {
  return from_bin_tensors(self, bin_edges(self, bins, range, weight, density), weight, density);
}

Tensor as_points(const Tensor& self) {
  return self.flatten().unsqueeze(1);
}

std::tuple<Tensor, Tensor>
histogram_with_edges(const Tensor& self, const Tensor& edges, Weight weight, bool density) {
  const auto flat = weight && weight->defined() ? weight->flatten() : Tensor();
  return {from_bin_tensors(as_points(self), edges, flat, density), edges.clone()};
}

std::tuple<Tensor, Tensor>
histogram(const Tensor& self, int64_t bins, Range range, Weight weight, bool density) {
  const auto edges = bin_edges(as_points(self), bins, range, weight, density);
  return histogram_with_edges(self, edges[0], weight, density);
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
  const auto [low, high] = Limits(x, given, 1);
  const auto bin = ((x - low) * bins / (high - low)).to(kLong).clamp_max(bins - 1);
  return count(bin, x.ge(low) & x.le(high), at::ones_like(bin), bins).to(self.scalar_type());
}

// The length of the result depends on the data, so all samples must agree on it.
Tensor bincount(const Tensor& self, const Tensor& weights, const c10::SymInt& minlength) {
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
    return counts.view({bins, samples}).t().contiguous();
  };
  return with_batch_dim(run, self, weights);
}

// The schema has int in some releases and SymInt in others.
void bincount_boxed(const c10::OperatorHandle& /*op*/, torch::jit::Stack* stack) {
  const auto args = torch::jit::pop(*stack, 3);
  const auto weights = args[1].toOptional<Tensor>().value_or(Tensor());
  stack->emplace_back(bincount(args[0].toTensor(), weights, args[2].toSymInt()));
}

} // namespace

TORCH_LIBRARY_IMPL(aten, FuncTorchBatched, m) {
  m.impl("bincount", torch::CppFunction::makeFromBoxedFunction<&bincount_boxed>());
  m.impl("histc", histc);
  m.impl("histogram.bin_ct", histogram);
  m.impl("histogram.bins_tensor", histogram_with_edges);
  m.impl("_histogramdd_bin_edges", bin_edges);
  m.impl("_histogramdd_from_bin_cts", from_bin_cts);
  m.impl("_histogramdd_from_bin_tensors", from_bin_tensors);
}

TORCH_LIBRARY_IMPL(aten, FuncTorchBatchedDecomposition, m) {
  OP_DECOMPOSE(histogramdd);
  OP_DECOMPOSE2(histogramdd, int_bins);
  OP_DECOMPOSE2(histogramdd, TensorList_bins);
}

} // namespace at::functorch
