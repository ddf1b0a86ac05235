"""Programs with scan, while_loop, cond and map, for torch's functions and for Python's."""

import random
from types import SimpleNamespace

import torch
from torch._higher_order_ops.map import map as map_rows
from torch._higher_order_ops.scan import scan
from torch._higher_order_ops.while_loop import while_loop
from torch.utils._pytree import tree_leaves, tree_map

from helpers.compiling import compiled, without_inductor
from helpers.oracles import Case, assert_close, normal, plain_grad, plain_jacobian


def python_scan(step, state, xs, reverse=False):
    ys, order = [], -1 if reverse else 1
    for t in range(len(tree_leaves(xs)[0]))[::order]:
        state, y = step(state, tree_map(lambda x, t=t: x[t], xs))
        ys.append(y)
    return state, tree_map(
        lambda *rows: None if rows[0] is None else torch.stack(rows), *ys[::order]
    )


def python_while(goes_on, body, state):
    while goes_on(*state):
        state = body(*state)
    return tuple(state)


TORCH = SimpleNamespace(
    scan=scan,
    while_loop=while_loop,
    cond=torch.cond,
    map=map_rows,
    grad=torch.func.grad,
    jacobian=torch.func.jacfwd,
)
PYTHON = SimpleNamespace(
    scan=python_scan,
    while_loop=python_while,
    cond=lambda flag, yes, no, operands: (yes if flag else no)(*operands),
    map=lambda f, xs, *args: python_scan(lambda state, x: (state, f(x, *args)), (), xs)[1],
    grad=plain_grad,
    jacobian=plain_jacobian,
)
#: Each program takes one of those namespaces, a matrix, a vector and a sequence of vectors.
MAKERS = normal(3, 3, scale=0.5), normal(3), normal(4, 3)


def case_of(program, stack="", seed=0):
    def tested(*args):
        # A Case also calls this outside any transform, where torch's own loops take fewer bodies.
        is_ours = (
            torch.compiler.is_dynamo_compiling() or torch._C._are_functorch_transforms_active()
        )
        return program(TORCH if is_ours else PYTHON, *args)

    return Case.of(tested, *MAKERS, oracle=lambda *args: program(PYTHON, *args)).under(stack, seed)


def check_compiled(program, stack, seed=0, backend=without_inductor, backward=False, **options):
    """Compares with loops of plain autograd. `backward` adds a backward pass outside the graph."""
    case = case_of(program, stack, seed)
    tested = compiled(case.tested, backend, **options)
    for _ in range(2):
        args = [x.requires_grad_(backward) for x in case.arguments()]
        results = [f(*args) for f in (tested, case.oracle)]
        assert_close(*results, 1e-7)
        if backward:
            losses = [sum(y.sin().sum() for y in ys) + 0 * args[0].sum() for ys in results]
            assert_close(
                *(torch.autograd.grad(y, args, materialize_grads=True) for y in losses), 1e-7
            )


_OPERATIONS = [
    lambda w, a, b: (a @ w).tanh() + b,
    lambda w, a, b: (w @ a).sin() * b.cos(),
    lambda w, a, b: a * b.sigmoid(),
    lambda w, a, b: a.softmax(0) - b.flip(0),
    lambda w, a, b: torch.cat([a[:1] * w[0, 0], b[1:]]),
    lambda w, a, b: torch.nn.functional.layer_norm(a, (3,), w[1], b, eps=0.1),
    lambda w, a, b: torch.linalg.solve(w @ w.T + torch.outer(a, a) + torch.eye(3), b),
    lambda w, a, b: a.detach() * b.tanh(),
    lambda w, a, b: torch.where(a > 0, b, a.sin()),
    lambda w, a, b: (w[:, :2].T.exp() @ a).sum().cos() * b,
    lambda w, a, b: a,
]


def _random_function(rng, kinds):
    """Returns a function of two vectors to one, which nests the given kinds of control flow."""
    first, second = rng.choices(_OPERATIONS, k=2)
    if not kinds:
        return lambda f, w, xs, a, b: second(w, first(w, a, b), a)
    inner, other = _random_function(rng, kinds[1:]), _random_function(rng, [])
    starts_shared, reverse = rng.random() < 0.5, rng.random() < 0.3

    def by_scan(f, w, xs, a, b):
        def step(state, x):
            new = inner(f, w, xs, state["h"], x).tanh()
            return {"h": first(w, state["old"], b), "old": new}, (new, x * state["h"].sum())

        start = {"h": torch.ones(3) if starts_shared else a, "old": torch.zeros(3)}
        state, (ys, zs) = f.scan(step, start, xs, reverse=reverse)
        return state["h"] + ys[1] * a + zs.mean(0)

    def by_while_loop(f, w, xs, a, b):
        def body(count, h):
            return count + 1, inner(f, w, xs, h, b).tanh()

        start = torch.zeros(()), torch.ones(3) if starts_shared else a
        return f.while_loop(lambda count, h: count < 3 * (a[0] + h[1]).sin(), body, start)[1]

    def by_cond(f, w, xs, a, b):
        return f.cond(
            a.sum() > 0, lambda a: inner(f, w, xs, a, b), lambda a: other(f, w, xs, b, a), (a,)
        )

    def by_map(f, w, xs, a, b):
        return f.map(lambda x, a: inner(f, w, xs, x, a), xs, a).sum(0) * b.cos()

    def by_grad(f, w, xs, a, b):
        return f.grad(lambda a: inner(f, w, xs, a, b).sin().sum())(a)

    by_kind = {"scan": by_scan, "while": by_while_loop, "cond": by_cond, "map": by_map}
    return (by_kind | {"grad": by_grad})[kinds[0]]


def random_case(seed, depth=2, orders=2):
    """Returns a random program, a stack of transforms, and whether to differentiate outside."""
    rng = random.Random(seed)
    kinds = rng.choices(["scan", "scan", "while", "cond", "map"], k=rng.randint(1, depth))
    derivatives = rng.choices(["vjp", "vjp", "jvp", "inside", "outside"], k=rng.randint(1, orders))
    if "inside" in derivatives:
        kinds.insert(1, "grad")
    stack = [name for name in derivatives if name in ("vjp", "jvp")]
    stack += ["vmap"] * rng.choice([0, 1, 1, 2] if stack else [1])
    rng.shuffle(stack)
    function = _random_function(rng, kinds)

    def program(functions, w, v, xs):
        return function(functions, w, xs, v, xs[0])

    return program, " ".join(stack), "outside" in derivatives
