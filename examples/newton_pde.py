"""Solves Bratu's equation on the unit square by Newton's method, with a sparse Jacobian.

The equation is Δu + λ exp(u) = 0, with u = 0 on the boundary. It models a fuel that heats itself.
docs/tutorials/laplacians.md explains the script.
"""

import scipy.sparse
import scipy.sparse.linalg
import torch
import torch.nn.functional as F
from torch import Tensor

from torch_batchrules import sparse_jacobian

POINTS, HEATING = 63, 6.0


def residual(u: Tensor) -> Tensor:
    """Returns the equation's error at each inner point of the grid."""
    grid = F.pad(u, (1, 1, 1, 1))
    around = grid[:-2, 1:-1] + grid[2:, 1:-1] + grid[1:-1, :-2] + grid[1:-1, 2:]
    return (around - 4 * u) * (POINTS + 1) ** 2 + HEATING * u.exp()


def to_scipy(matrix: Tensor) -> scipy.sparse.csr_array:
    parts = matrix.values(), matrix.col_indices(), matrix.crow_indices()
    return scipy.sparse.csr_array(parts, matrix.shape)


# The first call finds the pattern and colours it, and the later ones use that work.
jacobian = sparse_jacobian(residual)
u = torch.zeros(POINTS, POINTS, dtype=torch.float64)
for step in range(1, 7):
    matrix = jacobian(u)
    change = scipy.sparse.linalg.spsolve(to_scipy(matrix), residual(u).flatten())
    u = u - torch.from_numpy(change).view_as(u)
    print(f"step {step}: the largest residual is {residual(u).abs().max():.1e}")

print(f"{len(matrix.values())} of the Jacobian's {matrix.shape.numel()} entries were computed")
print(f"the temperature at the centre is {u.max():.4f}")
assert residual(u).abs().max() < 1e-9
# A finer grid gives the same to three digits.
assert abs(u.max() - 0.797) < 1e-3

# The Jacobian in closed form is the five-point stencil plus a diagonal.
line = scipy.sparse.diags_array([1.0, -2.0, 1.0], offsets=[-1, 0, 1], shape=(POINTS, POINTS))
stencil = scipy.sparse.kronsum(line, line) * (POINTS + 1) ** 2
expected = stencil + scipy.sparse.diags_array(HEATING * u.exp().flatten().numpy())
assert abs(to_scipy(jacobian(u)) - expected).max() < 1e-9
