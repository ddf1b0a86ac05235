"""Sparse Jacobians and Hessians, beside asdex under jax.jit."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import torch_batchrules

from .timing import OURS, Case, Job, Options

#: Takes `torch` or `jax.numpy`, and gives the function written with it.
Program = Callable[[Any], Callable[..., Any]]

_GRID_WIDTH = 32
_CAMERAS, _VIEWS_OF_A_POINT = 16, 4


def _reaction_and_diffusion(np: Any) -> Callable[..., Any]:
    """Returns the right-hand side of the Brusselator, for two species on a periodic grid."""

    def diffusion(field: Any) -> Any:
        around = [np.roll(field, step, axis) for axis in (0, 1) for step in (-1, 1)]
        return 10 * (sum(around) - 4 * field)

    def rates(state: Any) -> Any:
        u, v = state.reshape(2, -1, _GRID_WIDTH)
        reaction = u * u * v
        both = 1 + reaction - 4.4 * u + diffusion(u), 3.4 * u - reaction + diffusion(v)
        return np.stack(both).reshape(-1)

    return rates


def _reprojection(cameras: Tensor, points: Tensor) -> Program:
    """Returns where each camera sees each of its points, after a small rotation and a shift."""

    def program(np: Any) -> Callable[..., Any]:
        by, of = (np.asarray(index.numpy()) for index in (cameras, points))

        def pixels(unknowns: Any) -> Any:
            poses = unknowns[: 6 * _CAMERAS].reshape(-1, 6)[by]
            places = unknowns[6 * _CAMERAS :].reshape(-1, 3)[of]
            seen = places + np.linalg.cross(poses[:, :3], places) + poses[:, 3:]
            return (seen[:, :2] / (seen[:, 2:] + 10)).reshape(-1)

        return pixels

    return program


def _rosenbrock(np: Any) -> Callable[..., Any]:
    return lambda x: np.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)


def _job(options: Options, kind: str, program: Program, x: Tensor) -> Job:
    """`kind` is "jacobian" or "hessian"."""
    import asdex
    import jax

    ours = options.compiled(getattr(torch_batchrules, f"sparse_{kind}")(program(torch)))
    point = jax.numpy.asarray(x.numpy())
    theirs = jax.jit(getattr(asdex, kind)(program(jax.numpy), point))

    # The matrices are compared by a product, since a large one could not be written out.
    v = torch.randn_like(x)
    plain: Callable[..., Any] = (
        torch.autograd.functional.jvp if kind == "jacobian" else torch.autograd.functional.hvp
    )
    return Job(
        {OURS: lambda: ours(x), "asdex": lambda: jax.block_until_ready(theirs(point))},
        want=plain(program(torch), x, v)[1],
        checked={OURS: lambda: ours(x) @ v, "asdex": lambda: theirs(point) @ v.numpy()},
    )


def _stencil(options: Options) -> Job:
    return _job(options, "jacobian", _reaction_and_diffusion, torch.randn(2048 * options.scale))


def _bundle_adjustment(options: Options) -> Job:
    count = 512 * options.scale
    points = torch.arange(count).repeat_interleave(_VIEWS_OF_A_POINT)
    program = _reprojection(torch.randint(_CAMERAS, points.shape), points)
    return _job(options, "jacobian", program, 0.3 * torch.randn(6 * _CAMERAS + 3 * count))


def _chain(options: Options) -> Job:
    return _job(options, "hessian", _rosenbrock, torch.randn(8192 * options.scale))


CASES = {
    "S1": Case("a stencil's Jacobian, 2048 unknowns", _stencil),
    "S2": Case("bundle adjustment: 16 cameras, 512 points, 2048 views", _bundle_adjustment),
    "S3": Case("the Hessian of Rosenbrock's function, 8192 unknowns", _chain),
}
