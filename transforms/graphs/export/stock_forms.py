"""Keeps the private operators out of exported programs, and away from tensor subclasses.

NOTE [ Stock forms of the private operators ] in StockForms.cpp has the design. This module is the
part that needs Python: the table for export, and the list of classes that can run any operator.
"""

import functools
from collections.abc import Callable

import torch
from torch import Tensor
from torch.library import Library

from ...core import internals
from .. import compiler_internals

Table = dict[internals.OpOverload, Callable[..., object]]

_PRIVATE_OPERATORS = (
    "_block_diag_batched",
    "_cdist_gradient",
    "_linalg_cofactor",
    "_linalg_small_det",
    "_linalg_small_lu",
    "_linalg_small_slogdet",
    "_linalg_small_solve",
    "_rnn_cell_hvp",
    "_rnn_linear_scan",
    "_rnn_scan",
    "_rnn_weight_grad",
)


def _runs_every_operator(tensors: list[Tensor]) -> bool:
    """Tells C++ whether these subclasses are those of torch's tracers, which take any operator."""
    return all(map(compiler_internals.is_tracers_tensor, tensors))


_library = Library("_vmap", "FRAGMENT")
_library.define("runs_every_operator(Any[] tensors) -> bool")
_library.impl("runs_every_operator", _runs_every_operator, "CPU")


def _decompositions() -> Table:
    """Returns each private operator's stock form, which is its BackendSelect kernel."""
    operators = (getattr(torch.ops.aten, name).default for name in _PRIVATE_OPERATORS)
    key = internals.DispatchKey.BackendSelect
    return {op: functools.partial(internals.call_at_key(op), key) for op in operators}


def without_private_operators(run_decompositions: Callable[..., object]) -> Callable[..., object]:
    """Decorates ExportedProgram.run_decompositions, so that stock torch can load its result.

    The stock forms are not in torch's default table, because Inductor shares that table and should
    keep the fast operators. An entry that the caller gives for one of them takes precedence.
    """

    @functools.wraps(run_decompositions)
    def run(
        self: object, decomp_table: Table | None = None, *args: object, **kwargs: object
    ) -> object:
        given = torch.export.default_decompositions() if decomp_table is None else decomp_table
        return run_decompositions(self, _decompositions() | dict(given), *args, **kwargs)

    return run
