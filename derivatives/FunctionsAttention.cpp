#include <torch/csrc/autograd/FunctionsAttention.h>

#include <ATen/ATen.h>
#include <ATen/OpMathType.h>

namespace torch::autograd::generated::details {

using at::Tensor;

// O = P V, with P = softmax(S) and S = scale Q K^T + mask. The fused kernels keep only O and a
// logsumexp without a derivative, so everything here recomputes P from the inputs.

namespace {

// What stands at a masked place has no part in anything, and need not be finite.
Tensor unmasked(const Tensor& P, const Tensor& x) {
  return at::where(P.eq(0), 0, x);
}

// Softmax's Jacobian is symmetric, so this serves both modes.
Tensor through_softmax(const Tensor& P, const Tensor& x, int64_t dim = -1) {
  const auto seen = unmasked(P, x);
  return P * (seen - (P * seen).sum(dim, /*keepdim=*/true));
}

// A traced graph holds for one number and width of heads.
int64_t fixed_size(const Tensor& t, int64_t dim) {
  return t.sym_size(dim).guard_int(__FILE__, __LINE__);
}

class Attention {
 public:
  explicit Attention(const AttentionCall& call)
      : given_(call.inputs),
        type_(at::toOpMathType(given_.query.scalar_type())),
        scale_(
            call.scale.value_or(1 / std::sqrt(static_cast<double>(fixed_size(given_.query, -1))))),
        x_(widened(given_)) {
    TORCH_CHECK_NOT_IMPLEMENTED(
        call.dropout_p == 0,
        "Fused attention with dropout has only a first derivative, in reverse mode. Run it under "
        "torch.nn.attention.sdpa_kernel(SDPBackend.MATH).");
    auto S = x_.query.matmul(x_.key.mT()) * scale_;
    S = x_.mask.defined() ? S + x_.mask : S;
    if (call.is_causal) {
      const auto all = at::ones_symint(S.sym_sizes().slice(2), S.options().dtype(at::kBool));
      const auto first_unseen = call.ends_aligned ? fixed_size(S, -1) - fixed_size(S, -2) + 1 : 1;
      S = S.masked_fill(all.triu(first_unseen), -INFINITY);
    }
    const auto blind = S.isneginf().all(-1, /*keepdim=*/true);
    P_ = S.masked_fill(blind, 0).softmax(-1).masked_fill(blind, 0);
  }

  Tensor output_tangent(const AttentionInputs& tangents) const {
    const auto t = widened(tangents);
    return (weights_tangent(t).matmul(x_.value) + P_.matmul(t.value)).to(given_.query.dtype());
  }

  Tensor scores_gradient(const Tensor& grad) const {
    return for_mask(through_softmax(P_, grad.to(type_).matmul(x_.value.mT())));
  }

  // With G for the gradient of O: that of P is R = G V^T, and that of S is P (R - sum(P R)).
  AttentionInputs gradient_tangents(
      const Tensor& grad,
      const Tensor& grad_t,
      const AttentionInputs& tangents) const {
    const auto t = widened(tangents);
    const auto G = grad.to(type_), dG = grad_t.to(type_);
    const auto dP = weights_tangent(t);
    const auto R = unmasked(P_, G.matmul(x_.value.mT()));
    const auto dR = dG.matmul(x_.value.mT()) + G.matmul(t.value.mT());
    const auto centred = R - (P_ * R).sum(-1, true);
    const auto gS = P_ * centred;
    const auto dgS = dP * centred - P_ * (dP * R).sum(-1, true) + through_softmax(P_, dR);
    return {
        ((dgS.matmul(x_.key) + gS.matmul(t.key)) * scale_).to(given_.query.dtype()),
        by_group((dgS.mT().matmul(x_.query) + gS.mT().matmul(t.query)) * scale_),
        by_group(dP.mT().matmul(G) + P_.mT().matmul(dG)), for_mask(dgS)};
  }

 private:
  int64_t group_size() const {
    return fixed_size(given_.query, 1) / std::max<int64_t>(fixed_size(given_.key, 1), 1);
  }

  // In the type for arithmetic, and with a key and a value for every head.
  AttentionInputs widened(const AttentionInputs& x) const {
    const auto by_head = [&](const Tensor& t) {
      return group_size() > 1 ? t.to(type_).repeat_interleave(group_size(), 1) : t.to(type_);
    };
    // cuDNN takes a mask of three dimensions to have none for the heads.
    const auto mask = x.mask.defined() && x.mask.dim() == 3 ? x.mask.unsqueeze(1) : x.mask;
    return {x.query.to(type_), by_head(x.key), by_head(x.value), mask};
  }

  // Autograd sums it over the other dimensions along which the mask is broadcast.
  Tensor for_mask(const Tensor& t) const {
    return !given_.mask.defined() ? Tensor() : given_.mask.dim() == 3 ? t.sum(1) : t;
  }

  Tensor by_group(const Tensor& t) const {
    const auto summed = group_size() > 1 ? t.unflatten(1, {-1, group_size()}).sum(2) : t;
    return summed.to(given_.key.dtype());
  }

  Tensor weights_tangent(const AttentionInputs& t) const {
    const auto dS = (t.query.matmul(x_.key.mT()) + x_.query.matmul(t.key.mT())) * scale_;
    return through_softmax(P_, t.mask.defined() ? dS + t.mask : dS);
  }

  const AttentionInputs& given_;
  at::ScalarType type_;
  double scale_;
  AttentionInputs x_;
  Tensor P_;
};

} // namespace

Tensor attention_jvp(const AttentionCall& call, const AttentionInputs& tangents) {
  return Attention(call).output_tangent(tangents);
}

Tensor attention_mask_vjp(const AttentionCall& call, const Tensor& grad) {
  return Attention(call).scores_gradient(grad);
}

std::tuple<Tensor, Tensor, Tensor> attention_backward_jvp(
    const AttentionCall& call,
    const Tensor& grad_out,
    const Tensor& grad_out_t,
    const AttentionInputs& tangents) {
  const auto t = Attention(call).gradient_tangents(grad_out, grad_out_t, tangents);
  return {t.query, t.key, t.value};
}

std::tuple<Tensor, Tensor, Tensor, Tensor> biased_attention_backward_jvp(
    const AttentionCall& call,
    const Tensor& grad_out,
    const Tensor& grad_out_t,
    const AttentionInputs& tangents) {
  const auto t = Attention(call).gradient_tangents(grad_out, grad_out_t, tangents);
  return {t.query, t.key, t.value, t.mask.defined() ? t.mask.to(call.inputs.mask.dtype()) : t.mask};
}

// The backward is the gradient of <grad_out, O>, whose Hessian is symmetric.
std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor>
attention_backward_vjp(const AttentionCall& call, const Tensor& grad_out, at::TensorList grads) {
  const auto& x = call.inputs;
  const auto or_zero = [](const Tensor& g, const Tensor& like) {
    return g.defined() ? g : at::zeros_like(like);
  };
  const AttentionInputs u{
      or_zero(grads[0], x.query), or_zero(grads[1], x.key), or_zero(grads[2], x.value),
      grads.size() > 3 ? grads[3] : Tensor()};
  const Attention attention(call);
  const auto h = attention.gradient_tangents(grad_out, at::zeros_like(grad_out), u);
  return {attention.output_tangent(u), h.query, h.key, h.value, h.mask};
}

std::tuple<Tensor, Tensor, Tensor, Tensor> unbiased_attention_backward_vjp(
    const AttentionCall& call,
    const Tensor& grad_out,
    at::TensorList grads) {
  const auto [out, query, key, value, mask] = attention_backward_vjp(call, grad_out, grads);
  return {out, query, key, value};
}

Tensor safe_softmax_jvp(const Tensor& result, const Tensor& self_t, int64_t dim) {
  return through_softmax(result, self_t.to(result.scalar_type()), dim);
}

} // namespace torch::autograd::generated::details
