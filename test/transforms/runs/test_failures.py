"""An operator that raises for some samples sends only those into the function's handler."""

import pytest
import torch
import torch.nn.functional as F
from torch import distributions as D
from torch.func import grad, vmap

from helpers.oracles import assert_close, loop, normal
from helpers.programs import Counted, check, fallback_on, first_order


def add_at(x, n):
    y = x.clone()
    y.index_put_((torch.stack([n * 0, n]),), x[0], accumulate=True)
    return y


#: Each raises unless n is 0 or 1.
RISKS = {
    "cholesky": lambda x, n: x * torch.linalg.cholesky(torch.eye(2) * (1.5 - n)).sum(),
    "inverse": lambda x, n: x @ torch.linalg.inv(torch.eye(2) * (n < 2)),
    "index": lambda x, n: x * x[n],
    "narrow": lambda x, n: x * x.narrow(0, n, 1),
    "embedding": lambda x, n: x * F.embedding(n, torch.eye(2)),
    "one_hot": lambda x, n: x * F.one_hot(n, 2),
    "division": lambda x, n: x * (4 // (n < 2).long()),
    "distribution": lambda x, n: D.Normal(0.0, 1.5 - n, validate_args=True).log_prob(x),
    "in place": add_at,
}


def guarded(risk):
    def f(x, n):
        try:
            return risk(x, n)
        except (RuntimeError, IndexError, ValueError):
            return x.sin()

    return f


@pytest.mark.parametrize("risk", RISKS.values(), ids=RISKS)
@pytest.mark.parametrize("ns", [[0, 1, 3, 0, 1, 0], [3, 2, 1, 3, 2, 2]], ids=["few", "most"])
def test_only_the_failing_samples_are_handled(risk, ns):
    if torch.get_default_device().type != "cpu":
        pytest.skip("a device's kernels do not raise for these")
    xs, ns, f = torch.randn(6, 2), torch.tensor(ns), guarded(risk)
    with fallback_on():
        assert_close(vmap(f)(xs, ns), loop(f)(xs, ns))
        assert_close(vmap(vmap(f))(xs.view(2, 3, 2), ns.view(2, 3)).view(6, 2), loop(f)(xs, ns))


def jittered(a, w):
    matrix = torch.diag(a * w)
    try:
        return (torch.linalg.cholesky(matrix),)
    except torch.linalg.LinAlgError:
        return (torch.linalg.cholesky(matrix + 30 * torch.eye(1)),)


@first_order
def test_under_each_transform(stack):
    with fallback_on():
        check(stack, jittered, normal(1), normal(1))


def test_an_error_that_all_have_does_not_split():
    f = Counted(guarded(lambda x, n: x @ torch.ones(5)))
    xs = torch.randn(500, 2)
    assert_close(vmap(f)(xs, xs), xs.sin())
    assert f.calls == 1


def test_an_error_that_nothing_handles_is_eagers_and_names_the_sample():
    matrices = torch.eye(2) * torch.tensor([1.0, 1, -1, 1]).view(4, 1, 1)
    with pytest.raises(torch.linalg.LinAlgError, match="not positive-definite") as raised:
        vmap(grad(lambda a: torch.linalg.cholesky(a).sum()))(matrices)
    assert "[2]" in raised.value.__notes__[0]


def test_a_function_in_numpy_that_raises_for_one_sample(loops):
    class Root(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            if (value := x.cpu().numpy().item()) < 0:
                raise ValueError(value)
            return x.new_tensor(value**0.5)

    xs = torch.tensor([4.0, -1, 9])
    f = guarded(lambda x, _: Root.apply(x))
    assert_close(vmap(f)(xs, xs), loop(f)(xs, xs))
