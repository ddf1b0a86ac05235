"""Sparse Jacobians and Hessians, beside asdex under jax.jit."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..contestants import Array, Contestant, Entry
from .job import Job, by_position, scaled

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


def _reprojection(cameras: Array, points: Array) -> Program:
    """Returns where each camera sees each of its points, after a small rotation and a shift."""

    def program(np: Any) -> Callable[..., Any]:
        def pixels(unknowns: Any) -> Any:
            poses = unknowns[: 6 * _CAMERAS].reshape(-1, 6)[cameras]
            places = unknowns[6 * _CAMERAS :].reshape(-1, 3)[points]
            seen = places + np.linalg.cross(poses[:, :3], places) + poses[:, 3:]
            return (seen[:, :2] / (seen[:, 2:] + 10)).reshape(-1)

        return pixels

    return program


def _rosenbrock(np: Any) -> Callable[..., Any]:
    return lambda x: np.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)


def _entry(contestant: Contestant, kind: str, program: Program, x: Tensor) -> Entry:
    """`kind` is "jacobian" or "hessian"."""
    # The matrices are compared by their product with `v`, since a large one cannot be written out.
    x, v = contestant.place((x, torch.randn_like(x)))
    if contestant.name == "loop":
        plain = getattr(torch.autograd.functional, "jvp" if kind == "jacobian" else "hvp")
        return Entry(lambda: plain(program(torch), x, v)[1], by_position)
    if contestant.name == "asdex":
        import asdex
        import jax

        # asdex finds and colours the pattern here, as we do in the first call.
        with contestant.compiling():
            function = getattr(asdex, kind)(program(jax.numpy), x)
    else:
        import torch_batchrules

        function = getattr(torch_batchrules, f"sparse_{kind}")(program(torch))
    return Entry(contestant.ready(function, x), lambda matrix: by_position(matrix @ v))


def _stencil(contestant: Contestant, scale: float) -> Entry:
    state = torch.randn(2 * scaled(32, scale) * _GRID_WIDTH)
    return _entry(contestant, "jacobian", _reaction_and_diffusion, state)


def _bundle_adjustment(contestant: Contestant, scale: float) -> Entry:
    count = scaled(512, scale)
    points = torch.arange(count).repeat_interleave(_VIEWS_OF_A_POINT)
    program = _reprojection(*contestant.place((torch.randint(_CAMERAS, points.shape), points)))
    return _entry(contestant, "jacobian", program, 0.3 * torch.randn(6 * _CAMERAS + 3 * count))


def _chain(contestant: Contestant, scale: float) -> Entry:
    return _entry(contestant, "hessian", _rosenbrock, torch.randn(scaled(8192, scale)))


_ONLY_FOR_LAPLACIANS = "jax", "folx", "sparse-folx"
JOBS = {
    "S1": Job("Sparse Jacobian of a stencil, 2048 unknowns", _stencil, _ONLY_FOR_LAPLACIANS),
    "S2": Job(
        "Sparse Jacobian of bundle adjustment, 2048 views", _bundle_adjustment, _ONLY_FOR_LAPLACIANS
    ),
    "S3": Job(
        "Sparse Hessian of Rosenbrock's function, 8192 unknowns", _chain, _ONLY_FOR_LAPLACIANS
    ),
}
