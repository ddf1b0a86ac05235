"""The Laplacian by dense plain autograd, and a comparison of both functions with it."""

import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves, tree_map

from torch_batchrules import laplacian, laplacian_grad_and_value


def _gradient(y, xs):
    if not y.requires_grad:
        return torch.cat([torch.zeros_like(x).flatten() for x in xs])
    found = torch.autograd.grad(y, xs, create_graph=True, materialize_grads=True)
    return torch.cat([g.flatten() for g in found])


def _of_number(y, xs):
    """The Laplacian and the flat gradient."""
    gradient = _gradient(y, xs)
    return sum((_gradient(g, xs)[i] for i, g in enumerate(gradient)), 0 * y.detach()), gradient


def _leaves(xs):
    return [x if x.requires_grad else x.clone().requires_grad_() for x in xs]


def dense_laplacian(f):
    """Returns the differentiable Laplacian of each element of the result, in all arguments."""

    def run(*xs):
        xs = _leaves(xs)

        def of_tensor(y):
            if y.is_complex():
                return torch.complex(of_tensor(y.real), of_tensor(y.imag))
            return torch.stack([_of_number(e, xs)[0].to(y) for e in y.flatten()]).view(y.shape)

        return tree_map(of_tensor, f(*xs))

    return run


def expected(f, xs):
    """Returns random weights, and the Laplacian and the gradient of the results' weighted sum."""
    xs = _leaves(xs)
    ys = tree_leaves(f(*xs))
    generator = torch.Generator().manual_seed(1)
    weights = [torch.randn(y.shape, dtype=y.dtype, generator=generator) for y in ys]
    total = sum((w * y).sum().real for w, y in zip(weights, ys, strict=True))
    return weights, *(t.detach() for t in _of_number(total, xs))


def check(f, *xs, want=None, tolerance=1e-7, transform=lambda f: f):
    """Compares both functions with plain autograd, along one random combination of the results."""
    weights, trace, gradient = want or expected(f, xs)
    argnums = tuple(range(len(xs)))
    options = {"rtol": tolerance, "atol": tolerance, "check_dtype": False}

    def weighted(w, y):
        return torch.tensordot(w, y, w.dim()).real

    def check_trace(found):
        pairs = [*zip(weights, tree_leaves(found), strict=True)]
        assert all((w.shape, w.dtype) == (y.shape, y.dtype) for w, y in pairs)
        assert_close(sum(weighted(w, y) for w, y in pairs), trace, **options)

    check_trace(transform(laplacian(f, argnums))(*xs))
    found, rows, _ = transform(laplacian_grad_and_value(f, argnums))(*xs)
    check_trace(found)
    rows = iter(tree_leaves(rows))
    parts = [torch.cat([weighted(w, next(rows)).flatten() for _ in xs]) for w in weights]
    assert_close(sum(parts), gradient, **options)
