"""The forward Laplacian's rules that call an operator again, under two jvps.

The generic rule does not suit these. The backward of most counts the running transforms, and takes
a kernel without a derivative if there is only one. That of a transposed convolution cannot be
differentiated as often as the generic rule needs. That of a compiled loop takes the states that it
has saved for constants.
"""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ...core import levels
from . import generic, jets, tables
from .jets import Jacobian, Jet
from .steps import Found, Rule, Step, bilinear, each, nonlinear, untracked

aten = torch.ops.aten

#: The node of a compiled scan, while_loop, cond or map.
LOOP = "RolledLoopBackward"
#: The mode of embedding_bag that takes the maximum.
_MAXIMUM = 2


def _by_jvps(
    step: Step, function: Callable[..., Sequence[Tensor]], arguments: Sequence[Tensor | None]
) -> list[Jet | None]:
    """Returns the jets of `function(*arguments)`, which has the node's arguments and results."""
    moving = {i: jet for i, jet in enumerate(step.inputs) if jet}
    given = [x if x is None else untracked(x) for x in arguments]
    primals = tuple(x.contiguous() for i, x in enumerate(given) if i in moving and x is not None)

    def of_moving(*xs: Tensor) -> list[Tensor]:
        changed = dict(zip(moving, xs, strict=True))
        results = function(*(changed.get(i, x) for i, x in enumerate(given)))
        return [results[place] for place in step.used]

    def slopes(at: tuple[Tensor, ...], direction: tuple[Tensor, ...]) -> list[Tensor]:
        direction = tuple(v.to(x.dtype) for v, x in zip(direction, at, strict=True))
        found: list[Tensor] = torch.func.jvp(of_moving, at, direction)[1]
        return found

    def along(*direction: Tensor) -> tuple[list[Tensor], ...]:
        direction = tuple(v.to(x.dtype) for v, x in zip(direction, primals, strict=True))
        return torch.func.jvp(lambda *xs: slopes(xs, direction), primals, direction)

    laplacians = [
        torch.zeros_like(x) if jet.laplacian is None else jet.laplacian.expand_as(x).contiguous()
        for x, jet in zip(primals, moving.values(), strict=True)
    ]
    seeds, scale = jets.shrunk(laplacians, primals)
    pairs = zip(step.used, generic.restored(slopes(primals, tuple(seeds)), scale), strict=True)
    found = {i: Jet(step.results[i].shape, None, laplacian) for i, laplacian in pairs}
    if step.wants_jacobian or not step.is_linear:
        table, rows = generic.directions(list(moving.values()))
        rows, scale = jets.shrunk(rows, primals)
        firsts, seconds = levels.over_directions(torch.func.vmap(along), *rows)
        both = generic.restored(firsts, scale), generic.restored(seconds, scale * scale)
        for i, values, curvatures in zip(step.used, *both, strict=True):
            jacobian = Jacobian.of(generic.table_for(table, len(found[i].shape)), values)
            found[i] = found[i]._replace(jacobian=jacobian).adding(curvatures.sum(0))
    return [found.get(i) for i in range(len(step.results))]


def _convolution(step: Step) -> Found:
    if not any(step.inputs[1:]):
        return _as_stencil(step) if _is_local(step) else _filtered(step)
    x, weight = step.tracked("input"), step.tracked("weight")
    convolve = _convolving(step)
    return _by_jvps(step, lambda *xs: [convolve(*xs)], [x, weight, x.new_zeros(step.shape[1])])


def _convolving(step: Step) -> Callable[..., Tensor]:
    names = "stride", "padding", "dilation", "transposed", "output_padding", "groups"
    options = list(map(step.option, names))
    return lambda x, weight, bias: aten.convolution(x, weight, bias, *options)


def _is_local(step: Step) -> bool:
    """Whether one window of a convolution is sure to need far fewer slots than the whole image."""
    if not (jacobian := step.input.jacobian) or step.option("transposed"):
        return False
    at_a_point = tables.union((jacobian.table,), (1,)).slots
    whole = tables.union((jacobian.table,), tuple(range(1, len(step.shape)))).slots
    return bool(2 * at_a_point * math.prod(step.option("weight").shape[2:]) < whole)


def _as_stencil(step: Step) -> Found:
    """Computes the convolution again, as a product with the windows of the input."""
    x, weight, count = step.tracked("input"), step.tracked("weight"), len(step.shape) - 2
    # An option with one number holds for all spatial dimensions.
    names = "stride", "padding", "dilation"
    strides, paddings, dilations = ((step.integers(name) * count)[:count] for name in names)
    x = torch.constant_pad_nd(x, [width for width in reversed(paddings) for _ in range(2)])
    for i, (size, stride, gap) in enumerate(zip(weight.shape[2:], strides, dilations, strict=True)):
        x = x.unfold(2 + i, (size - 1) * gap + 1, stride)[..., ::gap]
    groups = step.integer("groups")
    windows = x.unflatten(1, (groups, -1)).movedim(2, 2 + count).flatten(2 + count).flatten(2, -2)
    y = windows @ weight.unflatten(0, (groups, -1)).flatten(2).mT
    return step.like(y.mT.reshape(step.shape))


def _filtered(step: Step) -> Jet:
    """A convolution with fixed weights takes the slots as more rows of its minibatch."""
    jet, weight, convolve = step.input, step.tensor("weight"), _convolving(step)
    jacobian, laplacian = jet.jacobian, jet.laplacian
    if jacobian:
        jacobian = jets.aligned(jacobian, range(1, len(jet.shape)))
        rows = convolve(jacobian.expanded(jet.shape).flatten(0, 1), weight, None)
        jacobian = Jacobian.of(jacobian.table, rows.reshape(-1, *step.shape))
    if laplacian is not None:
        laplacian = convolve(jets.expand(laplacian, jet.shape), weight, None)
    return Jet(step.shape, jacobian, laplacian)


def _pairwise_distances(step: Step) -> Found:
    x = step.tracked("self")
    first, second = torch.triu_indices(len(x), len(x), 1, device=x.device)
    return step.like(torch.linalg.vector_norm(x[first] - x[second], step.option("p"), dim=-1))


def _ctc_loss(step: Step) -> Found:
    names = "targets", "input_lengths", "target_lengths", "blank", "zero_infinity"
    options = [untracked(x) if isinstance(x, Tensor) else x for x in map(step.option, names)]
    scores = step.option("log_probs")
    return _by_jvps(step, lambda x: aten._ctc_loss(x, *options), [scores])


def _embedding_bag(step: Step) -> Found:
    indices, offsets = step.tensor("indices"), step.tensor("offsets")
    mode, padding = step.integer("mode"), step.integer("padding_idx")
    has_last_offset = len(offsets) > step.shape[0]
    if mode == _MAXIMUM:
        # The node does not keep the table, but which of its rows each element has taken.
        is_empty = step.tensor("result2")[: step.shape[0]].unsqueeze(1) == 0
        chosen = step.tensor("result3")

        def bags(table: Tensor, weights: Tensor | None) -> Sequence[Tensor]:
            return [torch.where(is_empty, 0, table.gather(0, chosen))]
    else:

        def bags(table: Tensor, weights: Tensor | None) -> Sequence[Tensor]:
            options = mode, False, weights, has_last_offset, padding
            return list(aten._embedding_bag(table, indices, offsets, False, *options))

    table = step.option("weight")
    if table is None:
        shape, dtype, device = step.argument(0)
        table = torch.zeros(shape, dtype=dtype, device=device)
    return _by_jvps(step, bags, [table, step.option("per_sample_weights")])


def _loop(step: Step) -> Found:
    # Only a compiled function has such a node, and the module is slow to import.
    from ..loops import cotangents

    return _by_jvps(step, *cotangents.as_function(step.node))


RULES: dict[str, Rule] = {
    **each("Convolution", bilinear(_convolution)),
    **each("Pdist", nonlinear(_pairwise_distances)),
    **each("CtcLoss CtcLoss:1", nonlinear(_ctc_loss)),
    **each("EmbeddingBag", bilinear(_embedding_bag)),
    LOOP: nonlinear(_loop),
}
