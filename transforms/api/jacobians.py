"""What jacrev and jacfwd take beyond real tensors: complex constants, any aux, and chunks."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch import Tensor

from ..core import generators, internals, levels
from ..core.quick_trees import tree_flatten, tree_leaves, tree_map, tree_unflatten

Function = Callable[..., Any]


def _chosen(argnums: Any, args: tuple[Any, ...]) -> list[int]:
    places = tuple(range(len(args)))
    return list(internals.slice_argnums(places, argnums))


def beside_complex_constants(jacobian: Function) -> Function:
    """Only the arguments that are differentiated need be real."""

    @wraps(jacobian)
    def make(func: Function, argnums: Any = 0, *options: Any, **keywords: Any) -> Function:
        usual = jacobian(func, argnums, *options, **keywords)
        if torch.compiler.is_dynamo_compiling():
            return usual  # type: ignore[no-any-return]

        @wraps(usual)
        def run(*args: Any) -> Any:
            if torch.compiler.is_dynamo_compiling() or not any(
                isinstance(x, Tensor) and x.is_complex() for x in tree_leaves(args)
            ):
                return usual(*args)
            chosen = _chosen(argnums, args)

            def of_chosen(*given: Any) -> Any:
                return func(*(given[i] if i in chosen else x for i, x in enumerate(args)))

            given = (x if i in chosen else None for i, x in enumerate(args))
            return jacobian(of_chosen, argnums, *options, **keywords)(*given)

        return run

    return make


def _in_chunks(
    jacfwd: Function, func: Function, argnums: Any, args: Any, size: int, same: bool
) -> Any:
    """`func` and jacfwd(func) both have an aux. Each chunk is a Jacobian in a step from `args`."""
    chosen = _chosen(argnums, args)
    primals, spec = tree_flatten(
        args[argnums] if isinstance(argnums, int) else tuple(args[i] for i in chosen)
    )
    sizes = [x.numel() for x in primals]
    total, chunks = sum(sizes), []
    states = generators.default_states(primals)
    for start in range(0, max(total, 1), size):
        width = max(min(size, total - start), 1)

        def moved(step: Tensor, start: int = start, width: int = width) -> Any:
            parts = torch.nn.functional.pad(step, (start, total - start - width)).split(sizes)
            new = tree_unflatten(
                [x + d.view_as(x).to(x) for x, d in zip(primals, parts, strict=True)], spec
            )
            given = dict(zip(chosen, [new] if isinstance(argnums, int) else new, strict=True))
            return func(*(given.get(i, x) for i, x in enumerate(args)))

        if same:
            generators.set_states(states)
        chunk, aux = jacfwd(moved)(
            torch.zeros(width, dtype=primals[0].dtype, device=primals[0].device)
        )
        chunks.append(chunk)

    def joined(*columns: Tensor) -> Any:
        blocks = torch.cat(columns, -1)[..., :total].split(sizes, -1)
        shaped = [b.reshape(b.shape[:-1] + x.shape) for b, x in zip(blocks, primals, strict=True)]
        return tree_unflatten(shaped, spec)

    return tree_map(joined, *chunks), aux


def with_chunks_and_any_aux(jacfwd: Function) -> Function:
    @wraps(jacfwd)
    def make(
        func: Function,
        argnums: Any = 0,
        has_aux: bool = False,
        *,
        randomness: str = "error",
        chunk_size: int | None = None,
    ) -> Any:
        if chunk_size is not None and chunk_size < 1:
            raise ValueError("jacfwd: `chunk_size` should be greater than 0.")
        usual = jacfwd(func, argnums, has_aux, randomness=randomness)
        if torch.compiler.is_dynamo_compiling() and chunk_size is None:
            return usual

        @wraps(usual)
        def run(*args: Any) -> Any:
            if torch.compiler.is_dynamo_compiling() and chunk_size is None:
                return usual(*args)
            primals = tree_leaves([args[i] for i in _chosen(argnums, args)])
            is_real = primals and all(
                isinstance(x, Tensor) and x.is_floating_point() for x in primals
            )
            in_chunks = is_real and (chunk_size or not any(x.numel() for x in primals))
            if not has_aux and not in_chunks:
                return levels.over_directions(usual, *args)
            auxes = []

            def with_tensors_as_aux(*given: Any) -> Any:
                result = func(*given)
                if has_aux and not (isinstance(result, tuple) and len(result) == 2):
                    return result
                output, aux = result if has_aux else (result, ())
                auxes.append(tree_flatten(aux))
                return output, [x for x in auxes[-1][0] if isinstance(x, Tensor)]

            def of(f: Function, argnums: Any = 0) -> Any:
                jacobian = jacfwd(f, argnums, True, randomness=randomness)
                return lambda *given: levels.over_directions(jacobian, *given)

            if in_chunks:
                options = argnums, args, chunk_size or 1, randomness == "same"
                jacobian, tensors = _in_chunks(of, with_tensors_as_aux, *options)
            else:
                jacobian, tensors = of(with_tensors_as_aux, argnums)(*args)
            leaves, spec = auxes[-1]
            leaves = [tensors.pop(0) if isinstance(x, Tensor) else x for x in leaves]
            return (jacobian, tree_unflatten(leaves, spec)) if has_aux else jacobian

        return run

    return make
