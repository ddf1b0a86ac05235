"""A family's table of tests. Each kind of row is a function here, and gives several test cases.

`f` is a function of tensors, and each of `makers` makes one of its arguments.
"""

import contextlib
from functools import partial

import pytest
import torch
from torch.func import vmap
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from helpers.opinfo_checks import check_mapped, database, functions, modes_of, samples, subsets
from helpers.oracles import Case, assert_close, loop, normal

DTYPES = {
    "float": (torch.float64, torch.float32),
    "integer": (torch.int64,),
    "complex": (torch.complex128,),
}
# Their integers cannot be reordered and stay valid, or then decide the shape of the result.
FIXED_INTEGERS = {"ctc_loss", "embedding_bag", "_segment_reduce.offsets"}
TWO_ORDERS = [
    "jvp",
    "vjp",
    "jvp jvp",
    "vjp jvp",
    "jvp vjp",
    "vjp vjp",
    "vmap jvp vjp",
    "jvp vmap jvp",
]
THIRD_ORDER = ["vjp vjp vjp", "jvp vjp vjp", "vmap vjp vjp vjp"]
SAMPLES = 24


def table(*rows):
    """The test that runs the rows. A family's file assigns it to `test_table`."""

    @pytest.mark.filterwarnings("ignore::UserWarning")
    @pytest.mark.parametrize("check", [case for row in rows for case in row])
    def test_table(check):
        check()

    return test_table


def _case(label, check, *args):
    return pytest.param(partial(check, *args), id=label)


def opinfos(names):
    """PyTorch's own samples for these names, with every subset of the arguments mapped."""
    return [
        _case(f"{name}-opinfo-{kind}", _check_opinfo, name, kind)
        for name in names.split()
        for kind in DTYPES
    ]


def values(name, f, *makers, empty_too=False):
    """For what the OpInfos do not reach: one vmap, two, and if asked an empty batch."""
    case = Case.of(f, *makers)
    empty = [_case(f"{name}-empty", _check_empty_batch, case)] * empty_too
    return _stacks(f"{name}-values", case, ["vmap", "vmap vmap"], seeds=6) + empty


def gradients(name, f, *makers, empty_too=False):
    """The same, and reverse mode: inside vmap, around it, and through a graph from outside."""
    case = Case.of(f, *makers)
    return [
        *values(name, f, *makers, empty_too=empty_too),
        *_stacks(f"{name}-gradients", case, ["vmap vjp", "vjp vmap", "vmap vmap vjp"], seeds=4),
        _case(f"{name}-outside graph", _check_outside_graph, case),
    ]


def every_order(name, f, *makers, oracle=None, tol=1e-8, third_too=False):
    """First and second derivatives in both modes, against `oracle` in plainer operators."""
    case, label = Case.of(f, *makers, oracle=oracle), f"{name}-derivatives"
    return _stacks(label, case, TWO_ORDERS, 2, tol) + _stacks(
        label, case, THIRD_ORDER * third_too, 1, tol
    )


def large_and_shared(name, f, *makers):
    """The first operand is shared, and must not be copied for each sample. The rest are mapped."""
    return [_case(f"{name}-shared", _check_shared, f, *makers)]


def in_place(name, update):
    """`update(x, index)` writes into a large x, and must make no copy of all samples."""
    return [_case(f"{name}-in place", _check_update, update)]


def in_groups(name, f):
    """`f(x)` on vectors so long that the rule takes them in groups, or one by one."""
    return [
        _case(f"{name}-groups-{count}", _check_groups, f, count, size)
        for count, size in [(3, 70_000), (45, 50_000)]
    ]


def _stacks(label, case, stacks, seeds, tol=1e-9):
    def check(stack):
        for seed in range(seeds):
            case.under(stack, seed).check(tol)

    return [_case(f"{label}-{stack}", check, stack) for stack in stacks]


def _mapped_subsets(call, mode, count):
    chosen = subsets(count)
    # An argument that all samples share cannot be updated from one that they do not.
    if mode == "in-place":
        return [s for s in chosen if 0 in s]
    # These update a tensor in place, and with it a tangent that may be shared.
    if mode == "jvp" and call.op.name.endswith(("quantile", "gaussian_nll_loss")):
        return chosen[-1:]
    if call.op.name == "_batch_norm_with_update":
        return chosen[-1:]
    if call.sample.kwargs.get("max_norm") is not None:
        return [s for s in chosen if 0 in s]
    return chosen


def _is_random(call):
    given = call.sample.kwargs
    if "fractional" in call.op.name:
        return given.get("_random_samples") is None
    return bool(given.get("dropout_p") or ("rrelu" in call.op.name and given.get("training")))


@contextlib.contextmanager
def _one_thread():
    """Where an index repeats, eager's own result can depend on how threads race."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


@_one_thread()
def _check_opinfo(name, kind):
    if name not in database():
        pytest.skip("this release has no samples for it")
    if name == "_chunk_cat" and torch.__version__.startswith("2.6"):
        pytest.skip("this release takes only contiguous tensors")
    op = database()[name]
    dtype = next((d for d in DTYPES[kind] if d in op.supported_dtypes("cpu")), None)
    if dtype is None:
        pytest.skip(f"it takes no {kind}")
    calls = samples(op, dtype, 4 if kind == "float" else 2, lambda c: not _is_random(c))
    if not calls and "fractional" in name:
        pytest.skip("this release's samples are all random")
    assert calls
    for call in calls:
        for mode in modes_of(call):
            tested, oracle, tensors = functions(call, mode)
            for mapped in _mapped_subsets(call, mode, len(tensors)):
                check_mapped(
                    tested, oracle, tensors, mapped, vary_integers=name not in FIXED_INTEGERS
                )


def _check_empty_batch(case):
    args = case.arguments()
    got = vmap(case.tested)(*(x.expand(0, *x.shape) for x in args))
    assert [y.shape for y in got] == [(0, *y.shape) for y in case.tested(*args)]


def _check_outside_graph(case):
    args = [x.requires_grad_(x.is_floating_point()) for x in case.arguments()]
    y = case.tested(*args)[0]

    def pull_back(g):
        wanted = [x for x in args if x.requires_grad]
        grads = torch.autograd.grad(y, wanted, g, retain_graph=True, allow_unused=True)
        return [g for g in grads if g is not None]

    cotangents = normal(3, *y.shape)()
    assert_close(vmap(pull_back)(cotangents), loop(pull_back)(cotangents))


class LargestResult(TorchDispatchMode):
    """The most bytes that any operator has allocated for a result."""

    bytes = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        def storages(tree):
            return [t.untyped_storage() for t in tree_leaves(tree) if isinstance(t, torch.Tensor)]

        result = op(*args, **(kwargs or {}))
        known = {s.data_ptr() for s in storages(args)}
        self.bytes = max(
            [self.bytes, *(s.nbytes() for s in storages(result) if s.data_ptr() not in known)]
        )
        return result


def _check_shared(f, shared, *makers):
    shared = shared().requires_grad_()
    mapped = [torch.stack([make() for _ in range(SAMPLES)]) for make in makers]

    def run(each):
        y = each(f, (None, *[0] * len(mapped)))(shared, *mapped)
        return y, torch.autograd.grad(y.sin().sum(), shared)

    with LargestResult() as largest:
        got = run(vmap)
    assert_close(got, run(loop), 1e-7)
    assert largest.bytes < SAMPLES // 3 * shared.nbytes


def _check_update(update):
    x, index = normal(SAMPLES, 400, 170)(), torch.randint(4, (SAMPLES, 3))
    want = x.clone()
    loop(update)(want, index)
    with LargestResult() as largest:
        vmap(update)(x, index)
    assert_close(x, want)
    assert largest.bytes < x.nbytes / 8


def _check_groups(f, count, size):
    x = normal(size, count)()
    assert_close(vmap(f, 1)(x), loop(f, 1)(x))
