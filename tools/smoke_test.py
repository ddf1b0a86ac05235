"""Checks a patched wheel where it is installed: per-sample gradients against a plain loop."""

import torch
from torch import Tensor, nn
from torch.func import functional_call, grad, vmap


def check(layer: nn.Module) -> None:
    params: dict[str, Tensor] = dict(layer.named_parameters())
    samples = torch.randn(3, 6, 4)

    def loss(params: dict[str, Tensor], x: Tensor) -> Tensor:
        output: Tensor = functional_call(layer, params, (x,))[0]
        return output.square().sum()

    got = vmap(grad(loss), (None, 0))(params, samples)
    for i, x in enumerate(samples):
        want = torch.autograd.grad(loss(params, x), list(params.values()))
        torch.testing.assert_close([g[i] for g in got.values()], list(want), rtol=1e-4, atol=1e-5)


if __name__ == "__main__":
    torch.manual_seed(0)
    torch._C._functorch._set_vmap_fallback_enabled(False)  # type: ignore[attr-defined]
    check(nn.GRU(4, 5, num_layers=2))
    check(nn.LSTM(4, 5, proj_size=3, bidirectional=True))
    capability = torch.backends.cpu.get_cpu_capability()
    print(f"torch {torch.__version__} ({capability}): per-sample gradients match a loop")
