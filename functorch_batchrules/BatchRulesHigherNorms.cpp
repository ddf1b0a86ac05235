#include <ATen/ATen.h>
#include <ATen/OpMathType.h>
#include <ATen/functorch/BatchRulesFrontMode.h>
#include <ATen/functorch/DynamicLayer.h>
#include <ATen/native/Differentiation.h>

#include <algorithm>
#include <cmath>

// The formulas of the vector norms and of std divide, and then write into the quotient. Forward
// mode saves that quotient, so a third derivative with a backward pass outermost raises. Where
// there can be one, these front-mode kernels spell the norm out in operators of every order.

namespace at::functorch {
namespace {

bool is_jvp_running() {
  const auto& layers = getDynamicLayerStack();
  return std::any_of(
      layers.begin(), layers.end(), [](const auto& l) { return l.key() == TransformType::Jvp; });
}

// Whether three derivatives may be taken of what is made from `t`, one of them forward.
bool has_third_derivative(const Tensor& t) {
  return is_jvp_running() && t.layout() == kStrided &&
      native::transform_order(t) + native::innermost(t).requires_grad() >= 3;
}

// x to the power p. Where `is_flat` it is `value`, and all its derivatives are zero, as in eager.
Tensor power_unless(const Tensor& x, double p, const Tensor& is_flat, double value) {
  return at::where(is_flat, value, at::where(is_flat, 1, x).pow(p));
}

// size to the power p, whose slope at zero counts as zero. For 0 < p < 2 no second derivative
// exists there, and eager gives NaN. So this adds size^1.5 at the zeros: its value and its slope
// are zero, and its second derivative is NaN.
Tensor power_of_size(const Tensor& size, double p) {
  const Tensor is_zero = size.eq(0);
  const Tensor powers = power_unless(size, p, is_zero, p > 0 ? 0 : INFINITY);
  return p > 0 && p < 2 ? powers + power_unless(size, 1.5, is_zero.logical_not(), 0) : powers;
}

Tensor root(const Tensor& sum, double p) {
  return power_unless(sum, 1 / p, p > 0 ? sum.eq(0) : sum.isinf(), 0);
}

// Formulas for the other orders write into nothing that is saved.
bool is_power(double p) {
  return std::isfinite(p) && p != 0 && p != 1;
}

// The size, or 1 where it is zero or not finite. The derivatives of a root are high negative
// powers of its argument, which stay in range if the elements are first divided by this.
Tensor as_unit(const Tensor& size) {
  return at::where(size.gt(0) & size.isfinite(), size, 1);
}

Tensor spelled_out(const Tensor& x, double p, OptionalIntArrayRef dim, bool keepdim) {
  const Tensor given = x.to(toOpMathType(x.scalar_type()));
  // The largest element rules a norm of positive order, and the smallest one of negative order.
  const double ruling = x.sym_numel() == 0 ? p : std::copysign(INFINITY, p);
  const Tensor unit =
      as_unit(at::linalg_vector_norm(given.detach(), ruling, dim, /*keepdim=*/true));
  const Tensor wide = given / unit;
  const Tensor squares = at::real(wide * wide.conj());
  // An even power is smooth at zero, where abs is not.
  const Tensor powers =
      p > 0 && std::fmod(p, 2) == 0 ? squares.pow(p / 2) : power_of_size(wide.abs(), p);
  const Tensor norms = root(powers.sum(dim, keepdim), p);
  return (norms * unit.reshape_as(norms)).to(toRealValueType(x.scalar_type()));
}

// Runs the operator on detached arguments, so that bad ones raise eager's error.
void check_arguments(const c10::OperatorHandle& op, const torch::jit::Stack& stack) {
  auto arguments = torch::jit::last(stack, op.schema().arguments().size()).vec();
  arguments[0] = arguments[0].toTensor().detach();
  dynamicLayerFrontFallback(op, &arguments);
}

void replace_arguments(const c10::OperatorHandle& op, torch::jit::Stack* stack, IValue result) {
  torch::jit::drop(*stack, op.schema().arguments().size());
  stack->push_back(std::move(result));
}

// The argument with that name, or None if this overload has none.
IValue argument(const c10::OperatorHandle& op, const torch::jit::Stack& stack, const char* name) {
  const auto place = op.schema().argumentIndexWithName(name);
  return place ? torch::jit::last(stack, op.schema().arguments().size())[*place] : IValue();
}

std::vector<int64_t> dims_of(const IValue& dim) {
  return dim.isNone() ? std::vector<int64_t>() : dim.toIntVector();
}

void vector_norm(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto get = [&](const char* name) { return argument(op, *stack, name); };
  const Tensor self = get("self").toTensor();
  const Scalar order = get("ord").toScalar();
  if (!has_third_derivative(self) || order.isComplex() || !is_power(order.toDouble())) {
    return dynamicLayerFrontFallback(op, stack);
  }
  check_arguments(op, *stack);
  const Tensor x = self.to(get("dtype").toOptional<ScalarType>().value_or(self.scalar_type()));
  replace_arguments(
      op, stack, spelled_out(x, order.toDouble(), dims_of(get("dim")), get("keepdim").toBool()));
}

// The overloads of norm without `dim`, and _foreach_norm, also give a tangent of the wrong shape.
void older_norm(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto get = [&](const char* name) { return argument(op, *stack, name); };
  const auto tensors = tensors_among({get("self")});
  const auto is_ordinary = [](const Tensor& t) {
    return t.layout() == kStrided && (t.is_floating_point() || t.is_complex());
  };
  if (!is_jvp_running() || tensors.empty() ||
      !std::all_of(tensors.begin(), tensors.end(), is_ordinary)) {
    return dynamicLayerFrontFallback(op, stack);
  }
  const bool is_list = get("self").isTensorList();
  const Scalar order = get(is_list ? "ord" : "p").toOptional<Scalar>().value_or(2);
  const auto norms = c10::fmap(tensors, [&](const Tensor& t) {
    // The formula would leave the tangent in the input's type. A narrower `dtype` still raises.
    const auto dtype = get("dtype").toOptional<ScalarType>();
    const bool widens = dtype && isComplexType(*dtype) == t.is_complex();
    return at::linalg_vector_norm(
        widens ? t.to(promoteTypes(t.scalar_type(), *dtype)) : t, order, dims_of(get("dim")),
        get("keepdim").toOptional<bool>().value_or(false), dtype);
  });
  replace_arguments(op, stack, is_list ? IValue(norms) : IValue(norms[0]));
}

// dist(self, other, p) and hypot(self, other).
void of_two_tensors(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto get = [&](const char* name) { return argument(op, *stack, name); };
  const Tensor a = get("self").toTensor(), b = get("other").toTensor();
  if (!has_third_derivative(a) && !has_third_derivative(b)) {
    return dynamicLayerFrontFallback(op, stack);
  }
  if (!get("p").isNone()) {
    return replace_arguments(op, stack, at::linalg_vector_norm(a - b, get("p").toScalar()));
  }
  // hypot's formula divides an absent tangent, and the quotient cannot be given a tangent of its
  // own. After `where` both operands have one.
  const Tensor always = at::ones({}, a.options().dtype(kBool));
  torch::jit::drop(*stack, 2);
  torch::jit::push(*stack, at::where(always, a, b), at::where(always, b, a));
  dynamicLayerFrontFallback(op, stack);
}

void renorm(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto get = [&](const char* name) { return argument(op, *stack, name); };
  const Tensor self = get("self").toTensor();
  if (!has_third_derivative(self)) {
    return dynamicLayerFrontFallback(op, stack);
  }
  check_arguments(op, *stack);
  std::vector<int64_t> others;
  for (const auto dim : c10::irange(self.dim())) {
    if (dim != c10::maybe_wrap_dim(get("dim").toInt(), self.dim())) {
      others.push_back(dim);
    }
  }
  const Scalar most = get("maxnorm").toScalar();
  const Tensor norms = at::linalg_vector_norm(self, get("p").toScalar(), others, /*keepdim=*/true);
  // The small number is that of eager's kernel.
  replace_arguments(op, stack, at::where(norms > most, self * (most / (norms + 1e-7)), self));
}

// std and std_mean.
void deviation(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto get = [&](const char* name) { return argument(op, *stack, name); };
  const Tensor self = get("self").toTensor();
  if (!has_third_derivative(self)) {
    return dynamicLayerFrontFallback(op, stack);
  }
  const auto dims = dims_of(get("dim"));
  const auto over = dims.empty() ? OptionalIntArrayRef() : OptionalIntArrayRef(dims);
  const auto correction = get("correction").toOptional<Scalar>();
  const Tensor wide = self.to(toOpMathType(self.scalar_type()));
  const Tensor size = at::std(wide.detach(), over, correction, /*keepdim=*/true);
  // Dividing by a power of two is exact, so the differences from a large mean keep their digits.
  const Tensor kept_unit = as_unit(size.log2().floor().exp2());
  const auto [variance, mean] =
      at::var_mean(wide / kept_unit, over, correction, get("keepdim").toBool());
  const Tensor unit = kept_unit.reshape_as(mean);
  replace_arguments(op, stack, (root(variance, 2) * unit).to(toRealValueType(self.scalar_type())));
  if (op.schema().returns().size() == 2) {
    stack->emplace_back((mean * unit).to(self.scalar_type()));
  }
}

// These overloads expand into those above, below the front of the stack.
void expanded_at_the_front(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto tensors = tensors_among(torch::jit::last(*stack, op.schema().arguments().size()));
  const bool is_needed = std::any_of(tensors.begin(), tensors.end(), has_third_derivative);
  is_needed ? run_composite(op, stack) : dynamicLayerFrontFallback(op, stack);
}

} // namespace

TORCH_LIBRARY_IMPL(aten, FuncTorchDynamicLayerFrontMode, m) {
  const auto row = [&](std::initializer_list<const char*> operators, BoxedRule kernel) {
    for (const char* name : operators) {
      m.impl(name, as_kernel(with_autocast(kernel, Autocast::Parts)));
    }
  };
  row({"linalg_vector_norm"}, vector_norm);
  row({"_foreach_norm.Scalar", "norm.Scalar", "norm.ScalarOpt_dim", "norm.ScalarOpt_dim_dtype",
       "norm.ScalarOpt_dtype"},
      older_norm);
  row({"dist", "hypot"}, of_two_tensors);
  row({"renorm"}, renorm);
  row({"std.correction", "std_mean.correction"}, deviation);
  row({"cosine_embedding_loss", "cosine_similarity", "frobenius_norm.dim", "norm_except_dim",
       "pairwise_distance", "std", "std.dim", "std_mean", "std_mean.dim", "triplet_margin_loss"},
      expanded_at_the_front);
}

} // namespace at::functorch
