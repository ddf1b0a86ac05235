"""The compiler pass that reduces per-sample gradients without writing them out.

NOTE [ Factored tensors ]
A linear layer's weight gradient for sample n is g[n] = Σₜ a[n, t] b[n, t]ᵀ, where `a` holds the
output's cotangents and `b` the inputs. With few positions t, `g` is far larger than its factors `a`
and `b`. Most programs only reduce it, and a reduction can be computed from the factors:

    g.square().sum((1, 2))   = einsum("nti,ntj,nsi,nsj->n", a, b, a, b)    two small Gram matrices
    torch.tensordot(c, g, 1) = einsum("n,nti,ntj->ij", c, a, b)            one matrix product

We call such a `g` a deferred product, and a tensor that is held as einsums of smaller ones a
factored tensor. Each module imports only from those above it:

    algebra        represents factored tensors, and does views, products and sums on them
    exact_products a matmul that TF32 does not round
    contraction    plans the order in which an einsum is computed, and estimates its cost
    recomputation  the operator that writes the gradients out after all, if a check fails
    cancellation   the check, made in each call, that a result from factors is accurate
    embeddings     recognises an embedding's per-sample gradients in a graph
    finiteness     follows tests such as `isnan` and `isfinite`
    analysis       follows the deferred products through a graph, up to their reductions
    pinning        keeps Inductor from rounding a half-precision gradient in two ways
    report         logs, for each weight, whether its gradients stay in factors
    rewrite        `keep_factors`, the pass itself
"""
