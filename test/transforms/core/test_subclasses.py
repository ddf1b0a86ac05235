"""A tensor subclass keeps its class, its attributes and its __torch_function__."""

import copy

import numpy as np
import pytest
import torch
from torch import Tensor
from torch.func import grad, grad_and_value, hessian, jacfwd, jacrev, jvp, linearize, vjp, vmap
from torch.utils.checkpoint import checkpoint

from helpers.oracles import assert_close, loop, plain_grad, plain_jacobian
from helpers.programs import fallback_on, is_plain


def bare(x):
    return x.as_subclass(Tensor)


class Scaled(Tensor):
    """`@` is an elementwise product, and sin has the frequency that an attribute gives."""

    def __matmul__(self, other):
        return self * other

    @classmethod
    def __torch_function__(cls, f, types, args=(), kwargs=None):
        frequency = next((x.frequency for x in args if hasattr(x, "frequency")), None)
        if f is torch.sin:
            args = (bare(args[0]) * frequency,)
        result = super().__torch_function__(f, types, args, kwargs or {})
        if isinstance(result, Scaled):
            result.frequency = frequency
        return result


def scaled(*shape):
    x = torch.randn(shape).as_subclass(Scaled)
    x.frequency = 3.0
    return x


def wave(x):
    assert type(x) is Scaled and x.frequency == 3.0
    return torch.sin(x) @ x


def plain_wave(x):
    return (3 * x).sin() * x


def summed(f):
    return lambda x: f(x).sum()


TRANSFORMS = {
    "vmap": (vmap, loop),
    "inner axis": (lambda f: vmap(f, 1), lambda f: loop(f, 1)),
    "chunks": (lambda f: vmap(f, chunk_size=2), loop),
    "vmap vmap": (lambda f: vmap(vmap(f)), lambda f: f),
    "grad": (lambda f: grad(summed(f)), lambda f: plain_grad(summed(f))),
    "vmap grad": (lambda f: vmap(grad(summed(f))), lambda f: plain_grad(summed(f))),
    "grad vmap": (lambda f: grad(summed(vmap(f))), lambda f: plain_grad(summed(f))),
    "jacrev": (jacrev, plain_jacobian),
    "jacfwd": (jacfwd, plain_jacobian),
    "jacfwd in chunks": (lambda f: jacfwd(f, chunk_size=4), plain_jacobian),
    "hessian": (lambda f: hessian(summed(f)), lambda f: plain_jacobian(plain_grad(summed(f)))),
    "functionalize": (torch.func.functionalize, lambda f: f),
    "linearize": (
        lambda f: lambda x: linearize(f, x)[1](torch.ones(3, 2)),
        lambda f: plain_grad(summed(f)),
    ),
}


class Wave(torch.autograd.Function):
    generate_vmap_rule = True
    forward = staticmethod(wave)

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx, g):
        (x,) = ctx.saved_tensors
        return g * (x.frequency * (x.frequency * x).cos() * x + (x.frequency * x).sin())


def checkpointed(x):
    return checkpoint(wave, x, use_reentrant=False)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", TRANSFORMS)
def test_the_function_sees_the_subclass(name):
    (transform, oracle), x = TRANSFORMS[name], scaled(3, 2)
    assert_close(bare(transform(wave)(x)), oracle(plain_wave)(bare(x)))


@pytest.mark.parametrize("f", [Wave.apply, checkpointed], ids=["Function", "checkpoint"])
@pytest.mark.parametrize("name", ["vmap", "vmap grad", "grad vmap", "jacrev", "jacfwd"])
def test_so_do_functions_and_checkpoints(name, f):
    (transform, oracle), x = TRANSFORMS[name], scaled(3, 2)
    got = transform(lambda x: wave(f(x)))(x)
    assert_close(bare(got), oracle(lambda x: plain_wave(plain_wave(x)))(bare(x)))


def test_results_keep_it():
    def make(x):
        y = x.sin().as_subclass(Scaled)
        y.frequency = 2.0
        return y

    x = torch.randn(3, 2)
    results = [
        vmap(make)(x),
        vmap(make, 1, 1)(x),
        vjp(make, x)[0],
        jvp(make, (x,), (x,))[0],
        grad_and_value(lambda x: (x.sum(), make(x)), has_aux=True)(x)[1][1],
        vmap(grad(lambda x: (x.sum(), make(x)), has_aux=True))(x)[1],
    ]
    for y in results:
        assert type(y) is Scaled and y.frequency == 2.0 and is_plain(y)
        assert_close(bare(y), x.sin())
    assert type(x) is Tensor


class Masked(Tensor):
    """Its mask follows an index."""

    def __getitem__(self, index):
        return masked(bare(self)[index], self.mask[index])


def masked(values, mask):
    x = values.as_subclass(Masked)
    x.mask = mask
    return x


def test_an_attribute_that_follows_the_index_is_mapped():
    x = masked(torch.randn(3, 3), torch.rand(3, 3) > 0.5)
    y = vmap(lambda x: masked(bare(x) * x.mask, ~x.mask))(x)
    assert_close((bare(y), y.mask), (bare(x) * x.mask, ~x.mask))


def test_one_that_cannot_be_mapped_is_refused():
    with pytest.raises(RuntimeError, match="`mask` of a Masked differs between the samples"):
        vmap(bare)(masked(torch.randn(2, 3), ["left", "right"]))


def test_samples_that_run_apart():
    def f(wave):
        return lambda x: wave(x) if x.sum() > 0 else -wave(x)

    x = scaled(6, 2)
    with fallback_on():
        assert_close(bare(vmap(f(wave))(x)), loop(f(plain_wave))(bare(x)))


def test_data_and_mapped_indices():
    x, index = scaled(3, 2), torch.tensor([1, 0, 1])
    got = vmap(lambda x, i: wave(x.data) + wave(x[i]))(x, index)
    assert_close(bare(got), loop(lambda x, i: plain_wave(x) + plain_wave(x[i]))(bare(x), index))


def test_a_mapped_index_of_a_subclass_is_a_view():
    def doubled(x, i):
        x = x.clone()
        x[i].mul_(2)
        return x

    x, index = scaled(8, 8), torch.arange(8)
    assert_close(bare(vmap(doubled)(x, index)), loop(doubled)(bare(x), index))


class Angle(Tensor):
    def __mul__(self, other):
        return bare(self) + bare(other)


@pytest.mark.parametrize("name", ["vmap", "grad", "jacfwd", "vmap grad"])
def test_under_the_compiler(name):
    (transform, oracle), x = TRANSFORMS[name], torch.randn(3, 2)
    torch.compiler.reset()
    compiled = torch.compile(lambda x: transform(lambda x: x * x)(x), backend="eager")
    assert_close(bare(compiled(x.as_subclass(Angle))), oracle(lambda x: x + x)(x))


@pytest.mark.skipif(torch.__version__ < "2.7", reason="its Dynamo cannot trace as_subclass")
@pytest.mark.parametrize("name", ["vmap", "vmap vmap"])
def test_a_result_under_the_compiler(name):
    def f(x):
        return TRANSFORMS[name][0](lambda x: x.sin().as_subclass(Angle))(x)

    torch.compiler.reset()
    x = torch.randn(3, 2)
    y = torch.compile(f, backend="eager")(x)
    assert_close(y * y, 2 * x.sin())


def test_attributes_that_each_sample_copies_stay_shared():
    class Spaced(Tensor):
        def __getitem__(self, index):
            (row := super().__getitem__(index)).__dict__.update(copy.deepcopy(vars(self)))
            return row

    x = torch.randn(3, 2).as_subclass(Spaced)
    x.affine, x.meta = torch.eye(2), {"spacing": np.ones(2)}
    y = vmap(lambda x: x)(x)
    assert y.affine.equal(x.affine) and y.meta["spacing"].tolist() == [1, 1]


def test_its_data_can_be_assigned():
    def f(x):
        y = x.exp()
        y.data = y.data.round()
        return (y * x).sum()

    x = torch.randn(3, 2)
    assert_close(
        bare(vmap(grad(f))(x.as_subclass(type("Tagged", (Tensor,), {})))),
        x.exp().round() + x * x.exp(),
    )
