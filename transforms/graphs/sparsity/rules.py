"""For each known ATen operator, the operands' elements on which each result's element depends.

A rule gets a tensor of sets (see `sets`) in place of each tensor argument, and returns one that
broadcasts to each result. It may name too many inputs, and never too few. It reads no floating
point value, so a zero at one point is never taken for a zero everywhere.
"""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...core import internals
from .sets import NONE, Sets, without_repeats


@dataclass
class Call:
    op: internals.OpOverload
    sets: Sets
    #: All arguments by name, with tensors of sets in place of the tensors.
    args: dict[str, Any]
    #: The values of the tensors in `READS`, where they hold at every point. Others are None.
    known: dict[str, Any]
    #: The shapes of the results.
    shapes: list[torch.Size]
    #: Whether the argument `indices` holds a mask, which stands for several dims.
    has_masks: bool = False

    def operands(self) -> list[Tensor]:
        return [x for x in internals.tree_leaves(self.args) if isinstance(x, Tensor)]

    def first(self) -> Tensor:
        return self.operands()[0]


#: A single tensor serves for all results. None says that the rule does not cover this call.
Rule = Callable[[Call], Tensor | Sequence[Tensor] | None]

_RULES: dict[str, Rule] = {}
#: For each operator, the arguments whose values its rule reads: indices, masks and sparse matrices.
READS: dict[str, tuple[str, ...]] = {}
#: The operators that choose between their operands by a mask.
SELECTIONS = "where", "masked_fill"
MASK_TYPES = torch.bool, torch.uint8


def name_of(op: internals.OpOverload) -> str:
    """Returns "add" for any overload of aten.add and aten.add_, and "" outside ATen."""
    return op.overloadpacket.__name__.removesuffix("_") if op.namespace == "aten" else ""


def _rule(names: str, reads: str = "") -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(names.split(), rule))
        READS.update(dict.fromkeys(names.split(), tuple(reads.split())))
        return rule

    return register


def _by_rank(names: str) -> str:
    return " ".join(name.format(rank) for name in names.split() for rank in (1, 2, 3))


@functools.cache
def rule_for(op: internals.OpOverload) -> Rule | None:
    if any(argument.is_out for argument in internals.schema(op).arguments):
        return None
    is_pointwise = name_of(op) and torch.Tag.pointwise in op.tags
    return _RULES.get(name_of(op), pointwise if is_pointwise else None)


_LINEAR = {
    "add", "addcdiv", "addcmul", "clone", "complex", "conj_physical", "div", "lerp", "mean", "mul",
    "nansum", "neg", "rsub", "sub", "sum", "_conj_physical", "_to_copy",
}  # fmt: skip


def may_be_linear(op: internals.OpOverload) -> bool:
    """Returns False for an operator with which a hook may clip a gradient, such as clamp."""
    name = name_of(op)
    return rule_for(op) not in (pointwise, _reducing) or name in _LINEAR or "backward" in name


def is_product(op: internals.OpOverload) -> bool:
    """Returns whether it is a matrix product, whose rule reads only a sparse factor's entries."""
    return rule_for(op) is _matrix_product


def dense(call: Call) -> Tensor:
    """Makes every element depend on all operands, which is right for any operator."""
    return call.sets.union(map(call.sets.whole, call.operands()))


# Element by element. Most such operators have a tag that says so.


@_rule(
    "_to_copy clone _conj_physical complex polar rsub floor_divide lerp _prelu_kernel "
    "_prelu_kernel_backward native_dropout_backward log_sigmoid_backward elu_backward "
    "gelu_backward hardshrink_backward hardsigmoid_backward hardswish_backward hardtanh_backward "
    "leaky_relu_backward mish_backward softplus_backward softshrink_backward mse_loss_backward "
    "huber_loss_backward smooth_l1_loss_backward soft_margin_loss_backward "
    "binary_cross_entropy_backward rrelu_with_noise_backward"
)
def pointwise(call: Call) -> Tensor:
    return call.sets.union(call.operands())


@_rule("copy fill zero")
def _overwriting(call: Call) -> Tensor:
    return call.sets.union(call.operands()[1:])


@_rule("where", reads="condition")
def _where(call: Call) -> Tensor:
    if (mask := call.known["condition"]) is None or len(call.operands()) != 3:
        return call.sets.union(call.operands())
    return torch.where(mask.bool(), call.args["self"], call.args["other"])


@_rule("masked_fill", reads="mask")
def _masked_fill(call: Call) -> Tensor:
    if (mask := call.known["mask"]) is None:
        return call.sets.union(call.operands())
    return torch.where(mask, call.sets.union(call.operands()[2:]), call.args["self"])


# Operators that move elements. Running one on the sets' numbers moves those in the same way.


def _moved(op: Callable[..., Any], args: Iterable[Any], **kwargs: Any) -> Any:
    """Runs an operator on sets or positions, in float64 since some take no integers."""
    given = internals.tree_map_only(Tensor, lambda x: x.double().contiguous(), [*args])
    return internals.tree_map_only(Tensor, Tensor.long, op(*given, **kwargs))


@_rule(
    "cat stack roll flip rot90 repeat tril triu diag_embed block_diag _block_diag_batched im2col "
    "slice_scatter select_scatter diagonal_scatter slice_backward select_backward "
    "diagonal_backward pixel_shuffle pixel_unshuffle channel_shuffle alias_copy diagonal_copy "
    "expand_copy narrow_copy permute_copy select_copy slice_copy split_copy split_with_sizes_copy "
    "squeeze_copy t_copy transpose_copy unbind_copy unfold_copy unsqueeze_copy "
    + _by_rank("reflection_pad{}d replication_pad{}d")
    + " "
    + _by_rank("upsample_nearest{}d _upsample_nearest_exact{}d")
)
def _moving(call: Call) -> Tensor | Sequence[Tensor]:
    result: Tensor | Sequence[Tensor] = _moved(call.op, call.args.values())
    return result


@_rule("constant_pad_nd")
def _constant_pad(call: Call) -> Tensor:
    return torch.constant_pad_nd(call.args["self"], call.args["pad"], NONE)


def _positions(shape: Sequence[int]) -> Tensor:
    return torch.arange(math.prod(shape)).view(shape)


def _summed_into(call: Call, places: Tensor, sets: Tensor) -> Tensor:
    """Returns the result, if each element of `sets` goes to its place in the flattened result."""
    shape = call.shapes[0]
    return call.sets.by_group(places, sets, shape.numel()).view(shape)


@_rule(
    "unfold_backward col2im "
    + _by_rank("reflection_pad{}d_backward replication_pad{}d_backward")
    + " "
    + _by_rank("upsample_nearest{}d_backward _upsample_nearest_exact{}d_backward")
)
def _moving_back(call: Call) -> Tensor | None:
    """Handles the transpose of a move, by asking the move where each element came from."""
    name, sets = name_of(call.op), call.first()
    forward = getattr(torch.ops.aten, name.removesuffix("_backward").replace("col2im", "im2col"))
    if any(x.any() for x in call.operands()[1:]):
        return None
    options = [*call.args.values()][1:]
    # The argument that gives the size of the move's input.
    del options[1 if "upsample" in name else 0]
    # Padding, which comes from no element, gives 0.
    places = _moved(forward, [_positions(call.shapes[0]) + 1, *options]).view(sets.shape) - 1
    return _summed_into(call, places.clamp(min=0), sets.where(places >= 0, NONE))


# Indexing. A selection says which elements an operator reads, or which it writes.


@dataclass
class _Selection:
    #: Takes the selected elements of a tensor, with 0 for each index that is not known.
    take: Callable[[Tensor], Tensor]
    #: The dims whose index is not known, so that any element along them may be selected.
    free_dims: list[int]


def _select_by_indices(call: Call) -> _Selection | None:
    indices: list[Tensor | None] = []
    free_dims, dim = [], 0
    for given, known in zip(call.args["indices"], call.known["indices"], strict=True):
        if given is not None and known is None:
            if call.has_masks:
                return None
            free_dims.append(dim)
            known = torch.zeros_like(given)
        indices.append(known)
        dim += known.dim() if known is not None and known.dtype in MASK_TYPES else 1
    return _Selection(lambda x: torch.ops.aten.index(x, indices), free_dims)


def _select(call: Call) -> _Selection | None:
    if "indices" in call.args and isinstance(call.args["indices"], list | tuple):
        return _select_by_indices(call)
    key = "index" if "index" in call.args else "indices"
    name, dim, known = name_of(call.op), call.args.get("dim", 0), call.known[key]
    index = torch.zeros_like(call.args[key]) if known is None else known.long()
    if name in ("take", "put"):
        return None if known is None else _Selection(lambda x: x.take(index), [])
    free_dims = [dim] if known is None else []
    if name.startswith(("gather", "scatter")):
        return _Selection(lambda x: x.gather(dim, index), free_dims)
    if name.startswith("embedding"):
        return _Selection(lambda x: x[index], free_dims)
    # Of these operators only index_fill takes negative indices.
    return _Selection(lambda x: x.index_select(dim, index % _size(x, dim)), free_dims)


def _size(x: Tensor, dim: int) -> int:
    return max(x.shape[dim], 1) if x.dim() else 1


@_rule("index _unsafe_index index_select gather take embedding", reads="index indices")
def _gathering(call: Call) -> Tensor | None:
    if (selection := _select(call)) is None:
        return None
    sets = call.first()
    return selection.take(call.sets.along(sets, selection.free_dims).expand_as(sets))


@_rule(
    "index_put _index_put_impl _unsafe_index_put index_add index_copy index_fill index_reduce "
    "scatter scatter_add scatter_reduce put embedding_dense_backward",
    reads="index indices",
)
def _scattering(call: Call) -> Tensor | None:
    name, args = name_of(call.op), call.args
    if (selection := _select(call)) is None:
        old, *others = call.operands()
        return call.sets.union([old, *map(call.sets.whole, others)])
    places = selection.take(_positions(call.shapes[0]))
    keys = "values", "source", "src", "value", "grad_output"
    new = next(args[key] for key in keys if key in args)
    if not isinstance(new, Tensor):
        new = torch.tensor(NONE)
    elif name.startswith("scatter") and new.dim() == places.dim():
        new = new[tuple(map(slice, places.shape))]
    elif new.numel() == places.numel():
        new = new.reshape(places.shape)
    elif name.startswith("scatter") and new.dim():
        return None
    new = call.sets.along(_summed_into(call, places, new), selection.free_dims)

    old = args.get("self", torch.tensor(NONE))
    combines = "add" in name or "reduce" in args or args.get("accumulate") or "self" not in args
    if not combines and not selection.free_dims:
        old = old.flatten().index_fill(0, places.flatten(), NONE).view(old.shape)
    return call.sets.union([old, new])


@_rule("masked_select", reads="mask")
def _masked_select(call: Call) -> Tensor | None:
    return None if (mask := call.known["mask"]) is None else call.first().masked_select(mask)


@_rule("masked_scatter", reads="mask")
def _masked_scatter(call: Call) -> Tensor:
    if (mask := call.known["mask"]) is None:
        return call.sets.union([call.first(), call.sets.whole(call.args["source"])])
    return call.first().masked_scatter(mask, call.args["source"])


# Operators that work along some dims, and keep the others apart.


def _dims(call: Call) -> list[int]:
    dims = call.args.get("dim")
    return [dims] if isinstance(dims, int) else list(dims or range(call.first().dim()))


@_rule("sum nansum mean prod amax amin std var logsumexp linalg_vector_norm any all")
def _reducing(call: Call) -> Tensor:
    return call.sets.along(call.first(), _dims(call)).reshape(call.shapes[0])


@_rule(
    "cumsum cumprod logcumsumexp sort _softmax _log_softmax _softmax_backward_data "
    "_log_softmax_backward_data _fft_c2c _fft_c2r _fft_r2c linalg_cross glu glu_backward glu_jvp"
)
def _mixing(call: Call) -> Tensor | None:
    if len({x.dim() for x in call.operands()}) > 1:
        return None
    return call.sets.union(call.sets.along(x, _dims(call)) for x in call.operands())


@_rule("native_layer_norm_backward")
def _layer_norm_backward(call: Call) -> list[Tensor] | None:
    cotangent, *others = call.operands()
    if any(x.any() for x in others):
        return None
    rows = call.sets.along(cotangent, range(-len(call.args["normalized_shape"]), 0))
    is_inputs = call.args["output_mask"][0]
    return [rows if is_inputs and not i else dense(call) for i in range(len(call.shapes))]


@_rule("nll_loss_backward nll_loss2d_backward")
def _nll_loss_backward(call: Call) -> Tensor | None:
    cotangent, *others = call.operands()
    if any(x.any() for x in others):
        return None
    is_for_each = cotangent.dim() and cotangent.dim() == len(call.shapes[0]) - 1
    return cotangent.unsqueeze(1) if is_for_each else call.sets.whole(cotangent)


@_rule("cudnn_grid_sampler_backward grid_sampler_2d_backward grid_sampler_3d_backward")
def _grid_sample_backward(call: Call) -> list[Tensor] | None:
    cotangent = call.args["grad_output"]
    if any(x.any() for x in call.operands() if x is not cotangent):
        return None
    to_image = call.sets.along(cotangent, range(2, cotangent.dim()))
    to_grid = call.sets.along(cotangent, [1]).movedim(1, -1)
    return [to_image, to_grid][-len(call.shapes) :]


@_rule("_cdist_backward _cdist_gradient")
def _cdist_backward(call: Call) -> Tensor | None:
    cotangent, *others = call.operands()
    if any(x.any() for x in others) or cotangent.shape[:-1] != call.shapes[0][:-1]:
        return None
    return call.sets.along(cotangent, [-1])


@_rule("native_batch_norm_backward")
def _batch_norm_backward(call: Call) -> list[Tensor] | None:
    cotangent, *others = call.operands()
    if any(x.any() for x in others) or not call.args["output_mask"][0]:
        return None
    channels = call.sets.along(cotangent, set(range(cotangent.dim())) - {1})
    to_input = channels if call.args["train"] else cotangent
    return [to_input, *(channels.reshape(-1) for _ in call.shapes[1:])]


@_rule(
    "linalg_solve_triangular linalg_lu_solve _linalg_solve_ex _linalg_small_solve cholesky_solve "
    "_cholesky_solve_helper triangular_solve linalg_matrix_exp linalg_inv_ex"
)
def _for_each_matrix(call: Call) -> list[Tensor] | None:
    rank = max(x.dim() for x in call.operands())
    varying = [x for x in call.operands() if x.any()]
    # A right-hand side of lower rank may be a batch of vectors.
    if any(x.dim() != rank for x in varying):
        return None
    # A solve keeps the columns of its right-hand side apart, or the rows if it is on the right.
    is_in_sides = len(varying) == 1 and varying[0] is call.args.get("B")
    dims = [-2 if call.args.get("left", True) else -1] if is_in_sides else [-2, -1]
    matrices = call.sets.union(call.sets.along(x, dims) for x in varying)
    return [
        matrices if len(shape) == rank and not i else dense(call)
        for i, shape in enumerate(call.shapes)
    ]


def _linked(call: Call, sets: Tensor, dim: int, size: int, to: Tensor, of: Tensor) -> Tensor:
    """Gives `dim` a new size. Position to[k] of the result depends on position of[k] of `sets`."""
    rest = without_repeats(sets.movedim(dim, 0))
    rest = rest.expand(sets.shape[dim], *rest.shape[1:])
    places = _positions([size, *rest.shape[1:]])
    linked = call.sets.by_group(places[to], rest[of], places.numel()).view(places.shape)
    return linked.expand(size, *sets.movedim(dim, 0).shape[1:]).movedim(0, dim)


@_rule(
    "mm bmm mv addmm baddbmm addmv _sparse_addmm",
    reads="self mat mat1 mat2",
)
def _matrix_product(call: Call) -> Tensor:
    *added, left, right = call.operands()
    *_, left_entries, right_entries = (
        call.known.get(name) for name, x in call.args.items() if isinstance(x, Tensor)
    )
    is_vector = right.dim() == 1
    right = right[:, None] if is_vector else right
    if left_entries is None:
        columns = call.sets.along(right, [-2])
    else:
        columns = _linked(call, right, 0, left.shape[0], *left_entries)
    if right_entries is None:
        rows = call.sets.along(left, [-1])
    else:
        rows = _linked(call, left, 1, right.shape[1], *right_entries.flip(0))
    product = call.sets.union([rows, columns])
    return call.sets.union([*added, product.squeeze(-1) if is_vector else product])


# Sliding windows.


def _windows(
    call: Call, sets: Tensor, shape: Sequence[int], kernel: Sequence[int], is_transposed: bool
) -> Tensor:
    """Spreads the sets over the windows of a convolution or a pool, one spatial dim at a time."""

    def option(name: str, dim: int, default: int) -> int:
        values = call.args.get(name)
        return int(values[max(dim, -len(values))]) if values else default

    for dim in range(-len(kernel), 0):
        stride = option("stride", dim, kernel[dim])
        windows, length = (shape[dim], sets.shape[dim])[:: -1 if is_transposed else 1]
        window, tap = torch.cartesian_prod(torch.arange(windows), torch.arange(kernel[dim])).T
        place = window * stride - option("padding", dim, 0) + tap * option("dilation", dim, 1)
        is_inside = (place >= 0) & (place < length)
        to, of = (place, window) if is_transposed else (window, place)
        sets = _linked(call, sets, dim, shape[dim], to[is_inside], of[is_inside])
    return sets


def _convolved(call: Call, sets: Tensor, shape: torch.Size, is_transposed: bool) -> Tensor:
    groups = call.args["groups"]
    sets = call.sets.along(sets.unflatten(1, (groups, -1)), [2]).squeeze(2)
    sets = _windows(call, sets, shape, call.args["weight"].shape[2:], is_transposed)
    return sets.repeat_interleave(shape[1] // groups, 1)


@_rule("convolution")
def _convolution(call: Call) -> Tensor | None:
    image, *weights = call.operands()
    if image.dim() != weights[0].dim():
        return None
    spread = _convolved(call, image, call.shapes[0], call.args["transposed"])
    if call.args["transposed"]:
        return call.sets.union([spread, *map(call.sets.whole, weights)])
    channels = (call.sets.along(w.reshape(len(w), -1), [1]) for w in weights)
    ones = [1] * (image.dim() - 2)
    return call.sets.union([spread, *(c.reshape(-1, *ones) for c in channels)])


@_rule("convolution_backward")
def _convolution_backward(call: Call) -> list[Tensor] | None:
    cotangent, image, weight = call.operands()
    if not call.args["output_mask"][0] or image.dim() != weight.dim():
        return None
    spread = _convolved(call, cotangent, image.shape, not call.args["transposed"])
    to_image = call.sets.union([spread, call.sets.whole(weight)])
    return [to_image, *(dense(call) for _ in call.shapes[1:])]


@_rule("avg_pool2d avg_pool3d avg_pool2d_backward avg_pool3d_backward")
def _average_pool(call: Call) -> Tensor:
    name, kernel = name_of(call.op), list(call.args["kernel_size"])
    kernel *= (2 if "2d" in name else 3) // len(kernel)
    return _windows(call, call.first(), call.shapes[0], kernel, "backward" in name)


@_rule(
    "upsample_linear1d upsample_bilinear2d upsample_bicubic2d upsample_trilinear3d "
    "upsample_linear1d_backward upsample_bilinear2d_backward upsample_bicubic2d_backward "
    "upsample_trilinear3d_backward _adaptive_avg_pool2d _adaptive_avg_pool3d "
    "_adaptive_avg_pool2d_backward _adaptive_avg_pool3d_backward "
    "max_pool2d_with_indices_backward max_pool3d_with_indices_backward"
)
def _for_each_channel(call: Call) -> Tensor:
    rank = int(name_of(call.op).partition("d_")[0].removesuffix("d")[-1])
    return call.sets.union(call.sets.along(x, range(-rank, 0)) for x in call.operands())
