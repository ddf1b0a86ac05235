#include <torch/csrc/autograd/FunctionsAttention.h>

#include <ATen/ATen.h>
#include <ATen/OpMathType.h>

namespace torch::autograd::generated::details {

using at::Tensor;

// O = P V, with P = softmax(S) and S = scale Q K^T + mask. The fused kernels keep only O and a
// logsumexp without a derivative, so everything here recomputes P from the inputs.

namespace {

// Zeroes x where the attention weight is zero, since x may be infinite or NaN at a masked score.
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
  // `skipped`: how many more keys than usual the first query may see under a causal mask.
  explicit Attention(const AttentionCall& call, int64_t skipped = 0)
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
      S = S.masked_fill(all.triu(first_unseen + skipped), -INFINITY);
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

// The queries are taken a block at a time, so that memory grows with the length and not its square.
class Blocks {
 public:
  explicit Blocks(const AttentionCall& call) : call_(call) {
    const auto& x = call.inputs;
    const auto scores =
        (x.query.sym_numel() / x.query.sym_size(-1).max(1) * x.key.sym_size(-2)).maybe_as_int();
    const int64_t most = x.query.is_cpu() ? kScoresOnCpu : kScoresOnAccelerator;
    if (scores > most) {
      length_ = x.query.size(-2);
      rows_ = std::max(kFewestRows, most / (*scores / length_));
    }
  }

  Tensor output_tangent(const AttentionInputs& tangents) const {
    if (length_ <= rows_) {
      return Attention(call_).output_tangent(tangents);
    }
    std::vector<Tensor> parts;
    each([&](const Attention& block, const auto& cut) {
      parts.push_back(block.output_tangent(of_block(tangents, cut)));
    });
    return at::cat(parts, -2).to(call_.inputs.query.dtype());
  }

  AttentionInputs gradient_tangents(
      const Tensor& grad,
      const Tensor& grad_t,
      const AttentionInputs& tangents,
      bool with_mask) const {
    if (length_ <= rows_) {
      return Attention(call_).gradient_tangents(grad, grad_t, tangents);
    }
    std::vector<Tensor> queries, masks;
    Tensor key, value;
    each([&](const Attention& block, const auto& cut) {
      const auto t = block.gradient_tangents(cut(grad), cut(grad_t), of_block(tangents, cut));
      queries.push_back(t.query);
      key = key.defined() ? key + t.key : t.key;
      value = value.defined() ? value + t.value : t.value;
      if (with_mask && t.mask.defined()) {
        masks.push_back(t.mask);
      }
    });
    const auto type = call_.inputs.query.dtype();
    return {
        at::cat(queries, -2).to(type), key.to(type), value.to(type),
        masks.empty() ? Tensor() : at::cat(masks, -2)};
  }

 private:
  static constexpr int64_t kScoresOnCpu = 1 << 20, kScoresOnAccelerator = 1 << 25, kFewestRows = 32;

  template <typename Cut>
  static AttentionInputs of_block(const AttentionInputs& x, const Cut& cut) {
    return {cut(x.query), x.key, x.value, cut(x.mask)};
  }

  template <typename Visit>
  void each(const Visit& visit) const {
    const auto& x = call_.inputs;
    const auto type = at::toOpMathType(x.query.scalar_type());
    const AttentionInputs wide{x.query.to(type), x.key.to(type), x.value.to(type), x.mask};
    const int64_t ahead = call_.ends_aligned ? x.key.size(-2) - length_ : 0;
    for (int64_t start = 0; start < length_; start += rows_) {
      const auto cut = [&](const Tensor& t) {
        return t.defined() && t.dim() > 1 && t.size(-2) > 1 ? t.slice(-2, start, start + rows_) : t;
      };
      const AttentionCall block{of_block(wide, cut), call_.is_causal, call_.scale, call_.dropout_p};
      visit(Attention(block, start + ahead), cut);
    }
  }

  const AttentionCall& call_;
  int64_t length_ = 0, rows_ = 0;
};

} // namespace

Tensor attention_jvp(const AttentionCall& call, const AttentionInputs& tangents) {
  return Blocks(call).output_tangent(tangents);
}

Tensor attention_mask_vjp(const AttentionCall& call, const Tensor& grad) {
  return Attention(call).scores_gradient(grad);
}

std::tuple<Tensor, Tensor, Tensor> attention_backward_jvp(
    const AttentionCall& call,
    const Tensor& grad_out,
    const Tensor& grad_out_t,
    const AttentionInputs& tangents) {
  const auto t = Blocks(call).gradient_tangents(grad_out, grad_out_t, tangents, false);
  return {t.query, t.key, t.value};
}

std::tuple<Tensor, Tensor, Tensor, Tensor> biased_attention_backward_jvp(
    const AttentionCall& call,
    const Tensor& grad_out,
    const Tensor& grad_out_t,
    const AttentionInputs& tangents) {
  const auto t = Blocks(call).gradient_tangents(grad_out, grad_out_t, tangents, true);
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
  const Blocks attention(call);
  const auto h = attention.gradient_tangents(grad_out, at::zeros_like(grad_out), u, true);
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
