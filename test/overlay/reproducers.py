"""Runs the reproducers of torch_batchrules/_overrides.py, and has the names that they may use.

As a program it reads {name: [operator, reproducer]} and prints {name: error}, in JSON. It does not
import the overlay unless it is given --overlay.
"""

import json
import os
import sys
import warnings

import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode  # noqa: F401
from torch.autograd import forward_ad
from torch.func import grad, jacfwd, jacrev, jvp, vmap
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

from helpers import gpu_attention
from helpers.oracles import failure, loop, operators_of

aten = torch.ops.aten
NO_GPU = "needs a GPU"
#: Made here, so that it is never fake.
ONE_STEP = torch.tensor([1])
STAND_INS = torch.library.Library("aten", "IMPL")


def rand(*shape):
    return torch.rand(shape, dtype=torch.float64)


def zero(*shape):
    return torch._efficientzerotensor(shape, dtype=torch.float64)


def tensor(values):
    return torch.tensor(values, dtype=torch.float64)


def ids(*values):
    return torch.tensor(values)


def keeps_a_symbolic_size(f):
    traced = make_fx(f, tracing_mode="symbolic")(rand(5))
    (x,) = traced.graph.find_nodes(op="placeholder")
    return not x.meta["val"].shape[0].node.expr.is_number


def gpu():
    assert torch.cuda.is_available(), NO_GPU
    return "cuda"


def _first(f):
    return lambda *xs: y[0] if isinstance(y := f(*xs), tuple) else y


def _along(mode, f, xs, directions):
    if mode == "f":
        return jvp(f, xs, directions)[1]
    return sum(
        (g * v).sum() for g, v in zip(grad(f, tuple(range(len(xs))))(*xs), directions, strict=True)
    )


def has_one_jacobian(f, x):
    assert_close(jacfwd(_first(f))(x), jacrev(_first(f))(x))


def derives(modes, f, *xs):
    """The derivative in these modes, forward or reverse and outermost first, equals differences."""
    weights = torch.rand_like(_first(f)(*xs))

    def lower(*xs):
        return (_first(f)(*xs) * weights).sum()

    for mode in reversed(modes[1:]):
        directions = tuple(map(torch.rand_like, xs))

        def lower(*xs, mode=mode, inner=lower, directions=directions):
            return _along(mode, inner, xs, directions)

    directions, h = tuple(map(torch.rand_like, xs)), 1e-6
    ends = [lower(*(x + s * v for x, v in zip(xs, directions, strict=True))) for s in (h, -h)]
    got = _along(modes[0], lower, xs, directions)
    assert_close(got, (ends[0] - ends[1]) / (2 * h), rtol=1e-4, atol=1e-6)


def tangent_has_gradient(f):
    x = rand(3).requires_grad_()
    with forward_ad.dual_level():
        forward_ad.unpack_dual(f(forward_ad.make_dual(x, rand(3)))).tangent.sum().backward()


def gradient_has_tangent(f, x):
    v = torch.rand_like(x)
    want = jvp(grad(f), (x,), (v,))[1]
    with forward_ad.dual_level():
        (gradient,) = torch.autograd.grad(f(forward_ad.make_dual(x.requires_grad_(), v)), x)
        assert_close(forward_ad.unpack_dual(gradient).tangent, want)


def maps(f, *xs):
    """vmap gives what a loop does, or the same type of error."""
    try:
        want = loop(_first(f))(*xs)
    except (IndexError, RuntimeError) as error:
        assert failure(vmap(f), *xs)[0] is type(error)
    else:
        assert_close(vmap(_first(f))(*xs), want)


def batches(f, *xs):
    """Twice the samples take no more operators."""
    assert operators_of(vmap(f), *xs) == operators_of(vmap(f), *(torch.cat([x, x]) for x in xs))


def largest(f, x):
    """The most elements in any tensor on the way."""
    return max(n.meta["val"].numel() for n in make_fx(f)(x).graph.nodes if "val" in n.meta)


def _name(op):
    return op.__name__.split(".")[0]


def normalising(op):
    """The norm that `op` is, or is the backward of. The CPU's kernels stand in for a GPU's."""
    name = _name(op).removesuffix("_backward")
    if name == "native_layer_norm":
        return lambda x: F.layer_norm(x, (3,))
    if name == "batch_norm":
        name = "_batch_norm_with_update"
    if name in ("cudnn_batch_norm", "miopen_batch_norm"):
        reserve = (torch.empty(0, dtype=torch.uint8),) * (name == "cudnn_batch_norm")
        torch.library.impl(f"aten::{name}", "cpu", lambda *a: aten.native_batch_norm(*a) + reserve)
        torch.library.impl(
            f"aten::{name}_backward",
            "cpu",
            lambda x, g, *a: aten.native_batch_norm_backward(g, x, *a[:5], True, a[5], [True] * 3),
        )

    def run(x):
        statistics = () if op.__name__.endswith("no_stats") else (rand(3), rand(3))
        training = () if name == "_batch_norm_with_update" else (True,)
        weight = tensor([1, 2, 3])
        return getattr(aten, name)(x, weight, weight, *statistics, *training, 0.1, 1e-5)

    return run


def attending(op):
    """The kernel that `op` is, or is the backward of. Stand-ins run it on the CPU."""
    gpu_attention.register(STAND_INS)
    return gpu_attention.KERNELS[_name(op).split("_")[4]]


def loss_of(op):
    return getattr(F, _name(op).removesuffix("_backward"))


def unpooling(op):
    rank = int(_name(op)[-2])
    shape, where = (1,) * (rank - 1) + (2, 2), ids(0, 1, 2, 5)
    rest = ([2, 3],) if rank == 2 else ([1, 2, 3], [1] * 3, [0] * 3)
    return lambda x: op(x.view(shape), where.view(shape).mT, *rest)


def integer_factors(op):
    ranks = {"addbmm": (2, 3, 3), "addmm": (2, 2, 2), "addmv": (1, 2, 1), "baddbmm": (3, 3, 3)}
    return [torch.randint(9, (2,) * (rank + 1)) for rank in ranks[_name(op)]]


def dual(op, device):
    """A recurrent layer or cell on an input that has a tangent."""
    kind = _name(op).removesuffix("_cell")
    rows = 2 * {"gru": 3, "lstm": 4}.get(kind, 1)
    weights = [torch.ones(shape, device=device) for shape in [(rows, 2)] * 2 + [(rows,)] * 2]
    h = torch.ones((1, 2) if kind != _name(op) else (1, 1, 2), device=device)
    hx, options = [h, h] if kind == "lstm" else h, (weights, True, 1, 0.0, False, False)
    with forward_ad.dual_level():
        x = forward_ad.make_dual(h.clone(), h)
        if op.__name__.endswith(".data"):
            op(x.squeeze(0), ONE_STEP, hx, *options)
        else:
            op(x, hx, *(weights if kind != _name(op) else (*options, False)))


def _operator(name):
    """One that works in place gets a copy."""
    packet, _, overload = name.partition(".")
    op = getattr(getattr(aten, packet), overload or "default")
    return (lambda x, *args, **kwargs: op(x.clone(), *args, **kwargs)) if packet[-1] == "_" else op


def _error(operator, reproducer):
    """In a process of its own, as it may crash, or register kernels."""
    reader, writer = os.pipe()
    if not (child := os.fork()):
        try:
            exec(reproducer, globals() | {"op": _operator(operator)})
        except BaseException as error:
            os.write(writer, f"{type(error).__name__}: {error}"[:400].encode())
        os._exit(0)
    os.close(writer)
    return "it crashes" if os.waitpid(child, 0)[1] else os.read(reader, 4000).decode()


if __name__ == "__main__":
    if "--overlay" in sys.argv:
        import torch_batchrules  # noqa: F401
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    torch.manual_seed(0)
    torch._C._functorch._set_vmap_fallback_enabled(False)
    # What torch loads on first use, it loads once.
    assert_close(*jvp(lambda x: x * rand(1) ** 0, (tensor([1]),), (tensor([1]),)))
    operators_of(torch.neg, rand(1))
    print(json.dumps({name: _error(*row) for name, row in json.loads(sys.argv[1]).items()}))
