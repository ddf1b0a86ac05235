"""Extends jacrev and jacfwd: complex results and constants, and jacfwd with any aux and chunks."""

from collections.abc import Callable
from functools import wraps
from types import FunctionType
from typing import NamedTuple

import torch
from torch import Tensor

from ..core import generators, internals, levels
from ..core.quick_trees import tree_flatten, tree_leaves, tree_map, tree_unflatten
from ..core.type_names import Function, PyTree

Argnums = int | tuple[int, ...]


def _chosen(argnums: Argnums, args: tuple[object, ...]) -> list[int]:
    """Returns the positions of the differentiated arguments, or raises torch's own error."""
    return list(internals.slice_argnums(tuple(range(len(args))), argnums))


def named_like(func: Function, wrapper: Function) -> Function:
    """Does what functools.wraps does, but leaves out the marks of a compiled function.

    With those, Dynamo would take the wrapper for its own, and drop it.
    """
    if torch.compiler.is_dynamo_compiling():
        return wrapper
    if isinstance(func, FunctionType):
        vars(wrapper).update((k, x) for k, x in vars(func).items() if "dynamo" not in k)
    return wraps(func, updated=())(wrapper)


class _Parts(NamedTuple):
    """A complex result as two real ones. In the Jacobian, each is a tree like the arguments."""

    real: PyTree
    imag: PyTree


def _is_complex(x: object) -> bool:
    return isinstance(x, Tensor) and x.is_complex()


def _split(output: PyTree) -> PyTree:
    if not any(map(_is_complex, [output] if isinstance(output, Tensor) else tree_leaves(output))):
        return output
    return tree_map(lambda y: _Parts(y.real, y.imag) if _is_complex(y) else y, output)


def _complex(real: Tensor, imag: Tensor) -> Tensor:
    # jacrev gives the argument's dtype, and there is no complex bfloat16.
    dtype = torch.promote_types(real.dtype, torch.float32)
    return torch.complex(real.to(dtype), imag.to(dtype))


def _rejoined(jacobian: PyTree) -> PyTree:
    """Undoes `_split`. The common containers are walked here, since that is quicker than pytree."""
    kind = type(jacobian)
    if isinstance(jacobian, Tensor):
        return jacobian
    if kind is _Parts:
        return tree_map(_complex, jacobian.real, jacobian.imag)
    if kind is dict:
        return {key: _rejoined(x) for key, x in jacobian.items()}
    if kind is tuple or kind is list:
        return kind(map(_rejoined, jacobian))
    return internals.tree_map(
        lambda x: _rejoined(x) if type(x) is _Parts else x,
        jacobian,
        is_leaf=lambda x: type(x) is _Parts,
    )


def _with_real_results(func: Function, has_aux: bool) -> Function:
    def real(*args: object) -> object:
        if not has_aux:
            return _split(func(*args))
        result = func(*args)
        # torch says what is wrong with any other result.
        is_pair = isinstance(result, tuple) and len(result) == 2
        return (_split(result[0]), result[1]) if is_pair else result

    return real


def beside_complex_constants(jacobian: Callable[..., Function]) -> Callable[..., Function]:
    """Decorates jacrev and jacfwd, which refuse any complex tensor, even a constant or a result.

    The arguments that are not differentiated are hidden from them in a closure. A complex result is
    given to them as its two parts, since its Jacobian in real arguments needs no convention.
    """

    @wraps(jacobian)
    def make(
        func: Function, argnums: Argnums = 0, *options: object, **keywords: object
    ) -> Function:
        has_aux = bool(options[0] if options else keywords.get("has_aux"))
        real = _with_real_results(func, has_aux)
        usual = jacobian(real, argnums, *options, **keywords)

        def whole(found: PyTree) -> PyTree:
            return (_rejoined(found[0]), found[1]) if has_aux else _rejoined(found)

        def run(*args: object) -> object:
            if not any(map(_is_complex, tree_leaves(args))):
                return whole(usual(*args))
            chosen = _chosen(argnums, args)

            def of_chosen(*given: object) -> object:
                return real(*[given[i] if i in chosen else x for i, x in enumerate(args)])

            given = [x if i in chosen else None for i, x in enumerate(args)]
            return whole(jacobian(of_chosen, argnums, *options, **keywords)(*given))

        return named_like(func, run)

    return make


def _in_chunks(
    jacfwd: Callable[[Function], Function],
    func: Function,
    argnums: Argnums,
    args: tuple[object, ...],
    size: int,
    has_same_randomness: bool,
) -> tuple[object, list[Tensor]]:
    """Returns the Jacobian and the aux of `func`, computing `size` columns at a time.

    Each chunk is the Jacobian in a short vector, which is added to a slice of the flat arguments.
    """
    chosen = _chosen(argnums, args)
    primals, spec = tree_flatten(
        args[argnums] if isinstance(argnums, int) else tuple(args[i] for i in chosen)
    )
    sizes = [x.numel() for x in primals]
    total, chunks = sum(sizes), []
    states = generators.default_states(primals) if has_same_randomness else {}
    for start in range(0, max(total, 1), size):
        width = max(min(size, total - start), 1)

        def moved(step: Tensor, start: int = start, width: int = width) -> object:
            parts = torch.nn.functional.pad(step, (start, total - start - width)).split(sizes)
            new = tree_unflatten(
                [x + d.view_as(x).to(x) for x, d in zip(primals, parts, strict=True)], spec
            )
            given = dict(zip(chosen, [new] if isinstance(argnums, int) else new, strict=True))
            return func(*(given.get(i, x) for i, x in enumerate(args)))

        if has_same_randomness:
            generators.set_states(states)
        zero = torch.zeros(width, dtype=primals[0].dtype, device=primals[0].device)
        chunk, aux = jacfwd(moved)(zero)
        chunks.append(chunk)

    def joined(*columns: Tensor) -> object:
        blocks = torch.cat(columns, -1)[..., :total].split(sizes, -1)
        shaped = [b.reshape(b.shape[:-1] + x.shape) for b, x in zip(blocks, primals, strict=True)]
        return tree_unflatten(shaped, spec)

    return tree_map(joined, *chunks), aux


def with_chunks_and_any_aux(jacfwd: Callable[..., Function]) -> Callable[..., Function]:
    """Decorates jacfwd, to add jacrev's `chunk_size`, and an aux that is not all tensors."""

    @wraps(jacfwd)
    def make(
        func: Function,
        argnums: Argnums = 0,
        has_aux: bool = False,
        *,
        randomness: str = "error",
        chunk_size: int | None = None,
    ) -> Function:
        if chunk_size is not None and chunk_size < 1:
            raise ValueError("jacfwd: `chunk_size` should be greater than 0.")
        usual = jacfwd(func, argnums, has_aux, randomness=randomness)
        if torch.compiler.is_dynamo_compiling() and chunk_size is None:
            return usual

        @wraps(usual)
        def run(*args: object) -> object:
            if torch.compiler.is_dynamo_compiling() and chunk_size is None:
                return usual(*args)
            primals = tree_leaves([args[i] for i in _chosen(argnums, args)])
            is_real = primals and all(
                isinstance(x, Tensor) and x.is_floating_point() for x in primals
            )
            # vmap cannot map over no directions at all, so an empty Jacobian is one dummy chunk.
            in_chunks = is_real and (chunk_size or not any(x.numel() for x in primals))
            if not has_aux and not in_chunks:
                return levels.over_directions(usual, *args)
            auxes = []

            def with_tensors_as_aux(*given: object) -> object:
                result = func(*given)
                if has_aux and not (isinstance(result, tuple) and len(result) == 2):
                    return result
                output, aux = result if has_aux else (result, ())
                auxes.append(tree_flatten(aux))
                return output, [x for x in auxes[-1][0] if isinstance(x, Tensor)]

            def jacfwd_with_aux(f: Function, argnums: Argnums = 0) -> Function:
                jacobian = jacfwd(f, argnums, True, randomness=randomness)
                return lambda *given: levels.over_directions(jacobian, *given)

            if in_chunks:
                options = argnums, args, chunk_size or 1, randomness == "same"
                jacobian, tensors = _in_chunks(jacfwd_with_aux, with_tensors_as_aux, *options)
            else:
                jacobian, tensors = jacfwd_with_aux(with_tensors_as_aux, argnums)(*args)
            leaves, spec = auxes[-1]
            leaves = [tensors.pop(0) if isinstance(x, Tensor) else x for x in leaves]
            return (jacobian, tree_unflatten(leaves, spec)) if has_aux else jacobian

        return run

    return make
