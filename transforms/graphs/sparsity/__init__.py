"""Finds which entries of a Jacobian can be nonzero, and computes only those.

NOTE [ Sparse Jacobians ]
Columns that share no row can be added up and computed in one jvp, and rows that share no column in
one vjp. So a Jacobian costs one product for each colour of its pattern (Curtis, Powell and Reid,
1974). The modules, in the order of their work:

- `plans` computes those products for a given colouring, and gathers the entries from them.
- `tapes` records the ATen calls that carry the tangents or cotangents of such a computation.
- `patterns` follows a tape with `rules`, to find the inputs on which each element depends.
- `colouring` chooses forward mode, reverse mode or both, and colours the pattern.
- `finding` joins these in eager, and `compiling` under Dynamo. `replays` is eager's fast path.
- `entrywise` is a pass that speeds up the graphs of the last two.

The pattern is that of the derivative's own calls, and not of the function's. So it is right for a
custom Function, `detach` and a gradient inside the function, with no rule for any of them.

Eager trusts no earlier call. It computes with the last plan, and returns the result only if the
tape of that very computation has the plan's pattern. Otherwise it computes again with a new plan.
"""
