"""The forward Laplacian, which `api.laplacians` offers to users.

NOTE [ Forward Laplacian ]
The function runs once, inside a vjp's level. So branches, in-place writes, random numbers, no_grad,
custom Functions and inner transforms behave as under `grad`, and nothing about the function is kept
between calls. The autograd graph of that level is then read from the arguments to the results. Each
tensor y in it gets a *jet*: its Jacobian J in the arguments, and its Laplacian L. For y = f(x),

    J_y = f'(x) J_x        L_y = f'(x) L_x + sum over inputs d of f''(x)[J_x[d], J_x[d]]

(Li et al., "A computational framework for neural network-based variational Monte Carlo with Forward
Laplacian", 2024). The jets are computed with ordinary operators from the tensors that the nodes
have saved, so outer transforms can map and differentiate them, and a compiler can trace them.

An *input* is one element of an argument. A Jacobian has a leading dimension of *slots*, and a table
tells which input each slot stands for at each element. An element that depends on three inputs
needs three slots. The tables follow from shapes and indices, never from floating point values.

`walk` visits the nodes, and `steps` describes one to a rule. The rules are in `elementwise`,
`movement`, `products`, `recomputed` and `reductions`. A node without a rule gets the one of
`generic`, which needs nothing but the node's own backward. `jets` has the algebra, and `tables` the
bookkeeping of slots.
"""
