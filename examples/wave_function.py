"""Trains a neural wave function for two interacting fermions, by variational Monte Carlo.

They move on a line, in a harmonic well, and a spring joins them. The exact energy is known.
docs/tutorials/laplacians.md explains the script.
"""

import math

import torch
from torch import Tensor, nn
from torch.func import vmap

from torch_batchrules import laplacian_grad_and_value

SPRING = 0.5
# The centre of mass is in its lowest state. Antisymmetry puts the distance in its second.
EXACT = 0.5 + 1.5 * math.sqrt(1 + 2 * SPRING)

torch.manual_seed(0)
network = nn.Sequential(nn.Linear(2, 16), nn.Tanh(), nn.Linear(16, 1)).double()


def log_psi(x: Tensor) -> Tensor:
    """A Slater determinant of the well's two lowest orbitals, times a learnt symmetric factor."""
    orbitals = torch.stack([torch.ones_like(x), x], -1) * (-x.square() / 2).exp().unsqueeze(-1)
    features = torch.stack([x.sum().square(), (x[0] - x[1]).square()]) / 8
    value: Tensor = torch.linalg.slogdet(orbitals).logabsdet + network(features).squeeze()
    return value


def local_energy(x: Tensor) -> Tensor:
    trace, gradient, _ = laplacian_grad_and_value(log_psi)(x)
    potential = 0.5 * x.square().sum() + 0.5 * SPRING * (x[0] - x[1]).square()
    energy: Tensor = -0.5 * (trace + gradient.square().sum()) + potential
    return energy


@torch.no_grad()
def walk(walkers: Tensor, steps: int) -> Tensor:
    """Takes Metropolis steps, so that the walkers follow the square of the wave function."""
    for _ in range(steps):
        proposed = walkers + 0.7 * torch.randn_like(walkers)
        log_ratios = 2 * (vmap(log_psi)(proposed) - vmap(log_psi)(walkers))
        is_accepted = torch.rand_like(log_ratios).log() < log_ratios
        walkers = torch.where(is_accepted.unsqueeze(1), proposed, walkers)
    return walkers


walkers = walk(torch.randn(512, 2, dtype=torch.float64), 30)
optimizer = torch.optim.Adam(network.parameters(), lr=0.02)
history: list[Tensor] = []
for step in range(150):
    walkers = walk(walkers, 2)
    with torch.no_grad():
        energies = vmap(local_energy)(walkers)
    history.append(energies)
    if step % 30 == 0:
        print(f"step {step}: energy {energies.mean():.4f}, spread {energies.std():.4f}")
    # The gradient of this loss is that of the expected energy.
    loss = 2 * ((energies - energies.mean()) * vmap(log_psi)(walkers)).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

print(f"energy {energies.mean():.4f}, exact {EXACT:.4f}")
assert abs(energies.mean() - EXACT) < 0.01
