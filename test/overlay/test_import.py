"""The import installs all or nothing, and lives with what other libraries do to torch."""

import inspect
import json
import multiprocessing.reduction
import pickle
import subprocess
import sys
from pathlib import Path

import cloudpickle
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functionalize, grad, grad_and_value, hessian, jacfwd, jacrev, vmap

from helpers.oracles import assert_close, run_python
from helpers.stock_torch import IS_WHEEL

on_stock = pytest.mark.skipif(IS_WHEEL, reason="the overlay does nothing on a patched torch")


def test_what_libraries_do_before_and_after():
    run_python(Path(__file__).with_name("other_libraries.py"))


@on_stock
def test_a_failed_import_changes_nothing_and_can_be_repeated():
    script = """
import sys, torch, torch.nn.functional as F
from pathlib import Path
from unittest import mock
from torch._functorch.vmap import vmap_increment_nesting

def state():
    # Not vmap, which imports Dynamo in torch 2.6.
    with vmap_increment_nesting(2, "error") as level:
        try:
            torch._C._functorch._add_batch_dim(torch.ones(2, 2), 0, level).tolist()
        except RuntimeError as error:
            refusal = str(error)
    rules = torch._C._dispatch_get_registrations_for_dispatch_key("FuncTorchBatched")
    codes = F.normalize.__code__, torch.func.jacfwd.__code__, torch.nn.Module.__getattr__.__code__
    return refusal, set(rules), hasattr(torch.ops.aten, "_rnn_scan"), codes, list(sys.meta_path)

def without_a_method(path, read=Path.read_bytes):
    return read(path).replace(b"def call_user_compiler(", b"def renamed(")

before = state()
with mock.patch.dict(vars(torch.nn.modules.transformer)):
    del torch.nn.modules.transformer._detect_is_causal_mask
    with mock.patch.object(Path, "read_bytes", without_a_method):
        try:
            import torch_batchrules
        except ImportError as error:
            print(error)
assert state() == before
import torch_batchrules
assert "torch._dynamo" not in sys.modules
print(torch.vmap(lambda x, i: x[i])(torch.eye(2), torch.tensor([0, 0])).tolist())
"""
    said = run_python("-c", script)
    assert "transformer:_detect_is_causal_mask" in said and "OutputGraph.call_user_compiler" in said
    assert said.endswith("[1.0, 0.0]\n")


@on_stock
def test_a_module_that_cannot_be_hooked_later_is_not_imported(tmp_path, monkeypatch):
    from torch_batchrules import _imports

    def refuse():
        raise ImportError("no target")

    (tmp_path / "hooked_later.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(_imports, "waiting", dict(_imports.waiting))
    _imports.when_imported("hooked_later", refuse)
    for _ in range(2):
        with pytest.raises(ImportError, match="no target"):
            import hooked_later  # noqa: F401


@on_stock
def test_hooked_functions_look_as_they_did():
    from torch_batchrules import _hooks

    script = """
import inspect, json, pickle, pkgutil, sys, torch

def looks(f):
    f = getattr(f, "__func__", f)
    if not inspect.isfunction(inspect.unwrap(f)):
        return f.__doc__
    spec, signature = inspect.getfullargspec(f), inspect.signature(f)
    return f, spec, signature, f.__doc__, f.__qualname__, f.__module__, hasattr(f, "__wrapped__")

functions = {name: pkgutil.resolve_name(name) for name in json.loads(sys.argv[1])}
before = {name: looks(f) for name, f in functions.items()}
import torch_batchrules
print(*(name for name in before if looks(pkgutil.resolve_name(name)) != before[name]))
print(inspect.getfullargspec(torch.func.jacfwd).kwonlydefaults)
"""
    names = {name for names, _ in _hooks.DECORATED + _hooks.DIVERTED for name in names.split()}
    public = [n for n in names if "._" not in n.partition(":")[0] and ":_" not in n]
    public += [n for n in names if "eager_transforms" in n]
    changed, options = run_python("-c", script, json.dumps(public)).splitlines()
    assert changed == "torch._functorch.eager_transforms:jacfwd"
    assert options == "{'randomness': 'error', 'chunk_size': None}"


def test_a_function_with_a_handler_names_its_arguments():
    assert inspect.getfullargspec(nn.functional.normalize).args[:2] == ["input", "p"]
    assert inspect.getfullargspec(nn.MultiheadAttention.forward).args[:2] == ["self", "query"]
    assert inspect.getfullargspec(torch.func.jacrev).args[:2] == ["func", "argnums"]


def test_transformed_functions_can_be_sent_to_a_worker():
    def f(x):
        return x.sin().sum()

    net = nn.Sequential(nn.Linear(3, 1), nn.Tanh()).requires_grad_(False)
    transforms = grad, grad_and_value, jacrev, jacfwd, hessian, vmap
    if torch.__version__ >= "2.13":  # Stock 2.6 cannot pickle it.
        transforms += (functionalize,)
    jobs = [transform(f) for transform in transforms]
    jobs += [vmap(grad(f), chunk_size=2), jacfwd(f, chunk_size=2), jacrev(jacfwd(net))]
    jobs += [lambda x: torch.func.vjp(f, x)[1](x[0]), lambda x: F.normalize(x, dim=0)]
    x = torch.randn(3)
    # The worker has not imported the overlay, as one that multiprocessing has spawned may not.
    worker = "import pickle, sys; fs, x = pickle.load(sys.stdin.buffer)\n"
    worker += "pickle.dump([f(x) for f in fs], sys.stdout.buffer)"
    said = subprocess.check_output(
        [sys.executable, "-c", worker], input=cloudpickle.dumps((jobs, x))
    )
    assert_close(pickle.loads(said), [job(x) for job in jobs], 1e-6)


@pytest.mark.parametrize(
    "f", [jacfwd, jacrev, F.batch_norm, torch.autograd.functional.hessian, torch.Tensor.tolist]
)
def test_hooked_functions_are_pickled_by_name(f):
    assert pickle.loads(multiprocessing.reduction.ForkingPickler.dumps(f)) is f


def test_a_mapped_function_may_have_the_parameter_names_of_vmap():
    x = torch.randn(3)
    assert_close(
        vmap(lambda x, func, chunk_size: func(x))(x, func=torch.sin, chunk_size=1), x.sin()
    )


def test_attributes_of_a_module():
    net = nn.Sequential(nn.BatchNorm1d(2, affine=False, track_running_stats=False))
    assert net[0].weight is None and net[0].running_mean is None and getattr(net, "0") is net[0]
    assert grad(lambda x: x * (net[0].running_mean is None))(torch.ones(())) == 1
    for module in (net, nn.Sequential.__new__(nn.Sequential)):
        with pytest.raises(AttributeError, match=r"^'Sequential' object has no attribute 'other'$"):
            _ = module.other


@on_stock
@pytest.mark.parametrize(
    "before",
    [
        "Layer.forward = lambda self, x: x + self.linear2(self.linear1(x))",
        "class Kept: forward = Layer.forward\nLayer.forward = lambda s, x: Kept.forward(s, x) + x",
        "Layer.forward = torch.autocast('cpu', enabled=False)(Layer.forward)",
        "with mock.patch.object(Layer, 'forward'): import torch_batchrules",
    ],
    ids=["rewritten", "hidden", "decorated", "mocked"],
)
def test_a_forward_that_a_library_has_replaced_is_followed(before):
    script = f"""
import torch
from unittest import mock
Layer = torch.nn.TransformerEncoderLayer
{before}
import torch_batchrules
layer, x = Layer(4, 2, 8, batch_first=True).eval(), torch.randn(2, 1, 3, 4)
with torch.no_grad(), torch.autocast("cpu", enabled={"autocast" in before}):
    torch.testing.assert_close(torch.vmap(layer)(x), torch.stack([layer(row) for row in x]))
"""
    run_python("-c", script)
