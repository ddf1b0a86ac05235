"""The state of a level lasts exactly as long as that level."""

import threading

import pytest
import torch
from torch.func import functionalize, grad, jvp, vmap

from torch_batchrules.transforms.core import levels

TRANSFORMS = {
    "vmap": lambda f, x: vmap(f)(x),
    "vmap with an out_dim": lambda f, x: vmap(f, out_dims=-1)(x),
    "grad": lambda f, x: grad(f)(x),
    "jvp": lambda f, x: jvp(f, (x,), (x,)),
    "vjp": lambda f, x: torch.func.vjp(f, x),
}
each_transform = pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)


class Notes(list):
    pass


def noting(seen, name):
    def f(x):
        seen.append([*levels.state(1).part(Notes)])
        levels.state(1).part(Notes).append(name)
        levels.at_exit(1, lambda: seen.append(f"end of {name}"))
        return x.sum()

    return f


@each_transform
def test_each_call_has_a_new_state(transform):
    seen = []
    for name in "ab":
        transform(noting(seen, name), torch.ones(2))
    assert seen == [[], "end of a", [], "end of b"]


@each_transform
def test_exits_run_after_an_error(transform):
    seen = []
    with pytest.raises(ZeroDivisionError):
        transform(lambda x: (noting(seen, "a")(x), 1 / 0), torch.ones(2))
    assert seen == [[], "end of a"]


@each_transform
@pytest.mark.parametrize("leave", [levels.outside, levels.lowered])
def test_a_level_that_reuses_the_number_has_its_own_state(transform, leave):
    seen, plain = [], torch.ones(2)

    def outer(x):
        noting(seen, "outer")(x)
        with leave():
            transform(noting(seen, "inner"), plain)
        seen.append([*levels.state(1).part(Notes)])
        return x.sum()

    transform(outer, plain)
    assert seen == [[], [], "end of inner", ["outer"], "end of outer"]


def test_the_state_of_functionalize_does_not_reach_the_next_transform():
    seen = []
    functionalize(noting(seen, "a"))(torch.ones(2))
    grad(noting(seen, "b"))(torch.ones(2))
    assert seen == [[], "end of a", [], "end of b"]


def test_threads_have_their_own_states():
    seen = []

    def outer(x):
        noting(seen, "outer")(x)
        thread = threading.Thread(target=lambda: grad(noting(seen, "other"))(torch.ones(2)))
        thread.start()
        thread.join()
        return x.sum()

    grad(outer)(torch.ones(2))
    assert seen == [[], [], "end of other", "end of outer"]
