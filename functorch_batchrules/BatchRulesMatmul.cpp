#include <ATen/functorch/BatchRulesHelperBatchDim.h>
#include <ATen/native/Differentiation.h>

// A shared matrix should meet all samples in one large product, and should not be copied for each.

namespace at::functorch {
namespace {

// With fewer rows than this, a product per sample wastes more than a copy of the rows would.
constexpr int64_t kFewRows = 16;

void check_ranks(const char* name, const Tensor& a, const Tensor& b, int64_t rank) {
  TORCH_CHECK(
      a.dim() == rank && b.dim() == rank, "Shape mismatch: Got incorrect dims for ", name,
      "(a, b). a has dim ", a.dim(), " and b has dim ", b.dim(), " but expected them to have dim ",
      rank, " and dim ", rank);
}

// A product for each sample copies nothing, but its backward gives each a gradient of the shared
// matrix. Joining the samples copies the mapped operand, or the result, of `others` elements.
bool must_join(const Tensor& shared, const c10::SymInt& others) {
  return shared.layout() != kStrided || shared.requires_grad() || shared.sym_numel() > others;
}

// `rows` is [samples, m, k], and `shared` [k, n].
Tensor times_shared(const Tensor& rows, const Tensor& shared) {
  const auto samples = rows.sym_size(0), m = rows.sym_size(1);
  if (m < kFewRows || rows.sym_stride(0) == m * rows.sym_stride(1) ||
      must_join(shared, m * (shared.sym_size(0) + shared.sym_size(1)))) {
    return rows.flatten(0, 1).mm(shared).unflatten_symint(0, {samples, m});
  }
  return rows.bmm(shared.expand_symint({samples, -1, -1}));
}

Tensor mm(const Tensor& a, const Tensor& b) {
  check_ranks("mm", a, b, 2);
  TORCH_CHECK(
      a.sym_size(1) == b.sym_size(0), "mat1 and mat2 shapes cannot be multiplied (", a.sym_size(0),
      "x", a.sym_size(1), " and ", b.sym_size(0), "x", b.sym_size(1), ")");
  if (!is_mapped(b)) {
    return with_batch_dim([&](const Tensor& rows) { return times_shared(rows, b); }, a);
  }
  const auto n = b.sym_size(1);
  if (!is_mapped(a) && n == 1 && a.layout() == kStrided) {
    return with_batch_dim([&](const Tensor& v) { return v.squeeze(2).mm(a.t()).unsqueeze(2); }, b);
  }
  if (!is_mapped(a) && must_join(a, n * (a.sym_size(0) + a.sym_size(1)))) {
    const auto run = [&](const Tensor& columns) {
      return a.mm(columns.transpose(0, 1).flatten(1))
          .unflatten_symint(1, {columns.sym_size(0), n})
          .transpose(0, 1)
          .contiguous();
    };
    return with_batch_dim(run, b);
  }
  return with_batch_dim([](const Tensor& x, const Tensor& y) { return x.bmm(y); }, a, b);
}

// `rows` is [samples, G, m, k], and `shared` [G, k, n].
Tensor times_shared_stack(const Tensor& rows, const Tensor& shared) {
  return rows.transpose(0, 1)
      .flatten(1, 2)
      .bmm(shared)
      .unflatten_symint(1, {rows.sym_size(0), rows.sym_size(2)})
      .transpose(0, 1);
}

Tensor bmm(const Tensor& a, const Tensor& b) {
  check_ranks("bmm", a, b, 3);
  const auto m = a.sym_size(1), k = a.sym_size(2), n = b.sym_size(2);
  TORCH_CHECK(
      a.sym_size(0) == b.sym_size(0) && k == b.sym_size(1),
      "Expected size for first two dimensions of batch2 tensor to be: [", a.sym_size(0), ", ", k,
      "] but got: [", b.sym_size(0), ", ", b.sym_size(1), "].");
  // A copy would no longer be known to be zero.
  if (native::is_absent_tangent(a) || native::is_absent_tangent(b)) {
    const auto zeros = [&](const Tensor& x, const Tensor& /*y*/) {
      return at::zeros_symint({x.sym_size(0), x.sym_size(1), m, n}, x.options());
    };
    return with_batch_dim(zeros, a, b);
  }
  // Joining the samples copies the mapped operand and the result, instead of the shared operand.
  if (is_mapped(a) && !is_mapped(b) && m * (k + n) < k * n) {
    return with_batch_dim(
        [&](const Tensor& x) { return times_shared_stack(x, b).contiguous(); }, a);
  }
  if (is_mapped(b) && !is_mapped(a) && n * (k + m) < k * m) {
    const auto run = [&](const Tensor& y) {
      return times_shared_stack(y.mT(), a.mT()).mT().contiguous();
    };
    return with_batch_dim(run, b);
  }
  return with_folded([](const Tensor& x, const Tensor& y) { return x.bmm(y); }, a, b);
}

} // namespace

TORCH_LIBRARY_IMPL(aten, FuncTorchBatched, m) {
  m.impl("mm", like_eager(mm));
  m.impl("bmm", like_eager(bmm));
}

} // namespace at::functorch
