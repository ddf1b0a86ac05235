"""Spoils each argument of valid calls to our operators, and says what goes wrong.

As a program it prints each call before making it, so that the last line names one that crashes.
"""

import re
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path

import torch
from torch.func import vmap
from torch.utils._pytree import tree_leaves, tree_map

FUNCTIONS = Path(__file__).parents[2] / "aten_native/native_functions.yaml"
RELU, TANH, LSTM, GRU = range(4)
# A tensor is written as its shape, with a letter for each size. 4h is four times h.
SIZES = {"g": 2, "n": 5, "t": 3, "i": 6, "h": 9, "p": 7, "k": 2}
VALID = {
    "_rnn_scan": [
        ("g n t i", "g n h", None, "g h i", "g h h", "g h", None, None, TANH, False),
        ("g n t i", "g n h", None, "g 3h i", "g 3h h", None, "g 3h", None, GRU, True),
        ("g n t i", "g n p", "g n h", "g 4h i", "g 4h p", "g 4h", "g 4h", "g p h", LSTM, False),
    ],
    "_rnn_linear_scan": [
        ("g n t h", None, None, None, "g n t h", None, "g h h", None, RELU, False, False),
        (None, None, "g n t 4h", None, "g n t 4h", "g n t h", "g 3h h", None, GRU, True, True),
        *(
            (
                *("g n t p", "g n t h", "g n t 4h", "g n t h", "g n t 4h", "g n t h"),
                *("g 4h p", "g p h", LSTM, False, transpose),
            )
            for transpose in (False, True)
        ),
    ],
    "_rnn_cell_hvp": [
        ("h", None, "h", None, "h", None, TANH),
        ("n 4h", "n h", "n h", None, None, "n h", GRU),
        ("n t 4h", "n t h", "n t h", "n t h", "n t 4h", "n t h", LSTM),
    ],
    "_rnn_weight_grad": [("g n h", "g n i")],
    "_linalg_cofactor": [("n t t", "n 0 t t"), ("t t", "n k t t")],
    "_linalg_small_lu": [("n t t",), ("h h",)],
    "_linalg_small_solve": [("n t t", "n t k"), ("g n h h", "g n h i")],
    "_linalg_small_det": [("n t t",), ("h h",)],
    "_linalg_small_slogdet": [("n t t",), ("h h",)],
    "_block_diag_batched": [(["n t k", "n i h"],), (["t k"],)],
    "_cdist_gradient": [("n t", "n h", "t h", 2.0, "n t"), ("g n t", "n i", "g t i", 1.5, "g n t")],
}


def operators() -> list[str]:
    return re.findall(r"^- func: +([\w.]+)", FUNCTIONS.read_text(), re.M)


def arguments(call, sizes=SIZES, dtype=torch.float64):
    def make(shape):
        if not isinstance(shape, str):
            return shape
        dims = (re.fullmatch(r"(\d*)([a-z]?)", dim) for dim in shape.split())
        return torch.rand([int(d[1] or 1) * sizes.get(d[2], 1) for d in dims], dtype=dtype) + 0.1

    return tree_map(make, list(call))


def disguises(t):
    """Tensors that must give the result of their plain copies."""
    yield "zero tensor", torch._efficientzerotensor(t.shape, dtype=t.dtype)
    yield "negated view", torch._neg_view(-t)
    yield "expanded", t.new_full((), 0.5).expand(t.shape)
    yield "spaced out", torch.stack([t, t], -1)[..., 1]
    back = list(reversed(range(t.dim())))
    yield "column-major", t.permute(back).contiguous().permute(back)


def misfits(t):
    """Tensors that no operator takes."""
    yield "sparse", t.to_sparse()
    yield "nested", torch.nested.nested_tensor([t, t])
    yield "quantized", torch.quantize_per_tensor(t.float(), 0.1, 0, torch.quint8)
    if torch.backends.mkldnn.is_available():
        yield "oneDNN", t.float().to_mkldnn()
    if t.dim() == 2:
        yield "compressed", t.to_sparse_csr()


def other_tensors(t):
    """Tensors that some calls take, and most do not."""
    yield "None", None
    yield "0-D", t.new_ones(())
    yield "a dimension more", torch.stack([t, t])
    yield "a dimension fewer", t.sum(0)
    yield "meta", t.to("meta")
    for dtype in (torch.float32, torch.complex128, torch.int64):
        yield str(dtype), t.to(dtype)
    for dim, size in enumerate(t.shape):
        for other in {0, 1, size + 1} - {size}:
            yield f"size {other} at {dim}", t.new_ones((*t.shape[:dim], other, *t.shape[dim + 1 :]))


def variants(value, like) -> Iterator[tuple[str, object, str]]:
    """A name, a value in place of this one, and whether it "works", "raises" or may do "either"."""
    if isinstance(value, torch.Tensor):
        yield from ((name, t, "works") for name, t in disguises(value))
        yield from ((name, t, "raises") for name, t in misfits(value))
        yield from ((name, t, "either") for name, t in other_tensors(value))
    elif isinstance(value, list):
        yield "no items", [], "raises"
        for i, item in enumerate(value):
            for name, other, outcome in variants(item, like):
                yield f"item {i} {name}", [*value[:i], other, *value[i + 1 :]], outcome
    elif value is None:
        yield from (("given", t, "either") for t in like)
    elif isinstance(value, bool):
        yield "flipped", not value, "works"
    elif isinstance(value, int):
        yield from ((str(n), n, "raises") for n in (-1, 4, 2**32 + 2, -(2**63)))
        yield from ((str(n), n, "either") for n in range(4))
    else:
        yield from ((str(x), x, "raises") for x in (-1.0, float("nan")))
        yield from ((str(x), x, "works") for x in (0.0, float("inf")))


def on_tensors(f, args):
    return tree_map(lambda x: f(x) if isinstance(x, torch.Tensor) else x, args)


def is_plain(x):
    return not isinstance(x, torch.Tensor) or (
        x.layout == torch.strided and x.is_cpu and not (x.is_nested or x.is_quantized)
    )


def attempt(f, *args):
    """The results, or None after a refusal."""
    try:
        return tree_leaves(f(*args))
    except (RuntimeError, ValueError, IndexError, TypeError) as error:
        assert "INTERNAL ASSERT" not in str(error), str(error).splitlines()[0]
        return None


def under_vmap(op, args, mapped):
    """The second of two equal samples. The arguments at `mapped` are mapped."""
    inputs = [
        on_tensors(lambda t: torch.stack([t, t]), arg) if i in mapped else arg
        for i, arg in enumerate(args)
    ]
    dims = tuple(
        tree_map(lambda x, i=i: 0 if torch.is_tensor(x) and i in mapped else None, arg)
        for i, arg in enumerate(args)
    )
    return on_tensors(lambda t: t[1], vmap(op, dims)(*inputs))


def assert_same(got, want):
    assert got is not None, "it was refused"
    assert [(t.shape, t.dtype) for t in got] == [(t.shape, t.dtype) for t in want], "other shapes"
    for a, b in zip(got, want, strict=True):
        tolerance = 1e-6 if a.dtype in (torch.float64, torch.complex128) else 1e-2
        if a.is_floating_point() and not a.is_meta:
            # Whether LAPACK gives NaN or infinity for a singular system depends on the layout.
            a, b = (t.where(t.isfinite(), torch.nan) for t in (a, b))
        same = a.is_meta or torch.allclose(a, b, tolerance, tolerance, equal_nan=True)
        assert same, "other values"


def check(op, args, outcome, spoiled=None):
    """Eager is the measure for the Meta kernel, for inference mode and for vmap."""
    want = attempt(op, *args)
    assert outcome != "raises" or want is None, "it was accepted"
    if outcome == "works" or want is not None:
        dense = on_tensors(lambda t: t.new_empty(t.shape).copy_(t), args)
        assert_same(want, tree_leaves(op(*dense)))
    # Without autograd, which refuses some arguments before the kernel sees them.
    with torch._C._AutoDispatchBelowAutograd():
        assert (attempt(op, *args) is None) == (want is None), "only autograd refuses it"
    tensors = {i for i, arg in enumerate(args) if any(map(torch.is_tensor, tree_leaves(arg)))}
    if all(map(is_plain, tree_leaves(args))):
        on_meta = attempt(op, *on_tensors(lambda t: torch.empty_like(t, device="meta"), args))
        if want is not None:
            assert_same(on_meta, want)
        elif on_meta is not None:
            # A CPU kernel may lack a dtype that another device's has.
            assert on_meta[0].dtype in (torch.bfloat16, torch.complex128), (
                "the Meta kernel accepts it"
            )
        subsets = [tensors - {spoiled}, tensors & {spoiled}]
    else:
        subsets = [] if spoiled is None else [tensors - {spoiled}]
    for mapped in filter(None, subsets):
        got = attempt(under_vmap, op, args, mapped)
        if want is None:
            assert got is None, "vmap accepts it"
        else:
            assert_same(got, want)


def cases(name):
    for call in VALID[name]:
        args = arguments(call)
        yield f"{call}", args, "works", None
        for convert in (torch.Tensor.to_sparse, lambda t: torch.nested.nested_tensor([t, t])):
            yield f"{call}, none strided", on_tensors(convert, args), "raises", None
        like = {t.shape: t for t in args if torch.is_tensor(t)}.values()
        for i, value in enumerate(args):
            for what, other, outcome in variants(value, like):
                yield (
                    f"{call}, argument {i}: {what}",
                    [*args[:i], other, *args[i + 1 :]],
                    outcome,
                    i,
                )
        for letter in sorted(SIZES.keys() & set(str([x for x in tree_leaves(call) if x]))):
            for size in (0, 1, 17):
                sized = arguments(call, SIZES | {letter: size})
                yield f"{call}, {letter} = {size}", sized, "either", None
        for dtype in (torch.float32, torch.bfloat16, torch.int32, torch.bool):
            yield (
                f"{call}, all {dtype}",
                on_tensors(lambda t, d=dtype: t.to(d), args),
                "either",
                None,
            )
        conjugated = on_tensors(torch.conj, arguments(call, dtype=torch.complex128))
        yield f"{call}, all conjugated", conjugated, "either", None


def main() -> int:
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    faults = []
    for name in sys.argv[1:] or operators():
        for what, *case in cases(name):
            print(name, what, flush=True)
            try:
                check(getattr(torch.ops.aten, name), *case)
            except AssertionError as fault:
                faults.append(f"{name} {what}: {fault}")
    print(*faults, sep="\n", file=sys.stderr)
    return bool(faults)


if __name__ == "__main__":
    import torch_batchrules  # noqa: F401

    sys.exit(main())
