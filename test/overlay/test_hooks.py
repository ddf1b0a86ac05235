"""The series' Python edits, which the overlay makes by hooks."""

import importlib
import pickle
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import grad, jvp, vmap

from helpers.oracles import assert_close, loop, run_python
from helpers.stock_torch import IS_WHEEL

TRANSFORMS = Path(__file__).parents[2] / "transforms"
SOURCES = sorted(path.relative_to(TRANSFORMS) for path in TRANSFORMS.glob("*/**/[!_]*.py"))


@pytest.mark.skipif(IS_WHEEL, reason="the overlay does nothing on a patched torch")
def test_every_hook_finds_its_target():
    from torch_batchrules import _imports, _installation

    _installation.finish()
    assert not _imports.waiting


@pytest.mark.parametrize("source", SOURCES, ids=str)
def test_both_builds_have_the_same_modules(source):
    package = "torch._functorch" if IS_WHEEL else "torch_batchrules.transforms"
    module = importlib.import_module(".".join([package, *source.with_suffix("").parts]))
    assert Path(module.__file__).read_text() == (TRANSFORMS / source).read_text()


def test_a_function_imported_earlier_is_hooked_too():
    script = (
        "from torch.nn.functional import gaussian_nll_loss\n"
        "import torch, torch_batchrules\n"
        "print(*torch.vmap(gaussian_nll_loss)(*torch.ones(3, 2, 4)).tolist())"
    )
    assert run_python("-c", script) == "0.0 0.0\n"


def encoder():
    layer = nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0, batch_first=True)
    return nn.TransformerEncoder(layer, 1).double().eval()


@pytest.mark.parametrize("other", [0, -torch.inf], ids=["one is causal", "both are"])
def test_mapped_masks(other):
    model, x = encoder(), torch.randn(2, 1, 3, 4).double()
    masks = torch.stack([torch.full((3, 3), v).double().triu(1) for v in (-torch.inf, other)])
    with torch.no_grad():
        assert_close(vmap(model)(x, masks), loop(model)(x, masks))


def test_mapped_variances_by_keyword_and_under_grad():
    def loss(x, var):
        return F.gaussian_nll_loss(input=x, target=0 * x, var=var, reduction="sum")

    x, var = torch.rand(2, 3, 4).double() + 1
    assert_close(vmap(grad(loss))(x, var), x / var)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script.*")
def test_torchscript_and_pickle_take_hooked_functions():
    model, x = encoder(), torch.rand(2, 3, 4).double()
    assert_close(torch.jit._script.script(model)(x), model(x))
    assert pickle.loads(pickle.dumps(F.gaussian_nll_loss)) is F.gaussian_nll_loss


def test_hooks_break_no_graph():
    model, x = encoder().layers[0], torch.rand(2, 3, 4).double()

    def f(x):
        slopes = vmap(grad(lambda s: s.sin().sum()), out_dims=1)(x)
        return model(x), slopes, jvp(torch.sin, (x,), (x,))

    assert_close(torch.compile(f, backend="eager", fullgraph=True)(x), f(x))
