"""Compares a few transforms that stock torch gets wrong or refuses with loops of plain autograd.

`python -m torch_batchrules` runs them on both builds. The wheel's build runs this file on its own,
so it imports none of our modules.
"""

import sys
import warnings
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.func import functional_call, grad, hessian, vmap


def _per_sample_gradients(layer: nn.Module) -> None:
    params: dict[str, Tensor] = dict(layer.double().named_parameters())
    samples = torch.randn(3, 6, 4).double()

    def loss(params: dict[str, Tensor], x: Tensor) -> Tensor:
        output: Tensor = functional_call(layer, params, (x,))[0]
        return output.square().sum()

    got = vmap(grad(loss), (None, 0))(params, samples)
    for i, x in enumerate(samples):
        want = torch.autograd.grad(loss(params, x), list(params.values()))
        torch.testing.assert_close([g[i] for g in got.values()], list(want))


def _hessians(f: Callable[[Tensor], Tensor]) -> None:
    samples = torch.randn(20, 3, 3).double() + 4 * torch.eye(3)
    want = [torch.autograd.functional.hessian(f, x) for x in samples]
    torch.testing.assert_close(vmap(hessian(f))(samples), torch.stack(want))


def run() -> list[str]:
    """Runs the checks, and returns a message for each that fails."""
    torch.manual_seed(0)
    checks = {
        "GRU": partial(_per_sample_gradients, nn.GRU(4, 5, num_layers=2)),
        "LSTM": partial(_per_sample_gradients, nn.LSTM(4, 5, proj_size=3, bidirectional=True)),
        "slogdet": partial(_hessians, lambda a: torch.linalg.slogdet(a)[1]),
        "block_diag": partial(_hessians, lambda a: torch.block_diag(a, a[0]).exp().sum()),
        "take": partial(_hessians, lambda a: a.take(torch.tensor([0, 5])).prod()),
    }
    failures = []
    for name, check in checks.items():
        try:
            with warnings.catch_warnings():
                # vmap gives this warning where it lacks a rule, and loops over the samples.
                warnings.filterwarnings("error", "There is a performance drop")
                check()
        except (AssertionError, RuntimeError, UserWarning) as error:
            failures.append(f"{name}: {error}")
    return failures


def report(rules: str, has_cuda_kernels: bool, failures: list[str]) -> None:
    """Prints what the running torch has, and ends the process with an error if a check failed."""
    if not torch.version.cuda:
        cuda = "none in this torch"
    elif has_cuda_kernels:
        cuda = "fused kernels"
    else:
        cuda = f"tensor operations; for fused kernels, build with nvcc {torch.version.cuda} on PATH"
    print(f"\ntorch:           {torch.__version__}")
    print(f"instruction set: {torch.backends.cpu.get_cpu_capability()}")
    print(f"CUDA:            {cuda}")
    print(f"rules:           {rules}")
    if failures:
        sys.exit("self-test:       FAILED\n" + "\n".join(failures))
    print("self-test:       passed")


def main() -> None:
    """Tests a torch that was built with the patches."""
    report("all built into torch", has_cuda_kernels=True, failures=run())


if __name__ == "__main__":
    main()
