"""Computes flex_attention with ordinary operators under transforms.

Like the uncompiled flex_attention, this holds the whole matrix of scores in memory.
"""

import math
from typing import Any

import torch
from torch import Tensor

from ..core import levels, tracing
from ..core.type_names import Function


def _at_each_score(f: Function, scores: Tensor) -> Any:
    """Maps f(score, batch, head, query's position, key's position) over all scores."""
    for dim in reversed(range(4)):
        f = torch.vmap(f, (0, *(0 if d == dim else None for d in range(4))))
    return f(scores, *(torch.arange(size, device=scores.device) for size in scores.shape))


def flex_attention(
    stock: Function,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Function | None = None,
    block_mask: Any = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: object = None,
    **more: Any,
) -> Any:
    """Handles flex_attention. Stock gets the invalid calls, so that the errors are its own."""
    tensors = query, key, value
    is_valid = (
        all(t.dim() == 4 and t.dtype == query.dtype and not t.is_nested for t in tensors)
        and (query.size(1) % key.size(1) == 0 if enable_gqa else query.size(1) == key.size(1))
        and (block_mask is None or block_mask.shape[-2:] == (query.size(2), key.size(2)))
        and (block_mask is not None or query.size(0) == key.size(0))
    )
    is_functionalized = any(level.kind == levels.FUNCTIONALIZE for level in levels.stack())
    if not is_valid or is_functionalized or tracing.is_traced():
        options = score_mod, block_mask, scale, enable_gqa, return_lse, kernel_options
        return stock(*tensors, *options, **more)
    if (group := query.size(1) // key.size(1)) > 1:
        key, value = key.repeat_interleave(group, 1), value.repeat_interleave(group, 1)
    wide = torch.promote_types(query.dtype, torch.float32)
    scores = query.to(wide) @ key.to(wide).mT * (query.size(-1) ** -0.5 if scale is None else scale)
    if score_mod:
        scores = _at_each_score(score_mod, scores)
    if block_mask is not None:
        seen = _at_each_score(lambda score, *place: block_mask.mask_mod(*place), scores)
        scores = scores.where(seen, -math.inf)
    # A query whose keys are all hidden gets zeros, and must not make the gradients NaN.
    is_blind = scores.isneginf().all(-1, keepdim=True)
    finite = scores.masked_fill(is_blind, 0)
    result = finite.softmax(-1).masked_fill(is_blind, 0).to(query.dtype) @ value
    wanted = more.get("return_aux")
    if not return_lse and wanted is None:
        return result
    lse = finite.logsumexp(-1).masked_fill(is_blind.squeeze(-1), -math.inf)
    if wanted is None:
        return result, lse
    module: Any = torch.nn.attention.flex_attention
    largest = scores.amax(-1) if wanted.max_scores else None
    return result, module.AuxOutput(lse=lse if wanted.lse else None, max_scores=largest)
