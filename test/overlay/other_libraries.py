"""Does to torch what other libraries do, before and after the import, and checks that all works.

test_import.py runs this file in a fresh interpreter.
"""

import collections
import functools
import gc
import sys
import warnings
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.func import grad, jvp, vmap
from torch.func import jacfwd as forward_jacobian
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

calls = collections.Counter()


def with_closure(name, usual):
    def wrapper(*args, **kwargs):
        calls[name] += 1
        return usual(*args, **kwargs)

    return wrapper


def with_wraps(name, usual):
    return functools.wraps(usual)(with_closure(name, usual))


class WithObject:
    def __init__(self, name, usual):
        self.name, self.saved = name, {"usual": usual}

    def __call__(self, *args, **kwargs):
        calls[self.name] += 1
        return self.saved["usual"](*args, **kwargs)

    def __get__(self, instance, owner):
        return self if instance is None else functools.partial(self, instance)


class Hidden:
    """The overlay looks into no class, so it takes this wrapper for a rewritten function."""

    loss = F.gaussian_nll_loss


def hiding_loss(*args, **kwargs):
    calls["gaussian_nll_loss"] += 1
    return Hidden.loss(*args, **kwargs)


transforms, mapping = torch._functorch.eager_transforms, sys.modules["torch._functorch.vmap"]
WRAPPED = [
    (Tensor, "__getitem__", with_closure),
    (Tensor, "__setitem__", with_wraps),
    (Tensor, "tolist", with_wraps),
    (Tensor, "normal_", WithObject),
    (Tensor, "register_hook", with_closure),
    (nn.Module, "__getattr__", with_closure),
    (nn.RNNBase, "flatten_parameters", WithObject),
    (F, "batch_norm", with_wraps),
    (torch.func, "jacfwd", with_closure),
    (transforms, "_vjp_with_argnums", with_wraps),
    (transforms, "tree_flatten", with_closure),
    (mapping, "_flat_vmap", with_closure),
]


def wrap_all(when):
    for owner, name, wrap in WRAPPED:
        setattr(owner, name, wrap(f"{name} {when}", getattr(owner, name)))
    data, stock = Tensor.data, vars(torch.autograd.Function)["apply"]

    def apply(cls, *args, **kwargs):
        return stock.__get__(None, cls)(*args, **kwargs)

    Tensor.data = property(with_closure(f"data {when}", data.__get__), data.__set__)
    torch.autograd.Function.apply = classmethod(with_closure(f"apply {when}", apply))


class Square(torch.autograd.Function):
    """Stock's transforms refuse a Function with no setup_context."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, g):
        return 2 * g * ctx.saved_tensors[0]


def define_scaling(name, factor):
    op = torch.library.custom_op(name, lambda x: factor * x, mutates_args=(), schema=SCHEMA)
    op.register_autograd(lambda ctx, g: factor * g)
    return op


SCHEMA = "(Tensor x) -> Tensor"
define_scaling("earlier::triple", 2)
triple = define_scaling("earlier::triple", 3)
library = torch.library.Library("earlier", "FRAGMENT")
library.define("total(Tensor[] xs) -> Tensor")
library.impl("total", lambda xs: xs[0] + 2 * xs[1], "CPU")
torch.library.register_autograd("earlier::total", lambda ctx, g: [g, 2 * g], lib=library)
library.define(f"own{SCHEMA}")
torch.library.register_autograd("earlier::own", lambda ctx, g: g, lib=library)
library.m.impl("own", "Autograd", lambda x: 7 * x, False)
with torch.library._scoped_library("deleted", "FRAGMENT") as scoped:
    scoped.define(f"op{SCHEMA}")
    torch.library.register_autograd("deleted::op", lambda ctx, g: g, lib=scoped)

kept = {"apply": Square.apply, "jacobian": functools.partial(torch.func.jacfwd, chunk_size=2)}
F.gaussian_nll_loss = hiding_loss
wrap_all("before")
gc.freeze()
with mock.patch.object(F, "normalize", wraps=F.normalize), warnings.catch_warnings(action="error"):
    warnings.filterwarnings("ignore", "torch_batchrules is tested on")
    import torch_batchrules  # noqa: F401
wrap_all("after")

x, i = torch.rand(3, 4) + 1, torch.tensor([2, 0, 1])
for jacobian in (forward_jacobian, torch.func.jacfwd):
    assert_close(jacobian(torch.sin, chunk_size=2)(x[0]), x[0].cos().diag())
assert_close(kept["jacobian"](torch.sin)(x[0]), x[0].cos().diag())
for square in (kept["apply"], Square.apply):
    assert_close(torch.func.vjp(square, x)[1](x)[0], 2 * x * x)


def cleared(row, i):
    row = row.clone()
    row[i] = 0
    return row


def with_hook(x):
    y = x.sin()
    y.register_hook(lambda g: 2 * g)
    return y.sum()


assert_close(vmap(lambda row, i: row[i])(x, i), x[range(3), i])
assert_close(vmap(cleared)(x, i), torch.stack(list(map(cleared, x, i))))
assert_close(vmap(grad(lambda row: (row * row.data).sum()))(x), x)
assert_close(grad(lambda row: row.sum() * row.tolist()[0])(x[0]), x[0, 0].expand(4))
assert_close(vmap(grad(with_hook))(x), 2 * x.cos())
assert vmap(lambda _: torch.empty(()).normal_(), randomness="different")(x).unique().numel() == 3
assert_close(vmap(F.gaussian_nll_loss)(x, x, x), x.log().mean(1) / 2)
assert calls["gaussian_nll_loss"] == 1

norm, gru = nn.BatchNorm1d(4), nn.GRU(4, 2)
grad(lambda x: norm(x).sum())(x)
assert_close(norm.running_mean, 0.1 * x.mean(0))
assert_close(vmap(lambda row: gru(row[None])[0])(x), gru(x[None])[0].transpose(0, 1))

# The mock is gone, and the function that it restored has its hook.
out = torch.empty(4)
grad(lambda row: (F.normalize(row.detach(), dim=0, out=out) * row).sum())(x[0])
assert_close(out, F.normalize(x[0], dim=0))

assert_close(jvp(triple, (x,), (x,))[1], 3 * x)
assert_close(jvp(lambda x: torch.ops.earlier.total([x, x]), (x,), (x,))[1], 3 * x)
assert_close(jvp(torch.ops.earlier.own, (x,), (x,))[1], 7 * x)
traced = make_fx(lambda x: torch.ops.prims.neg(grad(lambda x: triple(x).sum())(x)))(x)
assert_close(traced(x), torch.full_like(x, -3))
leaf = x.clone().requires_grad_()
assert_close(torch.autograd.grad(triple(leaf), leaf, x)[0], 3 * x)
assert_close(jvp(define_scaling("earlier::triple", 5), (x,), (x,))[1], 5 * x)

for name in ("data", "apply", *(name for _, name, _ in WRAPPED)):
    assert calls[f"{name} before"] >= calls[f"{name} after"] > 0, (name, calls)
