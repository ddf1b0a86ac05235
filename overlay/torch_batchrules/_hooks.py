"""The tables of the functions of torch that the overlay hooks, where the series edits their files.

A target is written "module:function" or "module:Class.method", and a row may have several, with
spaces between them. Targets are text, since their modules may be slow to import, or be changed by
other libraries. `_installation.py` installs the rows.
"""

from collections.abc import Callable
from typing import Any

from . import _releases, _stand_ins
from .transforms.api import jacobians, nested_linearize, shortcuts
from .transforms.autograd import (
    batched_gradients,
    checkpointing,
    custom_operators,
    functional_calls,
    gradient_hooks,
    inference_mode,
    inner_autograd,
    mapped_leaves,
    nested_tangents,
    saved_tensor_hooks,
)
from .transforms.core import compiled_forms, levels, quick_trees, subclasses
from .transforms.graphs.dynamo import (
    autograd_functions,
    double_backward,
    dual_inputs,
    escaping_pullbacks,
    failed_graphs,
    mapped_jvps,
    mapped_writes,
    recurrent_layers,
    uncompiled_calls,
)
from .transforms.graphs.dynamo import control_flow as traced_control_flow
from .transforms.graphs.export import non_strict, stock_forms, strict
from .transforms.graphs.inductor import reinplacing
from .transforms.graphs.sparsity import compiling as sparse_compiling
from .transforms.handlers import (
    control_flow,
    conversions,
    data_parallel,
    dropped_tangents,
    flex_attention,
    foreach_rules,
    host_values,
    leftover_tensors,
    mapped_indices,
    running_statistics,
    sampling,
    spectral_norm,
    tensor_data,
    tensor_lists,
    torchscript,
    transformer_layers,
)

# This module defines the operator that the kernels of eigh and svd call.
from .transforms.handlers.repeated_values import decompositions  # noqa: F401
from .transforms.runs import splitting

Function = Callable[..., Any]
Decorator = Callable[[Function], Function]
#: Gets stock's function, and then the arguments of the call.
Handler = Callable[..., Any]

_CALL_BACKEND = "torch._dynamo.output_graph:OutputGraph.call_user_compiler"
_TRANSFORMS = "torch._functorch.eager_transforms"
_WITH_GRAD = f"{_TRANSFORMS}:_vjp_with_argnums {_TRANSFORMS}:grad_and_value_impl"
_WITH_LEVELS = f"{_WITH_GRAD} {_TRANSFORMS}:_jvp_with_argnums torch._functorch.vmap:_flat_vmap"


def _each(owner: str, names: str) -> str:
    return " ".join(owner + name for name in names.split())


#: Functions that get a decorator. A later row wraps an earlier one, and all wrap a handler.
DECORATED: list[tuple[str, Decorator]] = [
    (_WITH_GRAD, saved_tensor_hooks.ignoring_saved_tensor_hooks),
    (_WITH_LEVELS, levels.with_exits),
    ("torch._functorch.vmap:_flat_vmap", splitting.with_later_runs),
    ("torch._functorch.vmap:_chunked_vmap", splitting.over_all_chunks),
    ("torch._functorch.vmap:vmap_impl", _stand_ins.unchunked_if_empty),
    (
        f"{_TRANSFORMS}:grad_and_value_impl {_TRANSFORMS}:_jvp_with_argnums",
        inference_mode.outside_inference_mode,
    ),
    (f"{_TRANSFORMS}:_vjp_with_argnums", inference_mode.with_pullback_outside_inference_mode),
    (f"{_TRANSFORMS}:_undo_create_differentiable", _stand_ins.passing_other_leaves),
    (f"{_TRANSFORMS}:lazy_dynamo_disallow", _stand_ins.folding_around_writes),
    (f"{_TRANSFORMS}:jacfwd", jacobians.with_chunks_and_any_aux),
    (f"{_TRANSFORMS}:jacfwd {_TRANSFORMS}:jacrev", jacobians.beside_complex_constants),
    (_WITH_GRAD, non_strict.in_reverse_mode),
    (
        f"{_TRANSFORMS}:grad_and_value_impl {_TRANSFORMS}:_jvp_with_argnums "
        "torch._functorch.vmap:vmap_impl",
        non_strict.exportable,
    ),
    (f"{_TRANSFORMS}:jacrev", non_strict.making_exportable),
    (f"{_TRANSFORMS}:grad_and_value_impl", subclasses.into_grad),
    (f"{_TRANSFORMS}:_jvp_with_argnums", subclasses.into_jvp),
    (f"{_TRANSFORMS}:_jvp_with_argnums", mapped_jvps.noting_jacfwd),
    (f"{_TRANSFORMS}:_vjp_with_argnums", subclasses.into_vjp),
    (f"{_TRANSFORMS}:safe_unpack_dual", subclasses.out_of_dual),
    (f"{_TRANSFORMS}:linearize", nested_linearize.without_tracing),
    (f"{_TRANSFORMS}:_undo_create_differentiable", subclasses.out_of_grad),
    (f"{_TRANSFORMS}:functionalize", subclasses.into_functionalize),
    (f"{_TRANSFORMS}:_unwrap_all_tensors_from_functional", subclasses.out_of_grad),
    ("torch._functorch.vmap:vmap_impl", subclasses.into_vmap),
    (f"{_TRANSFORMS}:grad_and_value_impl", shortcuts.for_grad),
    ("torch._functorch.vmap:vmap_impl", shortcuts.for_vmap),
    # No public extension point can do these jobs; see NOTE [ Why the compilers are hooked ].
    ("torch:compile", compiled_forms.using_compiled_forms),
    ("torch:_TorchCompileInductorWrapper.__call__", _stand_ins.compiling_below_transforms),
    (_CALL_BACKEND, double_backward.eager_for_double_backward),
    (_CALL_BACKEND, autograd_functions.refusing_lost_derivatives),
    (_CALL_BACKEND, dual_inputs.eager_for_duals),
    (_CALL_BACKEND, escaping_pullbacks.eager_for_pullbacks),
    (_CALL_BACKEND, failed_graphs.unwinding_after_errors),
    (
        "torch._dynamo.symbolic_convert:InstructionTranslatorBase.call_function",
        traced_control_flow.rolling_loops,
    ),
    (
        "torch._dynamo.symbolic_convert:InstructionTranslatorBase.call_function",
        double_backward.noticing_create_graph,
    ),
    (
        "torch._dynamo.symbolic_convert:InstructionTranslatorBase.call_function",
        sparse_compiling.with_patterns,
    ),
    ("torch._dynamo.codegen:PyCodegen.__call__", sparse_compiling.with_sparse_results),
    (
        "torch._functorch._aot_autograd.runtime_wrappers:RuntimeWrapper.post_compile",
        double_backward.refusing_double_backward,
    ),
    (
        _each("torch.autograd.functional:", "hessian hvp jacobian jvp vhp vjp"),
        uncompiled_calls.with_uncompiled_function,
    ),
    ("torch._inductor.codecache:torch_key", _stand_ins.with_our_sources),
    (
        "torch._dynamo.package:CompilePackage.source_id_from_fn" if _releases.CACHES_FRAMES else "",
        _stand_ins.with_our_sources_in_hex,
    ),
    (
        "torch._inductor.fx_passes.reinplace:reinplace_inplaceable_ops_core",
        reinplacing.writing_into_copies,
    ),
    ("torch._dynamo.utils:get_fake_value", mapped_writes.mapping_written_tensors),
    ("torch._dynamo.utils:get_fake_value", traced_control_flow.with_loop_counters),
    ("torch._dynamo.utils:get_fake_value", mapped_jvps.marking_jacfwd),
    ("torch._dynamo.utils:clone_input", strict.cloning_outside_transforms),
    ("torch.export._trace:_export_to_torch_ir", strict.with_transforms_as_calls),
    (
        "torch._dynamo.variables.builder:VariableBuilder.wrap_module",
        recurrent_layers.allowing_recurrent_layers,
    ),
    (
        "torch._dynamo.variables.misc:AutogradFunctionVariable.call_apply",
        autograd_functions.as_one_call,
    ),
    ("torch._functorch.functional_call:stack_module_state", _stand_ins.of_parametrized_modules),
    ("torch._functorch.vmap:_concat_chunked_outputs", _stand_ins.keeping_unmapped_outputs),
    ("torch._functorch.vmap:_maybe_remove_batch_dim", _stand_ins.at_any_out_dim),
    ("torch._functorch.vmap:_maybe_remove_batch_dim", subclasses.out_of_vmap),
    ("torch._functorch.vmap:lazy_load_decompositions", foreach_rules.with_foreach_rules),
    (
        "torch._library.autograd:make_autograd_impl",
        custom_operators.making_it_for_every_mode,
    ),
    ("torch._subclasses.fake_tensor:FakeTensorMode._cache_key", _stand_ins.unless_of_a_zero_tensor),
    ("torch._vmap_internals:_vmap", _stand_ins.for_batched_gradients),
    ("torch.autograd.functional:_jacfwd", batched_gradients.through_jacfwd),
    (
        _each("torch.autograd.functional:", "hessian hvp jacobian jvp vhp vjp"),
        inference_mode.on_ordinary_tensors,
    ),
    (
        _each("torch:Tensor.", f"__dlpack__ __reduce_ex__ __repr__ {_releases.STORAGE_METHOD}"),
        leftover_tensors.through_dead_wrappers,
    ),
    ("torch:Tensor.__deepcopy__", leftover_tensors.copying_through_wrappers),
    ("torch.backends.mha:get_fastpath_enabled", _stand_ins.off_under_transforms),
    (
        "torch.export.exported_program:ExportedProgram.run_decompositions",
        stock_forms.without_private_operators,
    ),
    ("torch.nn.functional:gaussian_nll_loss", _stand_ins.checking_all_variances),
    ("torch.nn.modules.rnn:RNNBase.flatten_parameters", _stand_ins.unless_transformed),
    ("torch.nn.modules.transformer:_detect_is_causal_mask", _stand_ins.comparing_all_masks),
    (
        "torch.nn.utils._named_member_accessor:NamedMemberAccessor.swap_tensors_dict",
        _stand_ins.once_for_each_layer,
    ),
    ("torch.nn.utils.stateless:_functional_call", _stand_ins.restoring_flat_weights),
]

_DRAWS = "bernoulli_ cauchy_ exponential_ geometric_ log_normal_ normal_ random_ uniform_"
_CONTROL_FLOW_OPERATORS = _each(
    "torch._higher_order_ops.",
    "associative_scan:AssociativeScanOp.__call__ cond:CondOp.__call__ map:MapImpl.__call__ "
    "scan:ScanOp.__call__ while_loop:WhileLoopOp.__call__",
)

#: Functions whose calls go to a handler while a transform runs, as `diversion.under_transforms`
#: arranges in the series. The handlers of indexing differ: they are not given stock's function, see
#: only an index that holds a tensor, and return NotImplemented to leave a call to stock.
DIVERTED: list[tuple[str, Handler]] = [
    (_each("torch:Tensor.", _DRAWS), sampling.draw_in_place),
    ("torch:ScriptFunction.__call__ torch:ScriptMethod.__call__", torchscript.call),
    ("torch:Tensor.__getitem__", mapped_indices.get_item),
    ("torch:Tensor.__setitem__", mapped_indices.set_item),
    ("torch:Tensor.numpy", host_values.numpy),
    ("torch:Tensor.register_hook", gradient_hooks.register_hook),
    ("torch:Tensor.requires_grad_", mapped_leaves.requires_grad_),
    ("torch:Tensor.retain_grad", mapped_leaves.retain_grad),
    ("torch:Tensor.tolist", host_values.tolist),
    (
        "torch._functorch.autograd_function:generate_single_level_function",
        nested_tangents.with_outer_tangents,
    ),
    (_CONTROL_FLOW_OPERATORS, dropped_tangents.refuse),
    ("torch._higher_order_ops.cond:cond", control_flow.cond),
    (f"torch._higher_order_ops.map:{_releases.MAP_FUNCTION}", control_flow.map_rows),
    ("torch._higher_order_ops.scan:scan", control_flow.scan),
    ("torch._higher_order_ops.while_loop:while_loop", control_flow.while_loop),
    ("torch.autograd:Function.apply", _stand_ins.apply),
    ("torch.autograd:backward", _stand_ins.backward),
    ("torch.autograd.function:_HookMixin._register_hook", gradient_hooks.register_node_hook),
    ("torch.autograd.graph:_engine_run_backward", inner_autograd.run_backward),
    ("torch.distributions.gamma:_standard_gamma", sampling.standard_gamma),
    ("torch.nn:Module.__getattr__", _stand_ins.read_attribute),
    ("torch.nn:Module._apply", conversions.convert),
    ("torch.nn:Module._get_backward_hooks", gradient_hooks.get_backward_hooks),
    ("torch.nn:Module.register_parameter", conversions.register_parameter),
    ("torch.nn:MultiheadAttention.forward", transformer_layers.attention),
    ("torch.nn:TransformerEncoder.forward", transformer_layers.encoder),
    ("torch.nn:TransformerEncoderLayer.forward", transformer_layers.encoder_layer),
    (
        "torch.nn.attention.flex_attention:flex_attention",
        flex_attention.flex_attention,
    ),
    ("torch.nn.functional:batch_norm", running_statistics.batch_norm),
    ("torch.nn.functional:instance_norm", running_statistics.instance_norm),
    ("torch.nn.functional:normalize", spectral_norm.normalize),
    ("torch.nn.parallel:DistributedDataParallel._pre_forward", data_parallel.before_forward),
    ("torch.nn.utils.stateless:_functional_call", functional_calls.functional_call),
    ("torch.utils.checkpoint:_checkpoint_impl", _stand_ins.checkpoint)
    if _releases.CHECKPOINT_DECORATES
    else ("torch.utils.checkpoint:checkpoint", checkpointing.checkpoint),
    (
        "torch.utils.hooks:BackwardHook._apply_on_tensors",
        gradient_hooks.pass_through_hook,
    ),
]

#: The handlers that also get the calls in a `forward_ad.dual_level` outside all transforms.
ALSO_IN_DUAL_LEVELS: list[Handler] = [
    control_flow.cond,
    control_flow.map_rows,
    control_flow.scan,
    control_flow.while_loop,
    dropped_tangents.refuse,
]

#: The handlers that Dynamo traces too. For all others it traces stock's function.
TRACED_BY_DYNAMO: list[Handler] = [
    transformer_layers.attention,
    transformer_layers.encoder,
    transformer_layers.encoder_layer,
]

#: Functions and methods that are written in C, and whose handler sees only the calls in which the
#: first argument is a list or a tuple. Other calls stay as fast as stock's.
DIVERTED_FOR_SEQUENCES: list[tuple[str, Handler]] = [
    ("torch:tensor torch:as_tensor torch:asarray torch:Tensor.new_tensor", tensor_lists.from_list),
]

#: Attributes of Tensor, with the handlers that read and set them while a transform runs.
DIVERTED_ATTRIBUTES: list[tuple[str, Handler, Handler]] = [
    ("torch:Tensor.data", tensor_data.get_data, tensor_data.set_data),
    ("torch:Tensor.requires_grad", _stand_ins.get_requires_grad, _stand_ins.set_requires_grad),
]

#: Diverted functions for which even one more call costs too much. Each gets the code of a function
#: that does both stock's work and the handler's. The handler serves only if a library has replaced
#: torch's function.
REWRITTEN: dict[str, Function] = {"torch.nn:Module.__getattr__": _stand_ins.module_getattr}

#: Names that a module of torch imports from elsewhere, and the function that it gets instead.
IMPORTED_INSTEAD: list[tuple[str, Function]] = [
    (f"{_TRANSFORMS}:tree_flatten", quick_trees.tree_flatten),
    (f"{_TRANSFORMS}:tree_map", quick_trees.tree_map),
    (f"{_TRANSFORMS}:tree_unflatten", quick_trees.tree_unflatten),
]

#: Modules of torch, and what runs once each is imported, which may be before our kernels exist.
AFTER_IMPORT: list[tuple[str, Callable[[], None]]] = [
    ("torch._dynamo.output_graph", _stand_ins.register_symbolic_rules),
]
