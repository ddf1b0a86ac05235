"""A call of an aten operator, as data that can be changed and sent to another process."""

import functools
from dataclasses import dataclass, replace

import torch
from torch.utils._pytree import tree_leaves

# Batch norm writes these, though some of its schemas do not say so.
STATISTICS = {"running_mean", "running_var"}
# Stock's kernels for these read or write out of bounds if given bad arguments.
UNCHECKED = ("_", "native_", "ctc_loss", "lu_unpack", "mkldnn_")


@functools.cache
def overload(name):
    """None if this torch has no such operator."""
    packet, _, rest = name.partition(".")
    found = getattr(getattr(torch.ops.aten, packet, None), rest or "default", None)
    return found if isinstance(found, torch._ops.OpOverload) else None


def name_of(op):
    return op.name().removeprefix("aten::")


def inexact(x):
    return x.is_floating_point() or x.is_complex()


def dense(x):
    return x if x.layout == torch.strided else x.to_dense()


def describe(value):
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(describe, value))}]"
    if not isinstance(value, torch.Tensor):
        return repr(value)
    kind = str(value.dtype).removeprefix("torch.")
    if value.layout != torch.strided:
        return f"{kind}{list(value.shape)} {value.layout}"
    text = f"{kind}{list(value.shape)}"
    if not inexact(value) and 0 < value.numel() <= 8:
        text += f"={value.tolist()}"
    return text if value.is_contiguous() else f"{text} strides {value.stride()}"


@dataclass(frozen=True, eq=False)
class Call:
    """Its tensors, those in lists too, are its operands, and are known by their positions."""

    name: str
    arguments: dict
    #: The operands in which eager has a gradient.
    differentiable: tuple = ()

    @functools.cached_property
    def _slots(self):
        slots = []
        for key, value in self.arguments.items():
            items = enumerate(value) if isinstance(value, list) else [(None, value)]
            slots += [(key, i, x) for i, x in items if isinstance(x, torch.Tensor)]
        return slots

    @property
    def operands(self):
        return [x for _, _, x in self._slots]

    @functools.cached_property
    def names(self):
        return [key for key, _, _ in self._slots]

    @functools.cached_property
    def written(self):
        declared = overload(self.name)._schema.arguments
        keys = {a.name for a in declared if a.alias_info and a.alias_info.is_write}
        if self.arguments.get("training") or self.arguments.get("use_input_stats"):
            keys |= STATISTICS
        return [k for k, key in enumerate(self.names) if key in keys]

    @property
    def is_backward(self):
        """Whether it relies on what a forward call has checked and saved."""
        return self.name.partition(".")[0].endswith(("backward", "gradient", "jvp"))

    @property
    def is_public(self):
        """Whether it promises to check its arguments."""
        trusts = self.arguments.get("unsafe") or "batch_sizes" in self.arguments
        return not (self.name.startswith(UNCHECKED) or self.is_backward or trusts)

    @property
    def free(self):
        """The operands whose values can change while the others' stay."""
        seeds = [k for k, key in enumerate(self.names) if key.startswith(("grad", "dx", "dgrad"))]
        return (seeds or [0]) if self.is_backward else list(range(len(self.names)))

    def _given(self, operands):
        given = {k: list(v) if isinstance(v, list) else v for k, v in self.arguments.items()}
        for (key, i, _), x in zip(self._slots, operands, strict=True):
            if i is None:
                given[key] = x
            else:
                given[key][i] = x
        return given

    def with_operands(self, operands):
        kept = tuple(k for k in self.differentiable if inexact(operands[k]))
        return Call(self.name, self._given(operands), kept)

    def with_operand(self, k, x):
        return self.with_operands([x if j == k else y for j, y in enumerate(self.operands)])

    def with_argument(self, key, value):
        return replace(self, arguments=self.arguments | {key: value})

    def in_place(self, *operands):
        """The results, and the operands that were written, as a tuple of tensors."""
        op = overload(self.name)
        results = tree_leaves(op(**self._given(operands)))
        if any(r.alias_info and r.alias_info.is_write for r in op._schema.returns):
            results = []
        results += [operands[k] for k in self.written]
        return tuple(
            y if isinstance(y, torch.Tensor) else torch.tensor(y) for y in results if y is not None
        )

    def __call__(self, *operands):
        """Like in_place, but it writes to copies."""
        return self.in_place(
            *(x.clone() if k in self.written else x for k, x in enumerate(operands))
        )

    def __repr__(self):
        return f"{self.name}({', '.join(f'{k}={describe(v)}' for k, v in self.arguments.items())})"


def bind(name, *args, **kwargs):
    keys = (argument.name for argument in overload(name)._schema.arguments)
    return Call(name, dict(zip(keys, args, strict=False)) | kwargs)
