"""Makes, runs and shrinks random programs. A program is a tuple of `Node`s, which run in order."""

import functools
import itertools
from dataclasses import dataclass, replace
from types import SimpleNamespace

import torch
from torch._higher_order_ops.scan import scan
from torch.utils.checkpoint import checkpoint

from helpers.oracles import loop, plain_grad, plain_jvp

from .steps import KINDS, WIDTH, PythonState, Tagged

MAX_DEPTH = 2
#: Small enough that the oracle's loops stay quick.
MAX_NODES = 9


@dataclass(frozen=True)
class Node:
    kind: str
    k: int
    blocks: tuple
    #: Is different for each node of a program, and below MAX_NODES.
    number: int

    def __repr__(self):
        return f"{self.kind}({', '.join([str(self.k), *(str(list(b)) for b in self.blocks)])})"


def random_program(rng, ruled_out):
    numbers = iter(range(MAX_NODES))

    def block(depth, ruled_out):
        names = [
            name
            for name, kind in KINDS.items()
            if not kind.traits & ruled_out and (depth < MAX_DEPTH or not kind.blocks)
        ]
        # Faults lie mostly where one feature encloses another.
        weights = [3 if KINDS[name].blocks else 1 for name in names]
        nodes = []
        for number in list(itertools.islice(numbers, rng.randint(1, 2 if depth else 3))):
            (name,) = rng.choices(names, weights)
            kind = KINDS[name]
            blocks = [block(depth + 1, ruled_out | kind.rules_out) for _ in range(kind.blocks)]
            nodes.append(Node(name, rng.randrange(WIDTH), tuple(blocks), number))
        return tuple(nodes)

    return block(0, frozenset(ruled_out))


def nodes_of(program):
    for node in program:
        yield node
        for block in node.blocks:
            yield from nodes_of(block)


def simpler(program):
    """Yields the programs that lack one node, with or without the steps that it encloses."""
    for i, node in enumerate(program):
        stand_ins = [(), *node.blocks]
        for j, block in enumerate(node.blocks):
            before, after = node.blocks[:j], node.blocks[j + 1 :]
            stand_ins += [(replace(node, blocks=(*before, b, *after)),) for b in simpler(block)]
        yield from (program[:i] + nodes + program[i + 1 :] for nodes in stand_ins)


def _python_while(goes_on, body, state):
    while goes_on(*state):
        state = body(*state)
    return state


def _python_scan(body, carry, xs):
    ys = []
    for x in xs:
        carry, y = body(carry, x)
        ys.append(y)
    return carry, torch.stack(ys)


#: What the tested program calls, and what stands for each in the oracle.
REAL_TOOLS = SimpleNamespace(
    checkpoint=checkpoint,
    cond=torch.cond,
    while_loop=torch._higher_order_ops.while_loop,
    scan=scan,
    grad=torch.func.grad,
    tangent=lambda f, x, along: torch.func.jvp(f, (x,), (along,))[1],
    vmap=torch.func.vmap,
)
PLAIN_TOOLS = SimpleNamespace(
    checkpoint=lambda f, x, use_reentrant: f(x),
    cond=lambda holds, first, second, args: (first if holds else second)(*args),
    while_loop=_python_while,
    scan=_python_scan,
    grad=plain_grad,
    tangent=lambda f, x, along: plain_jvp(lambda a: (f(a),), (x,), (along,))[0],
    vmap=loop,
)


class Sample:
    """One call of a program: its arguments, and what its steps may ask for."""

    def __init__(self, runner, x, w, label, draws):
        self.tools = PLAIN_TOOLS if runner.is_oracle else REAL_TOOLS
        self.x, self.given_w, self.label = x, w, label
        self.w = w.as_subclass(torch.Tensor) if isinstance(w, Tagged) else w
        self.runner, self.state, self.node = runner, runner.state, None
        self.draws = list(torch.zeros(MAX_NODES, WIDTH) if draws is None else draws)

    def run(self, block, h):
        for node in block:
            self.node = node
            blocks = [functools.partial(self.run, inner) for inner in node.blocks]
            h = KINDS[node.kind].run(self, h, node.k, *blocks)
        return h

    def draw(self, make):
        """Returns WIDTH random numbers. The oracle gets those that the tested call drew."""
        if not self.runner.is_oracle:
            self.draws[self.node.number] = make()
        return self.draws[self.node.number]

    @property
    def layer(self):
        """The module of the running step."""
        return self.runner.layers[str(self.node.number)]


class Runner:
    """A program as a function, with the layers that it keeps from one call to the next."""

    def __init__(self, program, is_oracle):
        self.program, self.is_oracle = program, is_oracle
        owners = [node for node in nodes_of(program) if KINDS[node.kind].layer]
        self.layers = torch.nn.ModuleDict({str(n.number): KINDS[n.kind].layer(n.k) for n in owners})
        self.layers.requires_grad_(False)
        self.state = PythonState()

    def __call__(self, x, w, label, draws=None):
        """The tested function returns its draws too, and the oracle takes them."""
        sample = Sample(self, x, w, label, draws)
        y = sample.run(self.program, x * sample.w.cos() + sample.w / 3)
        return y if self.is_oracle else (y, torch.stack(sample.draws))
