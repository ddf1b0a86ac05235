"""A tensor's Jacobian and Laplacian, and their algebra; see NOTE [ Forward Laplacian ].

Throughout, None stands for zero: a constant has no jet, and a linear function no Laplacian.
"""

import functools
import math
import operator
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import tables
from .tables import Move, Shape, Table

Factor = Tensor | complex

#: A number between this and its inverse is taken to change no Jacobian's order of magnitude.
_MODEST = 1e4
#: The jets of a tensor in float16 are held in float32. The square of a Jacobian, or a product of
#: slopes, soon leaves that type's range, though the Laplacian does not.
_WIDER = {torch.float16: torch.float32, torch.complex32: torch.complex64}


def dtype_for(dtype: torch.dtype) -> torch.dtype:
    """Returns the dtype of the jets of a tensor that has this one."""
    return _WIDER.get(dtype, dtype)


def widened(x: Tensor) -> Tensor:
    """Returns a tensor of the function in the dtype of its jets."""
    return x.to(_WIDER[x.dtype]) if x.dtype in _WIDER else x


def shrunk(parts: Sequence[Tensor | None], beside: Iterable[Tensor | None]) -> tuple[Any, Factor]:
    """Returns parts of jets, divided by a number so that they fit the tensors `beside`, and that.

    It is 1 unless one of those is in float16, as in an operator's own backward. The parts are then
    brought to at most 1, so that their squares are finite there.
    """
    sizes = [x.detach().abs() for x in parts if x is not None]
    if not sizes or not any(x is not None and x.dtype in _WIDER for x in beside):
        return parts, 1
    largest = torch.stack([x.nan_to_num(0, 0).amax().float() for x in sizes]).amax().clamp(min=1)
    return [x if x is None else x / largest for x in parts], largest


def plus(*terms: Tensor | None) -> Tensor | None:
    given = [term for term in terms if term is not None]
    return functools.reduce(operator.add, given) if given else None


def times(x: Tensor | None, factor: Factor | None) -> Tensor | None:
    if x is None or factor is None:
        return None
    return x if _is_one(factor) else x * factor


def plus_product(
    total: Tensor | None, a: Tensor | None, b: Factor, scale: int = 1
) -> Tensor | None:
    """Returns total + scale * a * b, by as few operators as it can."""
    if a is None:
        return total
    if not isinstance(b, Tensor):
        return times(a, b * scale) if total is None else total.add(a, alpha=b * scale)
    return times(a * b, scale) if total is None else total.addcmul(a, b, value=scale)


def _is_one(factor: Factor) -> bool:
    return not isinstance(factor, Tensor) and factor == 1


def expand(x: Tensor, shape: Sequence[int]) -> Tensor:
    """Skips the call where it can, since each operator is slow under several transforms."""
    return x if x.shape == tuple(shape) else x.expand(shape)


class Slots:
    """A Jacobian's numbers, as [slots, ...]."""

    def __init__(self, table: Table, rows: Tensor) -> None:
        self.table = table
        #: Each slot of it broadcasts to the shape of the tensor, and may have fewer dimensions.
        #: So the unsqueeze and the squeeze around a vector's matrix product cost no operator.
        self.rows = rows
        self._squares: Tensor | None = None

    @property
    def values(self) -> Tensor:
        """The rows, with one more dimension than the tensor."""
        ones = (1,) * (len(self.table.sizes) + 1 - self.rows.dim())
        return (
            self.rows.reshape(self.table.slots, *ones, *self.rows.shape[1:]) if ones else self.rows
        )

    def times(self, factor: Factor) -> "Slots":
        fits = not isinstance(factor, Tensor) or factor.dim() < self.rows.dim()
        return Slots(self.table, (self.rows if fits else self.values) * factor)

    def squares(self) -> Tensor:
        """Returns the sum over the slots of their squares."""
        if self._squares is None:
            self._squares = self.rows.square().sum(0)
        return self._squares


class Jacobian:
    """The product of `base` and a factor for each element.

    Elementwise operators change only the factor, so a chain of them never reads the slots, and
    shares one sum of their squares. That fails if the base is near the end of its dtype's range,
    and the factor brings it back, as in psi / psi_0. So `scaled` marks a product with an arbitrary
    tensor as one that `rescales`, and such a factor is multiplied in before anything is squared.
    """

    def __init__(self, base: Slots, factor: Factor = 1, rescales: bool = False) -> None:
        self.base, self.factor, self.rescales, self.table = base, factor, rescales, base.table
        self._product = base if _is_one(factor) else None

    @staticmethod
    def of(table: Table, values: Tensor) -> "Jacobian":
        return Jacobian(Slots(table, values))

    @property
    def is_pending(self) -> bool:
        """Whether the factor has yet to be multiplied in."""
        return self._product is None

    def multiplied(self) -> Slots:
        if self._product is None:
            self._product = self.base.times(self.factor)
        return self._product

    def values(self) -> Tensor:
        return self.multiplied().values

    def expanded(self, shape: Shape) -> Tensor:
        return expand(self.values(), (self.table.slots, *shape))

    def in_range(self) -> "Jacobian":
        """Returns it in a form whose base may be squared."""
        return Jacobian(self.multiplied()) if self.rescales else self

    def scaled(self, factor: Factor, rescales: bool = False) -> "Jacobian":
        if _is_one(factor):
            return self
        factor = factor if _is_one(self.factor) else self.factor * factor
        return Jacobian(self.base, factor, self.rescales or rescales)

    def in_slots(self, table: Table) -> Tensor | None:
        """Returns the values for the slots of another table."""
        if table is self.table:
            return self.values()
        transfer = tables.transfer(self.table, table)
        return _transferred(self.values(), transfer, table.slots)


class Jet(NamedTuple):
    shape: Shape
    #: None if nothing that follows will read it.
    jacobian: Jacobian | None
    #: It broadcasts to `shape`.
    laplacian: Tensor | None

    @property
    def first(self) -> Jacobian:
        """The Jacobian, for a rule that is not linear and so has asked for it."""
        assert self.jacobian is not None
        return self.jacobian

    def without_jacobian(self) -> "Jet":
        return Jet(self.shape, None, self.laplacian)

    def adding(self, curvature: Tensor | None) -> "Jet":
        return Jet(self.shape, self.jacobian, plus(self.laplacian, curvature))


def _transferred(values: Tensor, transfer: tables.Transfer, slots: int) -> Tensor | None:
    def beside(constant: Tensor) -> tuple[Tensor, Tensor]:
        sizes = list(map(max, values.shape[1:], constant.shape[1:]))
        index = tables.as_operand(constant, values.device)
        return expand(values, (len(values), *sizes)), index.expand(-1, *sizes)

    if transfer.destinations is not None:
        source, index = beside(transfer.destinations)
        return source.new_zeros(slots + 1, *source.shape[1:]).scatter_add(0, index, source)[:-1]
    parts = []
    for sources, is_read in transfer.gathers:
        source, index = beside(sources)
        part = source.gather(0, index)
        if is_read is not None:
            part = torch.where(tables.as_operand(is_read, values.device), part, 0)
        parts.append(part)
    return plus(*parts)


def in_slots(jacobian: Jacobian, table: Table) -> Tensor:
    """Returns the values for the slots of another table, with zeros for inputs that are new."""
    values = jacobian.in_slots(table)
    if values is None:
        return jacobian.base.rows.new_zeros(table.slots, *[1] * len(table.sizes))
    return values


def aligned(jacobian: Jacobian, dims: Iterable[int]) -> Jacobian:
    """Returns the Jacobian in a table that does not change along `dims`."""
    table = tables.union((jacobian.table,), tuple(dims))
    return jacobian if table is jacobian.table else Jacobian.of(table, in_slots(jacobian, table))


def dot(a: Jacobian, b: Jacobian, weight: Factor = 1) -> Tensor | None:
    """Returns for each element the sum, over the inputs, of the product of the two derivatives."""
    if a.base is b.base and not (a.rescales or b.rescales):
        # In this order a huge factor meets a tiny weight before it meets the other factor.
        return times(times(a.base.squares(), a.scaled(weight).factor), b.factor)
    if a.multiplied() is b.multiplied():
        return times(a.multiplied().squares(), weight)
    if a.table.slots > b.table.slots:
        a, b = b, a
    other = b.in_slots(a.table)
    return None if other is None else times((a.values() * other).sum(0), weight)


def is_still(jet: Jet) -> Tensor:
    """Returns where the Jacobian and the Laplacian are both zero."""
    base, factor = jet.first.base, jet.first.factor
    found = (base.rows == 0).all(0) | (factor == 0)
    return found if jet.laplacian is None else found & (jet.laplacian == 0)


def finite_where(condition: Tensor, x: Tensor) -> Tensor:
    """Replaces infinities and NaN by zero, where the condition holds."""
    return torch.where(condition & ~x.isfinite(), 0, x)


def broadcast(jet: Jet, shape: Shape) -> Jet:
    jacobian, ones = jet.jacobian, (1,) * (len(shape) - len(jet.shape))
    if jacobian and ones:
        base = Slots(tables.viewed(jacobian.table, ones + jacobian.table.sizes), jacobian.base.rows)
        jacobian = Jacobian(base, jacobian.factor, jacobian.rescales)
    return Jet(shape, jacobian, jet.laplacian)


def mapped(jet: Jet, function: Callable[[Tensor], Tensor]) -> Jet:
    """Applies a linear elementwise function."""
    jacobian = jet.jacobian and Jacobian.of(jet.jacobian.table, function(jet.jacobian.values()))
    return Jet(jet.shape, jacobian, None if jet.laplacian is None else function(jet.laplacian))


def converted(jet: Jet, dtype: torch.dtype, device: torch.device) -> Jet:
    """Returns the jet for a tensor of that dtype and device."""
    dtype = dtype_for(dtype)
    for x in jet.laplacian, jet.jacobian.base.rows if jet.jacobian else None:
        if x is not None and (x.dtype != dtype or x.device != device):
            return mapped(jet, lambda x: (x if dtype.is_complex else x.real).to(device, dtype))
    return jet


def scaled(jet: Jet, factor: Factor) -> Jet:
    rescales = isinstance(factor, Tensor) or not 1 / _MODEST <= abs(factor) <= _MODEST
    jacobian = jet.jacobian and jet.jacobian.scaled(factor, rescales)
    return Jet(jet.shape, jacobian, times(jet.laplacian, factor))


def _plus_curvature(total: Tensor | None, a: Jacobian, weight: Factor, scale: int) -> Tensor | None:
    if a.is_pending:
        return plus_product(total, dot(a, a, weight), scale)
    return plus_product(total, a.multiplied().squares(), weight, scale)


def chained(jet: Jet, slope: Factor, curvature: Factor | None) -> Jet:
    """Applies an elementwise function with these first and second derivatives."""
    if curvature is None:
        return scaled(jet, slope)
    jacobian = jet.first.in_range()
    laplacian = _plus_curvature(times(jet.laplacian, slope), jacobian, curvature, 1)
    return Jet(jet.shape, jacobian.scaled(slope), laplacian)


def chained_by_ratio(jet: Jet, slope: Tensor, ratio: Factor, scale: int = 1) -> Jet:
    """Acts as `chained`, where the second derivative is `scale * ratio * slope`."""
    jacobian = jet.first.in_range()
    laplacian = _plus_curvature(jet.laplacian, jacobian, ratio, scale)
    return Jet(jet.shape, jacobian.scaled(slope), times(laplacian, slope))


def product(a: Jet, x: Tensor, b: Jet, y: Tensor, wants_jacobian: bool) -> Jet:
    """Returns the jet of x * y, from theirs."""
    laplacian = plus_product(times(a.laplacian, y), b.laplacian, x)
    laplacian = plus_product(laplacian, dot(a.first, b.first), 2)
    jacobian = _added(a.first.scaled(y), b.first.scaled(x)) if wants_jacobian else None
    return Jet(a.shape, jacobian, laplacian)


def _added(a: Jacobian, b: Jacobian) -> Jacobian:
    if a.base is b.base:
        return Jacobian(a.base, a.factor + b.factor, a.rescales or b.rescales)
    table = tables.union((a.table, b.table))
    if b.table is table and b.is_pending and isinstance(b.factor, Tensor):
        return Jacobian.of(table, in_slots(a, table).addcmul(b.base.values, b.factor))
    return Jacobian.of(table, in_slots(a, table) + in_slots(b, table))


def total(terms: Iterable[Jet | None]) -> Jet | None:
    """Adds jets that have one shape."""
    if not (given := [term for term in terms if term]):
        return None
    if len(given) == 1:
        return given[0]
    # Those with few slots are added first, while that is cheap.
    jacobians = sorted((x.jacobian for x in given if x.jacobian), key=lambda x: x.table.slots)
    jacobian = functools.reduce(_added, jacobians) if len(jacobians) == len(given) else None
    return Jet(given[0].shape, jacobian, plus(*(term.laplacian for term in given)))


def summed_jacobian(jacobian: Jacobian, shape: Shape, dims: Sequence[int]) -> Jacobian:
    """Sums along `dims`, which keep the size 1."""
    table, values = jacobian.table, jacobian.values()
    sizes = [shape[dim] if dim in dims else size for dim, size in enumerate(values.shape[1:])]
    values = expand(values, (table.slots, *sizes))
    if plain := [dim + 1 for dim in dims if not table.varies_along(dim) and shape[dim] > 1]:
        values = values.sum(plain, keepdim=True)
    if not (varying := tuple(dim for dim in dims if table.varies_along(dim))):
        return Jacobian.of(table, values)
    plan = tables.sum_along(table, varying)
    if plan.steady:
        steady, others = values.split([plan.steady, table.slots - plan.steady])
        steady = steady.sum([dim + 1 for dim in varying], keepdim=True)
        values = torch.cat([steady, tables.into_slots(others, varying)])
    else:
        values = tables.into_slots(values, varying)
    found = (
        values if plan.transfer is None else _transferred(values, plan.transfer, plan.table.slots)
    )
    return Jacobian.of(plan.table, torch.zeros_like(values[:1]) if found is None else found)


def summed(jet: Jet, dims: Sequence[int]) -> Jet:
    """Sums along `dims`, which keep the size 1."""
    if not dims:
        return jet
    shape = tuple(1 if dim in dims else size for dim, size in enumerate(jet.shape))
    jacobian, laplacian = jet.jacobian and summed_jacobian(jet.jacobian, jet.shape, dims), None
    if jet.laplacian is not None:
        laplacian = expand(jet.laplacian, jet.shape).sum(tuple(dims), keepdim=True)
    return Jet(shape, jacobian, laplacian)


def moved_table(table: Table, old: Shape, new: Shape, move: Move, key: Hashable | None) -> Table:
    if math.prod(table.sizes) == 1:
        return tables.viewed(table, (1,) * len(new))
    return tables.moved(table, old, move, key)


def moved(
    jet: Jet, shape: Shape, move: Move, key: Hashable | None, static: Move | None = None
) -> Jet:
    """Applies a move, which `key` describes if it can. `static` stands in for it on the table."""
    jacobian, laplacian = jet.jacobian, jet.laplacian
    if jacobian:
        table = moved_table(jacobian.table, jet.shape, shape, static or move, key)
        jacobian = Jacobian.of(table, move(jacobian.expanded(jet.shape), 1))
    return Jet(
        shape, jacobian, None if laplacian is None else move(expand(laplacian, jet.shape), 0)
    )


def reshaped(jet: Jet, shape: Shape) -> Jet:
    if shape == jet.shape:
        return jet
    if shape[max(len(shape) - len(jet.shape), 0) :] == jet.shape:
        return broadcast(jet, shape)
    if (dropped := len(jet.shape) - len(shape)) > 0 and jet.shape[dropped:] == shape:
        slots, laplacian = jet.jacobian.multiplied() if jet.jacobian else None, jet.laplacian
        fits = not slots or slots.rows.dim() <= len(shape) + 1
        if fits and (laplacian is None or laplacian.dim() <= len(shape)):
            if not slots:
                return Jet(shape, None, laplacian)
            table = tables.viewed(slots.table, slots.table.sizes[dropped:])
            return Jet(shape, Jacobian.of(table, slots.rows), laplacian)
    return moved(
        jet, shape, lambda x, lead: x.reshape((*x.shape[:lead], *shape)), ("reshape", shape)
    )
