"""Finds which entries of a Jacobian can be nonzero, and computes only those.

NOTE [ Sparse Jacobians ]
Columns that share no row can be added up and computed in one jvp, and rows that share no column in
one vjp. So a Jacobian costs one product for each colour of its pattern (Curtis, Powell and Reid,
1974). A call takes these steps:

1. The function runs once, under vjp. All later steps use only its pullback.
2. A probe pulls back one cotangent, and `tapes` records the ATen calls that carry it.
3. If that tape is new, `patterns` follows it with `rules`, to find the results on which each
   argument's element depends. `colouring` and `planning` then make a plan for that pattern.
4. `plans` takes the plan's products, and gathers the entries from them. A jvp is the transpose of
   the pullback.

So the matrix is that of plain autograd in either mode, and custom Functions, hooks, no_grad and
`padding_idx` need no rules. No call trusts an earlier one: only equal tapes share a plan.

`finding` joins the steps in eager, and `compiling` under Dynamo. `replays` is eager's fast path,
and `entrywise` is a pass that speeds up the graphs of those two.
"""
