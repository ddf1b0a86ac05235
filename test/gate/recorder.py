"""Records the aten calls that a program makes, composites and their parts alike."""

import contextlib

import torch
from torch._C import DispatchKey, DispatchKeySet, _dispatch_has_kernel_for_dispatch_key
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from .calls import bind, inexact, name_of

_AUTOGRAD = (
    DispatchKeySet(DispatchKey.AutogradFunctionality)
    | DispatchKeySet(DispatchKey.AutogradOther)
    | DispatchKeySet(DispatchKey.ADInplaceOrView)
)


def _snapshot(value):
    if isinstance(value, list | tuple):
        return [_snapshot(item) for item in value]
    if not isinstance(value, torch.Tensor):
        return value
    if value._is_zerotensor():
        return torch.zeros(value.shape, dtype=value.dtype)
    return value.detach().clone()


class Recorder(TorchDispatchMode):
    def __init__(self, wanted):
        super().__init__()
        self.wanted, self.calls, self.opens_composites = wanted, [], False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, name_of(func)
        if name in self.wanted:
            named = {key: _snapshot(value) for key, value in kwargs.items()}
            self.calls.append(bind(name, *_snapshot(args), **named))
        composite = DispatchKey.CompositeImplicitAutograd
        if self.opens_composites and _dispatch_has_kernel_for_dispatch_key(func.name(), composite):
            with self:
                return func._op_dk(composite, *args, **kwargs)
        return func(*args, **kwargs)

    @contextlib.contextmanager
    def above_composites(self):
        """Autograd would expand a composite before a dispatch mode sees it."""
        self.opens_composites = True
        try:
            with self, torch._C._ExcludeDispatchKeyGuard(_AUTOGRAD):
                yield
        finally:
            self.opens_composites = False


def record(wanted, program, inputs=()):
    """The calls of `program`, and of its backward to `inputs`, up to any that raises."""
    recorder = Recorder(wanted)
    with contextlib.suppress(Exception), recorder.above_composites():
        program()
    if inputs:
        with contextlib.suppress(Exception):
            with recorder:
                results = tree_leaves(program())
            live = [y for y in results if torch.is_tensor(y) and y.requires_grad and inexact(y)]
            seeds = [torch.randn_like(y) for y in live]
            with recorder.above_composites():
                torch.autograd.grad(live, inputs, seeds, allow_unused=True)
    return recorder.calls


def record_transformed(wanted, program):
    """The calls that reach the kernels, below all transforms."""
    with Recorder(wanted) as recorder:
        program()
    return recorder.calls
