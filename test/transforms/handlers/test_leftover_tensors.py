"""A tensor that is made inside a transform and kept behaves as an ordinary one afterwards."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn
from torch.func import grad, hessian, jacfwd, jacrev, jvp, vmap

from helpers.oracles import assert_close
from helpers.programs import is_plain

MAKERS = {
    "grad": grad,
    "hessian": hessian,
    "third derivative": lambda f: jacfwd(jacrev(grad(f))),
    "vmap": lambda f: lambda x: vmap(grad(lambda x: grad(f)(x).sum()))(x[None]),
}


def table():
    return torch.arange(3.0).cos()


@pytest.fixture(params=MAKERS)
def left(request):
    kept = []

    def f(x):
        kept.append(table())
        return (x * kept[0]).sin().sum()

    MAKERS[request.param](f)(torch.ones(3))
    assert not is_plain(kept[0])
    return kept[0]


class Times(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor):
        ctx.save_for_backward(factor)
        return x * factor

    @staticmethod
    def backward(ctx, g):
        return g * ctx.saved_tensors[0], None


class TimesWithContext(Times):
    @staticmethod
    def forward(x, factor):
        return x * factor

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(inputs[1])


def holding(t):
    module = nn.Module()
    module.register_buffer("buffer", t)
    module.attribute = t
    return module


def saved_and_loaded(t):
    torch.save(t, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def cubes(x):
    return x.pow(3).sum()


USES = {
    "captured": lambda t: hessian(lambda x: cubes(x * t))(torch.ones(3)),
    "in a list": lambda t: grad(lambda x: torch.stack([x, t]).prod())(torch.ones(3)),
    "argument of grad": lambda t: grad(cubes)(t),
    "argument of vmap": lambda t: vmap(torch.sin)(t),
    "argument of both": lambda t: vmap(grad(cubes))(t),
    "argument of jvp": lambda t: jvp(torch.sin, (t,), (t,)),
    "argument of hessian": lambda t: hessian(cubes)(t),
    "aux of grad": lambda t: grad(lambda x: (x.sum(), t), has_aux=True)(torch.ones(3)),
    "aux of jacrev": lambda t: jacrev(lambda x: (x, t), has_aux=True)(torch.ones(3)),
    "aux of jvp": lambda t: jvp(lambda x: (x, t), (t,), (t,), has_aux=True),
    "Function": lambda t: vmap(grad(lambda x: Times.apply(x, t).sum()))(torch.ones(2, 3)),
    "setup_context": lambda t: grad(lambda x: TimesWithContext.apply(x, t).sum())(torch.ones(3)),
    "buffer": lambda t: grad(lambda x: cubes(x * holding(t).buffer))(torch.ones(3)),
    "copied inside": lambda t: grad(lambda x: cubes(x * copy.deepcopy(t).add_(1)))(torch.ones(3)),
    "copy": copy.copy,
    "deepcopy": lambda t: copy.deepcopy(holding(t)).attribute,
    "pickle": lambda t: pickle.loads(pickle.dumps(t)),
    "save": saved_and_loaded,
    "dlpack": torch.from_dlpack,
    "shared memory": lambda t: torch.tensor(t.share_memory_().is_shared()),
}


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_it_can_be_used(left, use):
    assert_close(use(left), use(table()))


def test_it_prints_as_any_tensor(left):
    assert (repr(left), f"{left}") == (repr(table()), f"{table()}")


def test_a_copy_keeps_its_attributes_and_what_it_shares(left):
    left.notes = ["kept"]
    first, second = copy.deepcopy([left, left[1:]])
    first.zero_()
    assert is_plain(first) and not second.any()
    assert first.notes == ["kept"] and first.notes is not left.notes
    assert pickle.loads(pickle.dumps(left)).notes == ["kept"]
    assert_close(left, table())


def test_the_methods_still_take_other_objects():
    class Other:
        @classmethod
        def __torch_function__(cls, f, types, args, kwargs=None):
            return f.__name__

    assert torch.Tensor.__repr__(Other()) == "__repr__"
    assert torch.Tensor.__deepcopy__(Other(), {}) == "__deepcopy__"


def test_deepcopy_of_a_mapped_constant():
    x = torch.randn(2, 3)
    assert_close(vmap(lambda x: x * copy.deepcopy(x).add_(1), 1)(x), (x * (x + 1)).T)


@pytest.mark.parametrize("transform", [grad, jacfwd])
def test_deepcopy_of_what_is_differentiated_is_refused(transform):
    with pytest.raises(RuntimeError, match="deepcopy would cut"):
        transform(lambda x: copy.deepcopy(x).sum())(torch.ones(3))


def test_copies_of_a_tensor_and_its_view_share_memory_under_a_transform():
    def f(x):
        constant = x.detach() * 1
        whole, head = copy.deepcopy([constant, constant[:2]])
        head.zero_()
        return (whole * x).sum()

    x = torch.randn(2, 3)
    want = x * torch.tensor([0, 0, 1])
    assert_close(grad(f)(x[0]), want[0])
    assert_close(vmap(grad(f))(x), want)
    assert_close(vmap(f)(x), want.square().sum(1))


RESHAPES = {
    "unsqueeze_": lambda t: t.unsqueeze_(0),
    "squeeze_": lambda t: t.unsqueeze_(0).unsqueeze_(2).squeeze_(0).squeeze_(),
    "t_": lambda t: t.unsqueeze_(0).t_(),
    "swapaxes_": lambda t: t.unsqueeze_(1).swapaxes_(0, 1),
    "set_": lambda t: t.set_(torch.ones(2, 2)),
    "set_ to nothing": lambda t: t.set_(),
    "set_ to a storage": lambda t: t.set_(torch.ones(4).untyped_storage()),
    "set_ to a part": lambda t: t.set_(torch.arange(6.0).untyped_storage(), 1, (2, 2), (2, 1)),
    "swapdims_": lambda t: t.unsqueeze_(1).swapdims_(0, 1).transpose_(0, 1).squeeze_((1,)),
    "resize_as_": lambda t: t.resize_as_(torch.ones(1, 3)),
    "resize_": lambda t: t.resize_(2),
    "as_strided_": lambda t: t.as_strided_((2, 1), (1, 1), 1),
    "out": lambda t: torch.add(torch.ones(2, 2), 1, out=t.resize_(0)),
    "one of two outs": lambda t: torch.max(torch.eye(4), 0, out=(t.resize_(0), torch.arange(4)))[0],
}


@pytest.mark.parametrize("reshape", RESHAPES.values(), ids=RESHAPES)
def test_it_can_be_reshaped_in_place(left, reshape):
    want = reshape(table())
    assert reshape(left) is left
    assert (left.shape, left.stride()) == (want.shape, want.stride())
    assert_close(left * 1, want)


def test_it_can_be_reshaped_as_the_argument_of_a_later_grad(left):
    grad(lambda x, kept: (x * kept.unsqueeze_(0)).sum())(torch.ones(()), left)
    assert left.shape == left.clone().shape == (1, 3)


@pytest.mark.parametrize("name", ["unsqueeze_", "t_", "resize_", "out"])
def test_it_can_be_reshaped_inside_a_later_vmap(left, name):
    want = RESHAPES[name](table())
    assert_close(vmap(lambda x: x * RESHAPES[name](left))(torch.ones(1))[0], want)
    assert (left.shape, left.stride()) == (want.shape, want.stride())
    assert_close(left * 1, want)
