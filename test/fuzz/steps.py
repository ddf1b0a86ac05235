"""The kinds of step that random programs are made of.

A step takes the `Sample` that is being run and a vector `h` of WIDTH numbers, and returns the next
such vector. To add a kind, write one function under `@step`. It gets `k`, a random index below
WIDTH, and one callable for each block of steps that it encloses. A step is written once for both
sides of the comparison: where the oracle must avoid a feature, the step takes it from `s.tools`.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

WIDTH = 4

# A trait is something that a step does, and that an enclosing step or transform may rule out.
#: The step must run at most once in a call, as it owns a layer's statistics or a row of draws.
ONCE = "once"
#: The step draws numbers. The oracle needs them, and they cannot leave an inner transform.
DRAWS = "draws"
#: The step changes gradients and not values, which only a single reverse pass gives a meaning.
REVERSE_ONLY = "reverse only"


@dataclass(frozen=True)
class Kind:
    run: Callable
    blocks: int
    traits: frozenset
    #: The traits that the steps inside its blocks must not have.
    rules_out: frozenset
    #: Makes, from `k`, the module that the step finds as `s.layer`. Its buffers are compared.
    layer: Callable | None


KINDS = {}


def step(blocks=0, traits=(), rules_out=(), layer=None):
    def register(run):
        KINDS[run.__name__] = Kind(run, blocks, frozenset(traits), frozenset(rules_out), layer)
        return run

    return register


# Arithmetic and indexing.


@step()
def dense(s, h, k):
    return torch.tanh(s.w.roll(k) * h + s.w @ h / 2)


@step()
def stopped_gradient(s, h, k):
    return h * (h.data if k % 2 else h.detach()).cos()


@step()
def pick_by_label(s, h, k):
    return h + h[s.label] * s.w[(s.label + k) % WIDTH].sin()


@step()
def window_at_label(s, h, k):
    doubled = torch.cat([h, s.w])
    start = (s.label + k) % WIDTH
    return doubled[start : start + WIDTH] if k % 2 else doubled.narrow(0, start, WIDTH) * 1


@step()
def tensor_of_numbers(s, h, k):
    return h * torch.tensor([1.0, s.label * 0.2 + 0.5, 0.8, s.label < k]).add(0.3)


@step()
def attention(s, h, k):
    rows = h.view(1, 1, 2, 2)
    with sdpa_kernel(SDPBackend.MATH):
        mixed = F.scaled_dot_product_attention(rows, s.w.view_as(rows), rows, is_causal=k < 2)
    return mixed.reshape(WIDTH)


# Values that Python reads.


def is_high(h, k):
    """The odd threshold keeps exact zeros and ones away from the edge."""
    return h[k] > 0.0371


@step(blocks=2)
def branch(s, h, k, first, second):
    return first(h) if is_high(h, k) else second(h)


@step()
def read_label(s, h, k):
    return h.roll(int(s.label) + k)


@step()
def select_by_mask(s, h, k):
    return h - h[h < 0.0371].sin().sum() / 2


@step()
def halve_until_small(s, h, k):
    while h.abs().max() > 0.77:
        h = h / 2
    return h


@step()
def guarded_factor(s, h, k):
    matrix = torch.diag(h[k] * torch.ones(2) + 0.0371)
    try:
        return h / (1 + torch.linalg.cholesky(matrix + torch.eye(2) * (matrix[0, 0] > 0)).sum())
    except torch.linalg.LinAlgError:
        return h.sin()


# Python state. None of it is protected by `finally`, so a run that stopped half way would show.


class PythonState:
    """What a program keeps from one call to the next."""

    def __init__(self):
        self.cache, self.depth = [], 0
        self.layer = nn.Identity()
        self.masks, self.is_filled = {}, False
        self.table = nn.Module()
        self.table.register_buffer("values", torch.zeros(WIDTH))

    def is_at_rest(self):
        hooks = self.layer._forward_hooks
        return not self.cache and not self.depth and not hooks and self.layer.training


@step(blocks=1)
def cache_that_is_cleared(s, h, k, block):
    s.state.cache.append(h * 0.3)
    h = block(h) + s.state.cache[-1] / len(s.state.cache)
    s.state.cache.pop()
    return h


@step(blocks=1)
def counter_of_depth(s, h, k, block):
    s.state.depth += 1
    h = block(h) * (1 + s.state.depth / 10)
    s.state.depth -= 1
    return h


@step(blocks=1)
def temporary_hook(s, h, k, block):
    handle = s.state.layer.register_forward_hook(lambda _, __, y: y.sin())
    h = s.state.layer(block(h))
    handle.remove()
    return h


@step(blocks=1)
def temporary_eval(s, h, k, block):
    was_training = s.state.layer.training
    s.state.layer.eval()
    h = block(h)
    s.state.layer.train(was_training)
    return h * 0.9 if was_training else h


@step()
def table_filled_on_first_use(s, h, k):
    if not s.state.is_filled:
        s.state.table.values.copy_(torch.arange(WIDTH).cos())
        s.state.is_filled = True
    return h + s.state.table.values / 4


@step()
def cached_mask(s, h, k):
    if k not in s.state.masks:
        s.state.masks[k] = torch.ones(WIDTH).index_fill_(0, torch.tensor(k), 0.5)
    return h * s.state.masks[k]


# Writes.


@step()
def fill_new_tensor(s, h, k):
    table = torch.ones(2, WIDTH)
    table[0] = h
    table.T[k].mul_(s.w[k])
    return table.prod(0)


@step()
def write_at_label(s, h, k):
    copy = h.clone()
    copy[s.label] = h[k].sin() * s.w[0]
    return copy


@step()
def add_at_label(s, h, k):
    total = torch.zeros(WIDTH + 1)
    view = total[1:]
    if k % 2:
        total[s.label] += h[k]
    else:
        total[s.label : s.label + 2].add_(h[:2])
    return h + view * s.w


@step()
def write_through_view(s, h, k):
    h = h * 0.9
    h.view(2, 2)[k % 2].add_(s.w[:2])
    return h.sin()


# Functions. None has a rule for vmap or for forward mode.


class Product(torch.autograd.Function):
    """Has two results, and keeps a Python number beside its tensors."""

    @staticmethod
    def forward(ctx, a, b, shift):
        ctx.shift = shift
        ctx.save_for_backward(a, b)
        return (a + shift).sin() * b, a * a

    @staticmethod
    def backward(ctx, first, second):
        a, b = ctx.saved_tensors
        angle = a + ctx.shift
        return first * angle.cos() * b + 2 * a * second, first * angle.sin(), None


class Exponential(torch.autograd.Function):
    """Has `setup_context`, and saves its result."""

    @staticmethod
    def forward(a):
        return a.exp()

    @staticmethod
    def setup_context(ctx, inputs, result):
        ctx.save_for_backward(result)

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0]


class Piecewise(torch.autograd.Function):
    """Branches on a value, forward and backward."""

    @staticmethod
    def forward(ctx, a):
        ctx.save_for_backward(a)
        return a.cos() if is_high(a, 1) else -a

    @staticmethod
    def backward(ctx, grad):
        (a,) = ctx.saved_tensors
        return -grad * a.sin() if is_high(a, 1) else -grad


class InNumPy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, a):
        ctx.save_for_backward(a)
        return torch.as_tensor(np.arctan(a.detach().numpy()))

    @staticmethod
    def backward(ctx, grad):
        return grad / (1 + ctx.saved_tensors[0] ** 2)


class NegatedInPlace(torch.autograd.Function):
    @staticmethod
    def forward(ctx, a):
        ctx.mark_dirty(a.neg_())
        return a

    @staticmethod
    def backward(ctx, grad):
        return -grad


@step()
def function_of_two(s, h, k):
    product, square = Product.apply(h, s.w, k / 3)
    return product + square.tanh() if k % 2 else product


@step()
def function_saving_result(s, h, k):
    return Exponential.apply(-h * h)


@step()
def function_with_branch(s, h, k):
    return Piecewise.apply(h)


@step()
def function_in_numpy(s, h, k):
    return InNumPy.apply(h)


@step()
def function_in_place(s, h, k):
    return NegatedInPlace.apply(h + 0.2)


# Checkpoints and control flow.


@step(blocks=1)
def checkpoint(s, h, k, block):
    return s.tools.checkpoint(block, h, use_reentrant=k == 0)


@step(blocks=2)
def cond(s, h, k, first, second):
    return s.tools.cond(is_high(h, k), lambda a: first(a) * 1, lambda a: second(a) * 1, (h,))


@step(blocks=1, rules_out=[ONCE])
def while_loop(s, h, k, block):
    def body(count, a):
        return count + 2, block(a) * 0.9

    return s.tools.while_loop(lambda count, a: count < s.label, body, (torch.tensor(0), h))[1]


@step(blocks=1, rules_out=[ONCE])
def scan(s, h, k, block):
    def body(carry, factor):
        return block(carry) * factor.cos(), carry.sum()

    h, sums = s.tools.scan(body, h, s.w[:2])
    return h + sums.repeat(2).sin()


# Derivatives and maps inside the program.


def energy(block):
    """Depends on its argument even where the block does not."""
    return lambda a: (block(a) + a).cos().sum()


@step(blocks=1, rules_out=[REVERSE_ONLY, DRAWS])
def inner_autograd(s, h, k, block):
    with torch.enable_grad():
        a = h.clone().requires_grad_()
        (force,) = torch.autograd.grad(energy(block)(a), a, create_graph=True)
    return h - force.tanh() / 2


@step(blocks=1, rules_out=[REVERSE_ONLY, DRAWS])
def inner_grad(s, h, k, block):
    return h - s.tools.grad(energy(block))(h).tanh() / 2


@step(blocks=1, rules_out=[REVERSE_ONLY, DRAWS])
def inner_jvp(s, h, k, block):
    return h + s.tools.tangent(block, h, s.w.roll(k)).tanh() / 2


@step(blocks=1, rules_out=[ONCE])
def inner_vmap(s, h, k, block):
    return s.tools.vmap(block)(torch.stack([h, s.w - h])).mean(0)


# Hooks.


@step(traits=[REVERSE_ONLY])
def tensor_hook(s, h, k):
    h = h + s.x * s.w / 4
    if h.requires_grad:
        h.register_hook(lambda grad: grad.roll(1) / 2)
    return h


@step(traits=[REVERSE_ONLY])
def module_hook(s, h, k):
    layer = nn.Tanh()
    layer.register_full_backward_hook(lambda _, grads, __: (grads[0] * 1.5,))
    return layer(h + s.x * s.w / 4)


# State and draws.


@step(traits=[ONCE], layer=lambda k: nn.BatchNorm1d(1, eps=0.1, momentum=[None, 0.1, 0.4, 1][k]))
def batch_norm(s, h, k):
    return s.layer((h + s.x).view(WIDTH, 1)).view(WIDTH)


@step(traits=[ONCE, DRAWS])
def noise(s, h, k):
    makers = [lambda: torch.rand(WIDTH), lambda: torch.empty_like(s.x).detach().uniform_()]
    return h * (0.5 + s.draw(makers[k % 2]))


@step(traits=[ONCE, DRAWS])
def dropout(s, h, k):
    return h * (0.25 + s.draw(lambda: F.dropout(torch.ones(WIDTH), 0.5)) / 2)


# Tensor subclasses.


class Tagged(torch.Tensor):
    """Carries an attribute through every operator, and multiplies `asinh` by it."""

    @staticmethod
    def of(tensor, gain):
        tagged = tensor.as_subclass(Tagged)
        tagged.gain = gain
        return tagged

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        result = super().__torch_function__(func, types, args, kwargs)
        if func is torch.asinh:
            return result.as_subclass(torch.Tensor) * args[0].gain
        gains = [vars(a)["gain"] for a in args if isinstance(a, Tagged) and "gain" in vars(a)]
        for part in result if isinstance(result, tuple) else [result]:
            if gains and isinstance(part, Tagged):
                part.gain = gains[0]
        return result


@step()
def subclass_argument(s, h, k):
    """A program with this step is given its weights as a `Tagged`."""
    return torch.asinh(s.given_w * h)


@step()
def subclass_in_checkpoint(s, h, k):
    return s.tools.checkpoint(torch.asinh, Tagged.of(h, 0.7), use_reentrant=False)


@step()
def subclass_in_grad(s, h, k):
    return s.tools.grad(lambda a: torch.asinh(a).sum())(Tagged.of(h, 0.7)).as_subclass(torch.Tensor)
