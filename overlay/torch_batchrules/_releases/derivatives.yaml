# Entries for newer releases than the pin; needs_entry in __init__.py says for which. Each takes the
# place of ours in derivatives/derivatives.yaml.

# Under the same schema, it now saves the factors of A, and never those of its transpose.
- name: _linalg_solve_ex(Tensor A, Tensor B, *, bool left=True, bool check_errors=False) -> (Tensor result, Tensor LU, Tensor pivots, Tensor info)
  A, B: "solve_vjp({A, LU, pivots, false}, grad, result, left, grad_input_mask)"
  result: "solve_jvp({A_p, LU, pivots, false}, A_t, B_t, result, left)"

# It is composite in the pin.
- name: ldexp.Tensor(Tensor self, Tensor other) -> Tensor
  self: grad * power_of_two(other, grad).conj()
  result: ldexp_tangent(other_p, self_t, other_t, result)
