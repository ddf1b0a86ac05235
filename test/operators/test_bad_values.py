"""One bad sample raises, and never reaches into its neighbour."""

import pytest
import torch
import torch.nn.functional as F
from torch.func import vmap

from helpers.opinfo_checks import Call, database

X, ONES = torch.arange(12.0).view(3, 4), torch.ones(1)
REFUSALS = (RuntimeError, IndexError, ValueError, TypeError, AssertionError, AttributeError)
BY_INDEX = {
    "take": torch.take,
    "put": lambda x, i: x.put(i, ONES),
    "index_add": lambda x, i: x.index_add(0, i, ONES),
    "index_add_": lambda x, i: x.clone().index_add_(0, i, ONES),
    "index_fill": lambda x, i: x.index_fill(0, i, 1),
    "index_copy_": lambda x, i: x.clone().index_copy_(0, i, ONES),
    "index_reduce": lambda x, i: x.index_reduce(0, i, ONES, "amax"),
    "embedding": lambda x, i: F.embedding(i, x[:, None]),
    "embedding_bag": lambda x, i: F.embedding_bag(i[None], x[:, None]),
    "multi_margin_loss": F.multi_margin_loss,
    "max_unpool": lambda x, i: F.max_unpool1d(x[None, :1], i[None], 4),
    "ctc_loss": lambda x, i: F.ctc_loss(x[None, None], i[None], (1,), (1,)),
    "segment_reduce": lambda x, i: torch.segment_reduce(x, "sum", offsets=F.pad(i + 1, (1, 0))),
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("bad", [4, -5])
@pytest.mark.parametrize("name", BY_INDEX)
def test_an_index_out_of_range(name, bad):
    assert len(vmap(BY_INDEX[name])(X, torch.tensor([[1], [2], [3]]))) == 3
    with pytest.raises((IndexError, RuntimeError), match=r"out of|range|invalid|exceed|negative"):
        vmap(BY_INDEX[name])(X, torch.tensor([[1], [bad], [3]]))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "message,f",
    [
        ("non-negative", lambda x: (x.long() - 1).bincount(minlength=12)),
        ("Pass a minlength", lambda x: x.long().bincount()),
        ("same sum in every sample", lambda x: x.repeat_interleave(x.long())),
        ("output_size|required size", lambda x: x.repeat_interleave(x.long(), output_size=22)),
        ("number of ones in mask", lambda x: x.masked_scatter(x > 6, ONES)),
        ("must be in the range", lambda x: x.quantile(x / 8)),
        ("aweights cannot be negative", lambda x: torch.cov(x, aweights=x - 1)),
        ("var has negative", lambda x: F.gaussian_nll_loss(x, x, x - 1)),
        ("not finite", lambda x: x.log().histc()),
        ("has to be 0", lambda x: F.embedding_bag(x.long() * 0, x[None], x[:1].long())),
        ("sum to data", lambda x: torch.segment_reduce(x, "sum", lengths=x[:1].long())),
        ("overlap add", lambda x: torch.istft(torch.ones(3, 2) + 0j, 4, 4, 4, x, center=False)),
        ("strides", lambda x: F.max_unpool3d(y := x.view(1, 1, 1, 4), y.long() * 0, 2, 0)),
        ("at least 2 dimensions", torch.tril),
        ("not possible", lambda x: X[0].addcmul_(x, x)),
        ("can't be cast", lambda x: x.long().pow_(x)),
        ("broadcast shape", lambda x: x[:1].clone().hypot_(x)),
        ("argwhere has a dynamic shape", torch.argwhere),
        (r"\.item\(\)", lambda x: x.tensor_split(x.long())),
    ],
)
def test_the_error_names_the_cause(message, f):
    with pytest.raises((RuntimeError, ValueError), match=message):
        vmap(f)(X)


def refused(call):
    try:
        call(*call.tensors)
    except REFUSALS:
        return True
    return False


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", [name for name, op in database().items() if op.error_inputs_func])
def test_what_eager_refuses_is_refused(name):
    op = database()[name]
    calls = [Call(op, e.sample_input) for e in op.error_inputs("cpu")]
    calls = [c for c in calls if c.tensors and "out" not in c.sample.kwargs and refused(c)]
    if not calls:
        pytest.skip("its bad inputs have nothing to map")
    for call in calls:
        with pytest.raises(REFUSALS):
            vmap(call)(*(torch.stack([t, t]) for t in call.tensors))
