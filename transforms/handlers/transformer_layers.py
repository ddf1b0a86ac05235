"""Gives the transformer modules under a transform the results of eager's fast paths.

In eval mode, and if nothing needs a gradient, eager calls fused kernels. These have no batch rules,
so a transform takes the modules' ordinary code. The two differ in these ways:

- TransformerEncoder leaves zeros at padded positions, before its final norm.
- TransformerEncoderLayer takes every element of a mask that is not zero to hide its key entirely.
- That layer and MultiheadAttention give NaN for a query whose keys are all hidden.
- That layer reads the weights of its parts, and does not call them. It drops nothing, its GELU is
  the exact one, and a subclass's blocks have no effect.

Each handler finds out whether an eager call would take the fast path, and then computes what that
path does with ordinary operators. Unlike other handlers, these three are also traced by Dynamo.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..core import internals, levels, modes, tracing, wrappers
from ..core.type_names import Function


def _is_differentiated(tensor: Tensor) -> bool:
    """Whether the tensor requires a gradient or has a tangent. The fast paths support neither."""
    if torch.is_grad_enabled() and wrappers.is_recorded(tensor):
        return True
    for layer in wrappers.layers(tensor) if modes.in_forward_mode() else ():
        with levels.down_to(internals.maybe_get_level(layer)):
            is_mapped = internals.is_batchedtensor(layer)
            if not is_mapped and internals.unpack_dual(layer).tangent is not None:
                return True
    return False


def _has_torch_function(tensors: list[Tensor]) -> bool:
    if torch.compiler.is_dynamo_compiling() or not tracing.is_being_compiled():
        return torch.overrides.has_torch_function(tensors)
    # Non-strict export traces with torch function modes, which an eager call would not have.
    with modes.without_function_modes():
        return torch.overrides.has_torch_function(tensors)


def _suit_fused_kernels(tensors: list[Tensor]) -> bool:
    devices = "cpu", "cuda", "xpu", internals.privateuse1_name()
    return tensors[0].device.type in devices and not any(map(_is_differentiated, tensors))


# Dynamo cannot trace a look through wrappers, but it runs an operator on its fake tensors, and a
# front-mode kernel gets those with their wrappers on. It keeps only a result's size as a constant,
# so the answer is one element or none. Nothing reads that tensor, so it leaves the graph again.
_library = torch.library.Library("_vmap", "FRAGMENT")
_library.define("suit_fused_kernels(Tensor[] tensors) -> Tensor")
for _key in "FuncTorchDynamicLayerFrontMode", "CompositeImplicitAutograd":
    _library.impl("suit_fused_kernels", lambda x: torch.empty(int(_suit_fused_kernels(x))), _key)


def _may_be_fused(x: Tensor) -> bool:
    """Makes the checks that eager makes before it looks at a layer's parts, which may be any."""
    return internals.is_attention_fastpath_enabled() and x.dim() == 3


def _allows_fast_path(x: Tensor, *modules: nn.Module) -> bool:
    """Makes the other checks of all three fast paths. The kernel reads the weights of `modules`."""
    names = "in_proj_weight", "in_proj_bias", "weight", "bias"
    weights = [getattr(module, name, None) for module in modules for name in names]
    tensors = [x, *(weight for weight in weights if weight is not None)]
    if x.is_nested or torch.is_autocast_enabled() or _has_torch_function(tensors):
        return False
    if torch.compiler.is_dynamo_compiling():
        return bool(torch.ops._vmap.suit_fused_kernels(tensors).numel())
    return _suit_fused_kernels(tensors)


def _parts(layer: nn.TransformerEncoderLayer) -> list[nn.Module]:
    attention = layer.self_attn
    return [attention, attention.out_proj, layer.norm1, layer.norm2, layer.linear1, layer.linear2]


def _is_fusable(attention: nn.MultiheadAttention) -> bool:
    return bool(
        attention.batch_first
        and internals.has_packed_projections(attention)
        and attention.in_proj_bias is not None
        and attention.num_heads % 2 == 0
    )


def _are_masks(*masks: Tensor | None) -> bool:
    """Whether each mask that is given has a type that the ordinary code accepts."""
    return all(m is None or m.dtype == torch.bool or m.is_floating_point() for m in masks)


def _without_keys(x: Tensor, heads: int, mask: Tensor | None, padding: Tensor | None) -> Tensor:
    """Whether, in some head, the boolean masks hide all keys from each position of `x`."""
    length = x.shape[1]
    hidden = torch.zeros((1, 1, 1, length), dtype=torch.bool, device=x.device)
    if mask is not None:
        hidden = hidden | (mask.reshape(-1, heads, length, length) if mask.dim() == 3 else mask)
    if padding is not None:
        hidden = hidden | padding[:, None, None, :]
    return hidden.all(3).any(1).unsqueeze(2)


def attention(
    stock: Function,
    self: nn.MultiheadAttention,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    key_padding_mask: Tensor | None = None,
    need_weights: bool = True,
    attn_mask: Tensor | None = None,
    *args: object,
    **kwargs: object,
) -> object:
    """Handles MultiheadAttention.forward."""
    masks = [mask for mask in (attn_mask, key_padding_mask) if mask is not None]
    output, weights = stock(
        self, query, key, value, key_padding_mask, need_weights, attn_mask, *args, **kwargs
    )
    if (
        masks
        and not self.training
        and all(mask.dtype == torch.bool for mask in masks)
        and query is key is value
        and _may_be_fused(query)
        and _is_fusable(self)
        and self.bias_k is None
        and not self.add_zero_attn
        and _allows_fast_path(query, self, self.out_proj)
        and query.dtype == self.in_proj_weight.dtype
    ):
        unseeing = _without_keys(query, self.num_heads, attn_mask, key_padding_mask)
        output = output.masked_fill(unseeing, math.nan)
    return output, weights


def _as_the_fused_layer(
    layer: nn.TransformerEncoderLayer, x: Tensor, mask: Tensor | None, padding: Tensor | None
) -> Tensor:
    """Computes what the kernel of TransformerEncoderLayer does, given boolean masks."""
    heads = layer.self_attn
    if x.is_cpu and torch.is_autocast_enabled("cpu"):
        # Autocast may give the queries another type than x, and a float32 mask suits any.
        like = x.new_empty((), dtype=torch.float32)
        mask, padding = (m if m is None else _additive(m, like) for m in (mask, padding))

    def attend(x: Tensor) -> Tensor:
        x = x.transpose(0, 1)
        return functional.multi_head_attention_forward(
            x,
            x,
            x,
            heads.embed_dim,
            heads.num_heads,
            heads.in_proj_weight,
            heads.in_proj_bias,
            bias_k=None,
            bias_v=None,
            add_zero_attn=False,
            dropout_p=0.0,
            out_proj_weight=heads.out_proj.weight,
            out_proj_bias=heads.out_proj.bias,
            key_padding_mask=padding,
            need_weights=False,
            attn_mask=mask,
        )[0].transpose(0, 1)

    def feed_forward(x: Tensor) -> Tensor:
        x = functional.linear(x, layer.linear1.weight, layer.linear1.bias)
        x = functional.gelu(x) if layer.activation_relu_or_gelu == 2 else x.relu()
        return functional.linear(x, layer.linear2.weight, layer.linear2.bias)

    def normalize(x: Tensor, norm: nn.LayerNorm) -> Tensor:
        return functional.layer_norm(x, x.shape[-1:], norm.weight, norm.bias, norm.eps)

    for block, norm in (attend, layer.norm1), (feed_forward, layer.norm2):
        result = block(normalize(x, norm) if layer.norm_first else x)
        # The kernel adds in place, so the sum keeps the type that CPU autocast gives the block.
        x = (x + result).to(result.dtype)
        x = x if layer.norm_first else normalize(x, norm)
    return x


def encoder_layer(
    stock: Function,
    self: nn.TransformerEncoderLayer,
    src: Tensor,
    src_mask: Tensor | None = None,
    src_key_padding_mask: Tensor | None = None,
    is_causal: bool = False,
) -> object:
    """Handles TransformerEncoderLayer.forward."""
    if not (
        not self.training
        and _may_be_fused(src)
        and _are_masks(src_mask, src_key_padding_mask)
        and _is_fusable(self.self_attn)
        and self.activation_relu_or_gelu
        and self.norm1.eps == self.norm2.eps
        and not any(internals.has_forward_hooks(m) for m in self.modules())
        and _allows_fast_path(src, *_parts(self))
    ):
        return stock(self, src, src_mask, src_key_padding_mask, is_causal)
    mask, padding = (m if m is None else m.bool() for m in (src_mask, src_key_padding_mask))
    # The fast path reads the masks, whatever is_causal says.
    output = _as_the_fused_layer(self, src, mask, padding)
    if mask is None and padding is None:
        return output
    return output.masked_fill(_without_keys(src, self.self_attn.num_heads, mask, padding), math.nan)


def encoder(
    stock: Function,
    self: nn.TransformerEncoder,
    src: Tensor,
    mask: Tensor | None = None,
    src_key_padding_mask: Tensor | None = None,
    is_causal: bool | None = None,
) -> object:
    """Handles TransformerEncoder.forward."""
    given = src_key_padding_mask
    if not (
        given is not None
        and mask is None
        and _may_be_fused(src)
        and getattr(self, "use_nested_tensor", False)
        and not self.layers[0].training
        and _are_masks(given)
        and given.shape == src.shape[:2]
        and _allows_fast_path(src, *_parts(self.layers[0]))
    ):
        return stock(self, src, mask, given, is_causal)

    # A nested tensor keeps the first positions of each sequence, as many as are not padding.
    lengths = given.logical_not().sum(1, keepdim=True)
    dropped = torch.arange(src.shape[1], device=src.device) >= lengths
    padding = dropped
    if getattr(self, "mask_check", True):
        # Eager then nests a sample only if all its padding is at the end.
        is_nested = (dropped == given.bool()).all()
        padding = torch.where(is_nested, _additive(dropped, src), _additive(given, src))
        dropped = dropped & is_nested
    # What a dropped position holds must reach no other, even if it is NaN.
    output = src.masked_fill(dropped.unsqueeze(2), 0)
    for layer in self.layers:
        output = layer(output, src_mask=None, is_causal=False, src_key_padding_mask=padding)
    output = output.masked_fill(dropped.unsqueeze(2), 0)
    return output if self.norm is None else self.norm(output)


def _additive(mask: Tensor, like: Tensor) -> Tensor:
    """Returns the mask as numbers that are added to the attention's scores."""
    if mask.is_floating_point():
        return mask
    return torch.zeros_like(mask, dtype=like.dtype).masked_fill(mask, -math.inf)
