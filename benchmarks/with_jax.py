"""The workloads in JAX. Each returns its spellings of the computation; the faster counts."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

Tree = dict[str, Any]
Spellings = list[Callable[[Tree, Tree], Tree]]


def linear(p: Tree, name: str, x: Any) -> Any:
    return x @ p[f"{name}_weight"].T + p[f"{name}_bias"]


def _from_input(p: Tree, x: Any, tag: str) -> Any:
    return x @ p["weight_ih" + tag].T + p["bias_ih" + tag]


def _advance(p: Tree, state: tuple[Any, ...], from_input: Any, tag: str) -> tuple[Any, ...]:
    from_state = state[0] @ p["weight_hh" + tag].T + p["bias_hh" + tag]
    if len(state) == 1:
        a, b = jnp.split(from_input, 3, -1), jnp.split(from_state, 3, -1)
        candidate = jnp.tanh(a[2] + jax.nn.sigmoid(a[0] + b[0]) * b[2])
        return (candidate + jax.nn.sigmoid(a[1] + b[1]) * (state[0] - candidate),)
    gates = jnp.split(from_input + from_state, 4, -1)
    c = jax.nn.sigmoid(gates[1]) * state[1] + jax.nn.sigmoid(gates[0]) * jnp.tanh(gates[2])
    h = jax.nn.sigmoid(gates[3]) * jnp.tanh(c)
    return (h @ p["weight_hr" + tag].T if "weight_hr" + tag in p else h), c


def _layer(p: Tree, x: Any, project_first: bool) -> Any:
    rows, width = p["weight_hh_l0"].shape
    sizes = (width,) if rows == 3 * width else (width, rows // 4)
    start = tuple(jnp.zeros((*x.shape[1:-1], size), x.dtype) for size in sizes)

    def step(state: tuple[Any, ...], item: Any) -> tuple[Any, Any]:
        state = _advance(p, state, item if project_first else _from_input(p, item, "_l0"), "_l0")
        return state, state[0]

    return jax.lax.scan(step, start, _from_input(p, x, "_l0") if project_first else x)[1]


def _predictions(p: Tree, x: Any, project_first: bool) -> Any:
    """Takes one sequence, or a batch of them."""
    states = _layer(p, jnp.moveaxis(x, -2, 0), project_first)
    return jnp.moveaxis(linear(p, "head", jax.nn.relu(states)), 0, -2)


def _loss(p: Tree, data: Tree, project_first: bool) -> Any:
    return jnp.mean((_predictions(p, data["x"], project_first) - data["y"]) ** 2)


def per_sample_gradients() -> Spellings:
    return [jax.grad(partial(_loss, project_first=flag)) for flag in (False, True)]


def hessian_vector_product() -> Spellings:
    def product(given: Tree, data: Tree, project_first: bool) -> Any:
        p = {name: w for name, w in given.items() if f"direction_{name}" in given}
        gradient = jax.grad(partial(_loss, data=data, project_first=project_first))
        return jax.jvp(gradient, (p,), ({name: given[f"direction_{name}"] for name in p},))[1]

    return [partial(product, project_first=flag) for flag in (False, True)]


def sensitivities() -> Spellings:
    def jacobian(p: Tree, data: Tree, project_first: bool) -> Tree:
        def predictions(gains: Any) -> Any:
            x = data["x"] * jnp.tile(gains, data["x"].shape[-1] // len(gains))
            return _predictions(p, x, project_first)

        return {"jacobian": jax.jacfwd(predictions)(p["gains"])}

    return [partial(jacobian, project_first=flag) for flag in (False, True)]


def transformer(heads: int) -> Spellings:
    def norm(p: Tree, name: str, x: Any) -> Any:
        return jax.nn.standardize(x, epsilon=1e-5) * p[f"{name}_weight"] + p[f"{name}_bias"]

    def loss(p: Tree, data: Tree) -> Any:
        x = data["x"]
        for layer in sorted({name.rpartition(".")[0] for name in p if "norm1" in name}):
            projected = linear(p, f"{layer}.self_attn.in_proj", x).reshape(len(x), 3, heads, -1)
            mixed = jax.nn.dot_product_attention(*jnp.unstack(projected, axis=1)).reshape(x.shape)
            x = norm(p, f"{layer}.norm1", x + linear(p, f"{layer}.self_attn.out_proj", mixed))
            inner = jax.nn.relu(linear(p, f"{layer}.linear1", x))
            x = norm(p, f"{layer}.norm2", x + linear(p, f"{layer}.linear2", inner))
        return jnp.mean((x - data["y"]) ** 2)

    return [jax.grad(loss)]


def cell_jacobians() -> Spellings:
    def step(mean: Any, p: Tree, h: Any) -> Any:
        (h,) = _advance(p, (h,), _from_input(p, mean, ""), "")
        return mean + linear(p, "out", jax.nn.relu(linear(p, "mid", h)))

    return [lambda p, s: {"jacobian": jax.jacrev(step)(s["mean"], p, s["h"])}]


def laplacian() -> Spellings:
    def kinetic(p: Tree, data: Tree) -> Any:
        def log_psi(x: Any) -> Any:
            features = jnp.stack([x, jnp.full_like(x, x.mean())], -1)
            return jnp.linalg.slogdet(linear(p, "mix", jnp.tanh(linear(p, "embed", features))))[1]

        first = jax.jacrev(log_psi)
        return -0.5 * (jnp.diagonal(jax.jacrev(first)(data["x"])) + first(data["x"]) ** 2).sum()

    return [jax.grad(kinetic)]


def block_diag(gradient: bool) -> Spellings:
    def matrix(blocks: Tree) -> Any:
        return jax.scipy.linalg.block_diag(*blocks.values())

    if gradient:
        return [lambda _, blocks: jax.grad(lambda b: (matrix(b) ** 2).sum())(blocks)]
    return [lambda _, blocks: {"matrix": matrix(blocks)}]


def ensemble() -> Spellings:
    def loss(data: Tree, p: Tree, project_first: bool) -> Any:
        return jnp.mean((_layer(p, data["x"], project_first) - data["y"]) ** 2)

    return [jax.grad(partial(loss, project_first=flag), 1) for flag in (False, True)]


def small_matrices(operator: str) -> Spellings:
    def logabsdet(A: Any) -> Any:
        return jnp.linalg.slogdet(A)[1]

    operators: dict[str, Callable[[Tree, Tree], Tree]] = {
        "solve": lambda _, s: {"x": jnp.linalg.solve(s["A"], s["b"])},
        "slogdet": lambda _, s: {"x": logabsdet(s["A"])},
        "gradslogdet": lambda _, s: {"A": jax.grad(logabsdet)(s["A"])},
    }
    return [operators[operator]]
