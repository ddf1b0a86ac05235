"""Tells a compiled vmap(jvp(...)) from jacfwd, which starts the same two levels.

The first stands for a loop over samples, and the second for one call. That matters to running
statistics, and to a backward that is not linear; see `levels.over_samples`.
"""

import functools

import torch

from ...core import levels
from ...core.type_names import Function
from .. import compiler_internals


@compiler_internals.run_while_tracing
def _note() -> None:
    if (level := levels.innermost()) and level in levels.over_samples():
        levels.compiled_around_jvp().add(level.number)


def noting_the_vmap_around(jvp_with_argnums: Function) -> Function:
    """Decorates _jvp_with_argnums, which gets argnums from jacfwd, and None from jvp."""

    @functools.wraps(jvp_with_argnums)
    def run(
        func: Function, primals: object, tangents: object, argnums: object, **options: object
    ) -> object:
        if argnums is None and torch.compiler.is_compiling():
            _note()
        return jvp_with_argnums(func, primals, tangents, argnums, **options)

    return run
