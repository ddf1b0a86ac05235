"""Compares sparse Jacobians and their patterns with dense plain autograd."""

import torch
import torch.nn.functional as F

from helpers.oracles import assert_close


def dense_jacobian(f, x):
    """The matrix of the result's elements by the argument's, from plain autograd."""

    def part(take):
        jacobian = torch.autograd.functional.jacobian(lambda x: take(f(x)), x)
        return jacobian.reshape(y.numel(), x.numel())

    y = f(x.clone())
    return (
        torch.complex(part(torch.real), part(torch.imag)) if y.is_complex() else part(lambda y: y)
    )


def dense_hessian(f, x):
    return torch.autograd.functional.hessian(f, x).reshape(x.numel(), x.numel())


def entries_of(matrix):
    """A dense mask of the entries that a CSR matrix stores, zeros among them."""
    ones = torch.ones(matrix.values().shape)
    parts = matrix.crow_indices(), matrix.col_indices(), ones, matrix.shape
    return torch.sparse_csr_tensor(*parts, check_invariants=True).to_dense().bool()


def check(matrix, want, tol=1e-9):
    assert_close(matrix.to_dense(), want, tol)
    assert not (want.ne(0) & ~entries_of(matrix)).any()


def chain(x):
    """Its Jacobian is tridiagonal."""
    padded = F.pad(x, (1, 1))
    return padded[:-2].sin() * padded[2:].cos() + padded[2:] + x.exp()


def _stencil(x):
    u = x.view(4, 6)
    return u * u + sum(u.roll(by, dim) for by in (1, -1) for dim in (0, 1))


def _filled(x):
    r = torch.zeros(24)
    r[1:-1] = x[2:] - 2 * x[1:-1].exp() + x[:-2]
    r[0], r[-1] = x[0], x[-1]
    r[::2] *= x[1::2]
    return r


_CAMERAS, _POINTS = torch.tensor([[0, 0, 1, 1, 1], [0, 3, 1, 2, 3]])
_EDGES = torch.tensor([[0, 1, 2, 7, 7], [1, 2, 5, 0, 3]])


def _bundle(x):
    cameras, points = x[:12].view(2, 6)[_CAMERAS], x[12:].view(4, 3)[_POINTS]
    seen = points + torch.linalg.cross(cameras[:, :3], points) + cameras[:, 3:]
    return seen / seen.norm(dim=1, keepdim=True)


def _assembled(x):
    nodes = x.view(8, 3)
    flux = (nodes[_EDGES[0]] - nodes[_EDGES[1]]).tanh()
    return torch.zeros(8, 3).index_add(0, _EDGES[0], flux).index_put((_EDGES[1],), -flux, True)


def _kernel(*shape):
    return torch.arange(1.0, torch.Size(shape).numel() + 1).view(shape).sin()


#: Functions of 24 numbers. At a random point, every entry of their pattern is nonzero.
PROGRAMS = {
    "chain": chain,
    "stencil": _stencil,
    "filled": _filled,
    "gather": _bundle,
    "assembly": _assembled,
    "arrow": lambda x: torch.cat([x.sin() * x[0], x.square().sum()[None]]),
    "convolution": lambda x: F.conv2d(x.view(2, 3, 4), _kernel(4, 1, 2, 3), None, (1, 2), 1, 1, 2),
    "transposed": lambda x: F.conv_transpose1d(x.view(1, 2, 12), _kernel(2, 1, 3), stride=2),
    "pool": lambda x: F.avg_pool2d(F.pad(x.view(1, 4, 6), (1, 1, 1, 1), "reflect"), 2).sin(),
    "layer for each row": lambda x: (x.view(8, 3) @ _kernel(3, 5)).tanh().softmax(1),
    "solves": lambda x: torch.linalg.solve(x[:16].view(4, 2, 2), x[16:].view(4, 2)),
    "distances": lambda x: torch.cdist(x.view(8, 3), _kernel(2, 3)),
    "losses": lambda x: F.cross_entropy(x.view(6, 4), torch.arange(6) % 4, reduction="none"),
    "samples": lambda x: F.grid_sample(
        _kernel(1, 2, 5, 5), x.view(1, 3, 4, 2).tanh(), align_corners=True
    ),
    "complex": lambda x: torch.fft.fft((1j * x).exp().view(6, 4)),
    "wide": lambda x: (1j * x).exp().view(2, 12).sum(1),
    "masked": lambda x: torch.where(torch.eye(24).roll(1, 0) > 0, x[:, None] * x, 0).sum(1),
}
