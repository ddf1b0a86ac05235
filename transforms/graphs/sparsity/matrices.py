"""The results of sparse_jacobian: a CSR tensor, or its stand-in where torch cannot have one."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from ...core import internals, levels, wrappers
from ..dynamo import double_backward

_NO_SECOND = "CSR tensors lose second derivatives. Take those of a sparse Jacobian with torch.func."


_numbers = itertools.count(1)


class Block:
    """Where the entries of one matrix are, in compressed sparse rows."""

    def __init__(self, starts: Tensor, columns: Tensor, places: Tensor, width: int) -> None:
        self.starts, self.columns, self.width = starts, columns, width
        #: Where each entry is among a plan's products, flattened, with the jvps first. If all
        #: rows are equally long it has a row for each, which a compiler can make use of.
        self.places = places
        #: Tells this pattern from others.
        self.number = next(_numbers)

    def rows(self) -> Tensor:
        """Returns the row of each entry."""
        entries = torch.arange(self.columns.shape[0], device=self.columns.device)
        return torch.searchsorted(self.starts, entries, right=True) - 1

    def has_entries_of(self, matrix: Tensor) -> bool:
        return self.starts.equal(matrix.crow_indices()) and self.columns.equal(matrix.col_indices())

    def tensor(self, values: Tensor) -> Tensor:
        """Returns the CSR tensor with these values, or a batch of them."""
        # The indices are copied, since SciPy's in-place methods would otherwise change the plan's.
        if batch := values.shape[:-1]:
            starts, columns = self.starts.repeat(*batch, 1), self.columns.repeat(*batch, 1)
        elif values.requires_grad and torch.is_grad_enabled():
            matrix: Tensor = _FromValues.apply(self, values)  # type: ignore[no-untyped-call]
            return matrix
        else:
            starts, columns = internals.lazy_clone(self.starts), internals.lazy_clone(self.columns)
        shape = *batch, self.starts.shape[0] - 1, self.width
        return torch.sparse_csr_tensor(
            starts,
            columns,
            values.contiguous(),
            shape,
            device=values.device,
            check_invariants=False,
        )

    def tensor_after_graph(self, values: Tensor) -> Tensor:
        """Does the same for Dynamo's generated code, whose calls Dynamo would try to compile."""
        dynamo = internals.set_eval_frame(None)
        try:
            return self.tensor(values)
        finally:
            internals.set_eval_frame(dynamo)


class _FromValues(torch.autograd.Function):
    """Makes a CSR tensor. The backward of torch's constructor would make its gradient dense."""

    @staticmethod
    def forward(ctx: Any, block: Block, values: Tensor) -> Tensor:
        ctx.block = block
        ctx.save_for_backward(values)
        return block.tensor(values)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor]:
        block: Block = ctx.block
        if gradient.layout == torch.strided:
            return None, gradient[block.rows(), block.columns]
        values = _values_at(block, gradient)
        if torch.is_grad_enabled():
            values = double_backward.refusing_derivatives([values], ctx.saved_tensors, _NO_SECOND)[
                0
            ]
        return None, values


def _values_at(block: Block, matrix: Tensor) -> Any:
    """Returns the elements of a sparse matrix at the block's entries."""
    if matrix.layout == torch.sparse_csr and block.has_entries_of(matrix):
        return matrix.values()
    given = matrix.to_sparse_coo().coalesce()
    keys = given.indices()[0] * block.width + given.indices()[1]
    wanted = block.rows() * block.width + block.columns
    places = torch.searchsorted(keys, wanted)
    # The padding is where an entry is looked up that lies past the matrix's last.
    keys, values = (torch.constant_pad_nd(x, (0, 1), -1) for x in (keys, given.values()))
    return values[places].where(keys[places] == wanted, 0)


class SparseMatrix:
    """A matrix in compressed sparse rows, whose values may be mapped, differentiated or traced.

    torch's sparse tensors cannot do that, so sparse_jacobian returns this inside a transform. Its
    methods are those of a CSR tensor. It is a pytree of its values, so vmap can
    return it, and it then holds a batch of matrices with one pattern.
    """

    layout = torch.sparse_csr

    def __init__(self, block: Block, entries: Tensor) -> None:
        self.block, self.entries = block, entries

    def values(self) -> Tensor:
        return self.entries

    def crow_indices(self) -> Tensor:
        return self.block.starts.repeat(*self.entries.shape[:-1], 1)

    def col_indices(self) -> Tensor:
        return self.block.columns.repeat(*self.entries.shape[:-1], 1)

    @property
    def shape(self) -> torch.Size:
        height = self.block.starts.shape[0] - 1
        return torch.Size([*self.entries.shape[:-1], height, self.block.width])

    @property
    def dtype(self) -> torch.dtype:
        return self.entries.dtype

    @property
    def device(self) -> torch.device:
        return self.entries.device

    def to_dense(self) -> Tensor:
        *batch, height, width = self.shape
        places = self.block.rows() * width + self.block.columns
        flat = self.entries.new_zeros(*batch, height * width).index_add(-1, places, self.entries)
        return flat.view(self.shape)

    def to_sparse_csr(self) -> Tensor:
        """Returns torch's own sparse tensor, which needs values that are outside all transforms."""
        values = wrappers.without_dead(self.entries)
        if internals.is_functorch_wrapped_tensor(values):
            raise RuntimeError(
                "A sparse tensor cannot be mapped or differentiated by torch.func. Use values(), "
                "to_dense() or @, or return the matrix from the transform and convert it there."
            )
        with levels.outside():
            return self.block.tensor(values)

    def _product(self, other: Tensor, is_transposed: bool) -> Tensor:
        """Multiplies the matrix, or its transpose, by a vector or by the columns of a matrix."""
        to, of = self.block.rows(), self.block.columns
        height, width = self.shape[-2:]
        if is_transposed:
            to, of, height, width = of, to, width, height
        columns = other[:, None] if other.dim() == 1 else other
        if other.dim() == 0 or columns.shape[-2] != width:
            raise RuntimeError(f"A matrix of shape {self.shape} cannot multiply {other.shape}")
        terms = self.entries[..., None] * columns.index_select(-2, of)
        sums = terms.new_zeros(*terms.shape[:-2], height, terms.shape[-1]).index_add(-2, to, terms)
        return sums.squeeze(-1) if other.dim() == 1 else sums

    def __matmul__(self, other: Tensor) -> Tensor:
        return self._product(other, False)

    def __rmatmul__(self, other: Tensor) -> Tensor:
        return self._product(other, True) if other.dim() < 2 else self._product(other.mT, True).mT

    @classmethod
    def __torch_function__(
        cls, f: Callable[..., object], types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        if f not in _PRODUCTS or kwargs:
            raise TypeError(
                f"{f.__name__} does not take a sparse Jacobian inside a transform or a compiled "
                "function. Use its values(), to_dense() or @, or return it first."
            )
        left, right = args
        if isinstance(left, SparseMatrix):
            return left.__matmul__(right)
        return right.__rmatmul__(left)

    def __repr__(self) -> str:
        return f"SparseMatrix(shape={tuple(self.shape)}, values={self.entries})"


_PRODUCTS = torch.matmul, torch.mm, torch.mv, Tensor.matmul, Tensor.__matmul__


class TracedSparseTensor(SparseMatrix):
    """Stands for a CSR tensor while Dynamo traces, and becomes one when it leaves the graph."""


def _flatten(matrix: SparseMatrix) -> tuple[list[Tensor], Block]:
    # The second leaf has no elements. Its shape shows what a transform has done with the dims, and
    # keeps vmap from joining chunks whose patterns differ.
    entries, block = matrix.entries, matrix.block
    if not isinstance(entries, Tensor):
        return [entries, entries], block
    return [entries, entries.new_zeros(*entries.shape[:-1], block.number, 0)], block


def _unflatten(leaves: Iterable[Tensor], block: Block) -> SparseMatrix:
    entries, mark = leaves
    if isinstance(mark, Tensor) and mark.shape != (*entries.shape[:-1], block.number, 0):
        raise RuntimeError(
            "A transform can add dims to a sparse Jacobian only in front, as vmap does with "
            "out_dims=0. Return its values() or to_dense() instead."
        )
    return SparseMatrix(block, entries)


internals.pytree.register_pytree_node(SparseMatrix, _flatten, _unflatten)


def matrix_of(block: Block, values: Tensor) -> Tensor | SparseMatrix:
    """Returns a CSR tensor where there can be one."""
    if internals.are_transforms_active() or internals.has_dual_level():
        return SparseMatrix(block, values)
    if torch.compiler.is_dynamo_compiling():
        return TracedSparseTensor(block, values)
    return block.tensor(values)
