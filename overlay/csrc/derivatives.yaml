# Entries for the overlay alone, in the form of derivatives/derivatives.yaml. Each applies only where
# the running torch has one.

# Stand-ins for the series' edits to FunctionsManual.cpp.

- name: cholesky_solve(Tensor self, Tensor input2, bool upper=False) -> Tensor
  result: cholesky_solution_tangent(result, input2_p, input2_t, self_t, upper)

- name: gelu_backward(Tensor grad_output, Tensor self, *, str approximate='none') -> Tensor
  self: "may_be_differentiated() ? grad * grad_output * gelu_curvature(self, approximate) : stock"
  result: gelu_backward(grad_output_t, self_p, approximate) + self_t * grad_output_p * gelu_curvature(self_p, approximate)

- name: index_reduce(Tensor self, int dim, Tensor index, Tensor source, str reduce, *, bool include_self=True) -> Tensor
  self, source: "is_extreme(reduce) ? indexed_extreme_vjp(grad, self, dim, index, source, include_self, result) : stock"

- name: logit(Tensor self, float? eps=None) -> Tensor
  self: logit_vjp(grad, self, eps)

- name: mish(Tensor self) -> Tensor
  self: mish_vjp(grad, self)

- name: pow.Scalar(Scalar self, Tensor exponent) -> Tensor
  exponent: "may_be_differentiated() ? power_of_number_vjp(grad, self, exponent, result) : stock"

# Operators that are composite in the pin.

- name: ldexp.Tensor(Tensor self, Tensor other) -> Tensor
  self: grad * power_of_two(other, grad).conj()
  result: ldexp_tangent(other_p, self_t, other_t, result)
