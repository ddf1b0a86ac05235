"""The local energy of four fermions in a harmonic well, from a Laplacian through slogdet."""

import torch
from torch import Tensor
from torch.func import vmap

from torch_batchrules import laplacian_grad_and_value


def log_psi(x: Tensor) -> Tensor:
    """The Slater determinant of the four lowest orbitals."""
    orbitals = torch.linalg.vander(x) * (-x.square() / 2).exp().unsqueeze(1)
    value: Tensor = torch.linalg.slogdet(orbitals).logabsdet
    return value


def local_energy(x: Tensor) -> Tensor:
    trace, gradient, _ = laplacian_grad_and_value(log_psi)(x)
    kinetic: Tensor = -0.5 * (trace + gradient.square().sum())
    return kinetic + 0.5 * x.square().sum()


torch.manual_seed(0)
energies = vmap(local_energy)(torch.randn(1000, 4, dtype=torch.float64))
print(f"energy {energies.mean():.6f}, spread {energies.std():.1e}")

# It is an eigenstate, so every walker has the energy 1/2 + 3/2 + 5/2 + 7/2.
torch.testing.assert_close(energies, torch.full_like(energies, 8), rtol=1e-4, atol=0)
