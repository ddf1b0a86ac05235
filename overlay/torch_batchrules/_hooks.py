"""The series' edits to torch's Python files, made to a stock torch by hooking named functions."""

import ctypes
import functools
import gc
import inspect
import pkgutil
import sys
import warnings
from collections.abc import Callable
from types import (
    BuiltinMethodType,
    CodeType,
    FunctionType,
    MethodDescriptorType,
    ModuleType,
    WrapperDescriptorType,
)
from typing import Any

import torch._functorch

from . import _imports, _in_place, _releases, _stand_ins

Function = Callable[..., Any]

#: The targets that the running torch lacks.
missing: list[str] = []

_SLOW_TO_IMPORT = (
    "torch._dynamo.",
    "torch._functorch._aot_autograd.",
    "torch._inductor.",
    "torch.export._trace",
    "torch.nn.attention.flex_attention",
)
_CALL_BACKEND = "torch._dynamo.output_graph:OutputGraph.call_user_compiler"
_TRANSFORMS = "torch._functorch.eager_transforms"
_WITH_GRAD = f"{_TRANSFORMS}:_vjp_with_argnums {_TRANSFORMS}:grad_and_value_impl"
_WITH_LEVELS = f"{_WITH_GRAD} {_TRANSFORMS}:_jvp_with_argnums torch._functorch.vmap:_flat_vmap"


def _each(owner: str, names: str) -> str:
    return " ".join(owner + name for name in names.split())


#: Targets, as "module:name", and their decorator. A later row wraps an earlier one. A decorator
#: that is text is in transforms/.
_DECORATED: list[tuple[str, Any]] = [
    (_WITH_GRAD, "autograd.saved_tensor_hooks:ignoring_saved_tensor_hooks"),
    (_WITH_LEVELS, "core.levels:with_exits"),
    ("torch._functorch.vmap:_flat_vmap", "runs.splitting:with_reruns"),
    ("torch._functorch.vmap:_chunked_vmap", "runs.splitting:over_all_chunks"),
    (
        ""
        if _releases.LEAVES_INFERENCE_MODE
        else f"{_WITH_GRAD} {_TRANSFORMS}:_jvp_with_argnums {_TRANSFORMS}:_autograd_grad",
        "autograd.inference_mode:outside_inference_mode",
    ),
    (f"{_TRANSFORMS}:_undo_create_differentiable", _stand_ins.passing_other_leaves),
    (f"{_TRANSFORMS}:lazy_dynamo_disallow", _stand_ins.folding_around_writes),
    (f"{_TRANSFORMS}:jacfwd", "api.jacobians:with_chunks_and_any_aux"),
    (f"{_TRANSFORMS}:jacfwd {_TRANSFORMS}:jacrev", "api.jacobians:beside_complex_constants"),
    (_WITH_GRAD, "graphs.exporting:in_reverse_mode"),
    (
        f"{_TRANSFORMS}:grad_and_value_impl {_TRANSFORMS}:_jvp_with_argnums "
        "torch._functorch.vmap:vmap_impl",
        "graphs.exporting:exportable",
    ),
    (f"{_TRANSFORMS}:jacrev", "graphs.exporting:making_exportable"),
    (f"{_TRANSFORMS}:grad_and_value_impl", "core.subclasses:into_grad"),
    (f"{_TRANSFORMS}:_jvp_with_argnums", "core.subclasses:into_jvp"),
    (f"{_TRANSFORMS}:_vjp_with_argnums", "core.subclasses:into_vjp"),
    (f"{_TRANSFORMS}:safe_unpack_dual", "core.subclasses:out_of_dual"),
    (f"{_TRANSFORMS}:linearize", "api.nested_linearize:without_tracing"),
    (f"{_TRANSFORMS}:_undo_create_differentiable", "core.subclasses:out_of_grad"),
    (f"{_TRANSFORMS}:functionalize", "core.subclasses:into_functionalize"),
    (f"{_TRANSFORMS}:_unwrap_all_tensors_from_functional", "core.subclasses:out_of_grad"),
    ("torch._functorch.vmap:vmap_impl", "core.subclasses:into_vmap"),
    (f"{_TRANSFORMS}:grad_and_value_impl", "api.shortcuts:for_grad"),
    ("torch._functorch.vmap:vmap_impl", "api.shortcuts:for_vmap"),
    ("torch:_TorchCompileInductorWrapper.__call__", _stand_ins.compiling_below_transforms),
    (_CALL_BACKEND, "graphs.double_backward:eager_for_double_backward"),
    (_CALL_BACKEND, "graphs.compiled_functions:refusing_lost_derivatives"),
    (_CALL_BACKEND, "graphs.compilation:eager_for_duals"),
    (
        "torch._dynamo.symbolic_convert:InstructionTranslatorBase.call_function",
        "graphs.double_backward:noticing_create_graph",
    ),
    (
        "torch._functorch._aot_autograd.runtime_wrappers:RuntimeWrapper.post_compile",
        "graphs.double_backward:refusing_double_backward",
    ),
    (
        _each("torch.autograd.functional:", "hessian hvp jacobian jvp vhp vjp"),
        "graphs.double_backward:with_uncompiled_function",
    ),
    ("torch._inductor.codecache:torch_key", _stand_ins.with_our_sources),
    (
        "torch._dynamo.package:CompilePackage.source_id_from_fn" if _releases.CACHES_FRAMES else "",
        _stand_ins.with_our_sources_in_hex,
    ),
    (
        "torch._inductor.fx_passes.reinplace:reinplace_inplaceable_ops_core",
        "graphs.reinplacing:writing_into_copies",
    ),
    ("torch._dynamo.utils:clone_input", "graphs.strict_export:cloning_outside_transforms"),
    ("torch.export._trace:_export_to_torch_ir", "graphs.strict_export:with_transforms_as_calls"),
    (
        "torch._dynamo.variables.builder:VariableBuilder.wrap_module",
        "graphs.compiled_layers:allowing_recurrent_layers",
    ),
    (
        "torch._dynamo.variables.misc:AutogradFunctionVariable.call_apply",
        "graphs.compiled_functions:as_one_call",
    ),
    ("torch._functorch.functional_call:stack_module_state", _stand_ins.of_parametrized_modules),
    ("torch._functorch.vmap:_concat_chunked_outputs", _stand_ins.keeping_unmapped_outputs),
    ("torch._functorch.vmap:_maybe_remove_batch_dim", _stand_ins.at_any_out_dim),
    ("torch._functorch.vmap:_maybe_remove_batch_dim", "core.subclasses:out_of_vmap"),
    ("torch._functorch.vmap:lazy_load_decompositions", "handlers.foreach_rules:with_foreach_rules"),
    (
        "torch._library.autograd:make_autograd_impl",
        "autograd.custom_operators:making_it_for_every_mode",
    ),
    ("torch._vmap_internals:_vmap", _stand_ins.for_batched_gradients),
    ("torch.autograd.functional:_jacfwd", "autograd.batched_gradients:through_jacfwd"),
    (
        _each("torch.autograd.functional:", "hessian hvp jacobian jvp vhp vjp"),
        "autograd.inference_mode:on_ordinary_tensors",
    ),
    ("torch.backends.mha:get_fastpath_enabled", _stand_ins.off_under_transforms),
    (
        "torch.export.exported_program:ExportedProgram.run_decompositions",
        "graphs.stock_forms:without_private_operators",
    ),
    ("torch.nn.functional:gaussian_nll_loss", _stand_ins.checking_all_variances),
    ("torch.nn.modules.rnn:RNNBase.flatten_parameters", _stand_ins.unless_transformed),
    ("torch.nn.modules.transformer:_detect_is_causal_mask", _stand_ins.comparing_all_masks),
    (
        "torch.nn.utils._named_member_accessor:NamedMemberAccessor.swap_tensors_dict",
        _stand_ins.once_for_each_layer,
    ),
]

_DRAWS = "bernoulli_ cauchy_ exponential_ geometric_ log_normal_ normal_ random_ uniform_"

#: Targets that have a handler under transforms, as diversion.under_transforms gives in the series.
_DIVERTED: list[tuple[str, Any]] = [
    (_each("torch:Tensor.", _DRAWS), "handlers.sampling:draw_in_place"),
    ("torch:ScriptFunction.__call__ torch:ScriptMethod.__call__", "handlers.scripted:call"),
    ("torch:Tensor.__getitem__", "handlers.mapped_indices:get_item"),
    ("torch:Tensor.__setitem__", "handlers.mapped_indices:set_item"),
    ("torch:Tensor.data", ("handlers.tensor_data:get_data", "handlers.tensor_data:set_data")),
    ("torch:Tensor.numpy", "handlers.host_values:numpy"),
    ("torch:Tensor.register_hook", "autograd.gradient_hooks:register_hook"),
    ("torch:Tensor.requires_grad", (_stand_ins.get_requires_grad, _stand_ins.set_requires_grad)),
    ("torch:Tensor.requires_grad_", "autograd.inner_autograd:requires_grad_"),
    ("torch:Tensor.retain_grad", "autograd.inner_autograd:retain_grad"),
    ("torch:Tensor.tolist", "handlers.host_values:tolist"),
    (
        "torch._functorch.autograd_function:generate_single_level_function",
        "autograd.nested_tangents:with_outer_tangents",
    ),
    ("torch._higher_order_ops.cond:cond", "handlers.control_flow:cond"),
    ("torch._higher_order_ops.scan:scan", "handlers.control_flow:scan"),
    ("torch._higher_order_ops.while_loop:while_loop", "handlers.control_flow:while_loop"),
    ("torch.autograd:Function.apply", _stand_ins.apply),
    ("torch.autograd:backward", _stand_ins.backward),
    ("torch.autograd.graph:_engine_run_backward", "autograd.inner_autograd:run_backward"),
    ("torch.distributions.gamma:_standard_gamma", "handlers.sampling:standard_gamma"),
    ("torch.nn:Module.__getattr__", _stand_ins.read_attribute),
    ("torch.nn:MultiheadAttention.forward", "handlers.transformer_layers:attention"),
    ("torch.nn:TransformerEncoder.forward", "handlers.transformer_layers:encoder"),
    ("torch.nn:TransformerEncoderLayer.forward", "handlers.transformer_layers:encoder_layer"),
    (
        "torch.nn.attention.flex_attention:flex_attention",
        "handlers.flexible_attention:flex_attention",
    ),
    ("torch.nn.functional:batch_norm", "handlers.running_statistics:batch_norm"),
    ("torch.nn.functional:instance_norm", "handlers.running_statistics:instance_norm"),
    ("torch.nn.functional:normalize", "handlers.buffers:normalize"),
    ("torch.nn.utils.stateless:_functional_call", "autograd.given_weights:functional_call"),
    ("torch.utils.checkpoint:_checkpoint_impl", _stand_ins.checkpoint)
    if _releases.CHECKPOINT_DECORATES
    else ("torch.utils.checkpoint:checkpoint", "autograd.checkpointing:checkpoint"),
    (
        "torch.utils.hooks:BackwardHook._apply_on_tensors",
        "autograd.gradient_hooks:pass_through_hook",
    ),
]


def _resolve(given: Any) -> Any:
    return (
        pkgutil.resolve_name(f"torch_batchrules.transforms.{given}")
        if isinstance(given, str)
        else given
    )


def _replace(target: str, hooked: Any) -> None:
    module, _, path = target.partition(":")
    owner, _, name = path.rpartition(".")
    stock = pkgutil.resolve_name(target)
    setattr(pkgutil.resolve_name(f"{module}:{owner}"), name, hooked)
    # Whoever has already imported a function by name gets the hook too.
    for other in list(sys.modules.values()) if isinstance(stock, FunctionType) else ():
        if type(other) is ModuleType and vars(other).get(name) is stock:
            setattr(other, name, hooked)


def _import_instead(target: str, ours: str) -> None:
    module, _, name = target.partition(":")
    pkgutil.resolve_name(target)
    setattr(sys.modules[module], name, _resolve(ours))


def _import_too(target: str, ours: str) -> None:
    _resolve(ours)


def _decorate(target: str, decorator: Any) -> None:
    stock = pkgutil.resolve_name(target)
    hooked = _resolve(decorator)(stock)
    if callable(stock):
        vars(functools.wraps(stock)(hooked)).setdefault("__prepare_scriptable__", lambda: stock)
    _replace(target, hooked)


def _divert(target: str, handler: Any) -> None:
    from torch_batchrules.transforms.core.diversion import under_transforms

    def hook(stock: Function) -> Function:
        run = _resolve(handler)
        return lambda *args, **kwargs: (
            stock(*args, **kwargs)
            if torch.compiler.is_dynamo_compiling()
            else run(stock, *args, **kwargs)
        )

    found = pkgutil.resolve_name(target)
    if isinstance(handler, tuple):
        _in_place.divert_attribute(_stand_ins.library, found, *map(_resolve, handler))
    elif isinstance(found, WrapperDescriptorType):
        _in_place.divert_indexing(_stand_ins.library, found, _resolve(handler))
    elif isinstance(found, BuiltinMethodType) and isinstance(found.__self__, type):
        method = inspect.getattr_static(found.__self__, found.__name__)
        _in_place.divert_method(_stand_ins.library, method, hook)
    elif isinstance(found, MethodDescriptorType):
        _in_place.divert_method(_stand_ins.library, found, hook)
    elif isinstance(function := getattr(found, "__func__", found), FunctionType):
        _in_place.divert_function(function, hook)
    else:
        _replace(target, under_transforms(handler)(found))


def _divert_kernels(target: str, decorator: str) -> None:
    """Those of custom operators from before this import, which the dispatcher already holds."""
    make, wrap = pkgutil.resolve_name(target), _resolve(decorator)
    codes = [c for c in make.__code__.co_consts if isinstance(c, CodeType)]
    code = next(c for c in codes if c.co_name == "autograd_impl")
    for kernel in gc.get_referrers(code):
        if isinstance(kernel, FunctionType):
            generated = inspect.getclosurevars(kernel).nonlocals["Generated"]
            forward = inspect.getclosurevars(generated.forward).nonlocals
            forward = inspect.getclosurevars(
                forward.get("orig_forward", generated.forward)
            ).nonlocals
            hook = functools.partial(wrap, forward["op"], forward["info"])
            _in_place.divert_function(kernel, hook, when=lambda: True)


def _hook(target: str, apply: Function, hook: Any) -> None:
    try:
        apply(target, hook)
    except (AttributeError, ImportError, KeyError, StopIteration):
        missing.append(target)
        warnings.warn(f"torch_batchrules found nothing to hook at {target}", stacklevel=2)


def install(library: ctypes.CDLL) -> None:
    _stand_ins.library = library
    rows: list[tuple[str, Function, Any]] = [
        (
            "torch._library.autograd:make_autograd_impl",
            _divert_kernels,
            "autograd.custom_operators:for_every_mode",
        )
    ]
    rows += [
        (f"{_TRANSFORMS}:{name}", _import_instead, f"core.quick_trees:{name}")
        for name in ("tree_flatten", "tree_map", "tree_unflatten")
    ]
    rows += [(t, _decorate, hook) for targets, hook in _DECORATED for t in targets.split()]
    rows += [(t, _divert, hook) for targets, hook in _DIVERTED for t in targets.split()]
    # This hook goes around the diverted function, so that its frame is the one that Dynamo skips.
    rows.append(
        ("torch.nn.utils.stateless:_functional_call", _decorate, _stand_ins.restoring_flat_weights)
    )
    rows.append((f"{_TRANSFORMS}:", _import_too, "handlers.repeated_values"))
    rows.append(("torch._dynamo.output_graph:", _import_too, "graphs.symbolic_rules"))
    for target, apply, hook in rows:
        run = functools.partial(_hook, target, apply, hook)
        if target.startswith(_SLOW_TO_IMPORT):
            _imports.when_imported(target.partition(":")[0], run)
        else:
            run()


def all_missing() -> list[str]:
    """Also among the modules that are hooked only when they are imported."""
    return _imports.import_all() + missing
