"""Every private name of torch that the transforms use, apart from those of the compilers.

A new release of torch may move or change any of these, so this is the file to check against it.
Only `diversion`, which torch imports before it has a Tensor class, names one for itself.

torch imports this module while it is itself half imported. Names that do not exist yet at that
point, or that libraries monkeypatch, are therefore looked up on each call, by `_late`.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from operator import attrgetter, methodcaller
from typing import Any

import torch
from torch import Tensor, overrides
from torch._ops import OpOverload as OpOverload
from torch._ops import OpOverloadPacket as OpOverloadPacket
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode

Context = AbstractContextManager[Any]


def _late(module: str, name: str) -> Callable[..., Any]:
    """Returns a function that looks up `name` in `module`, and calls it."""

    def call(*args: Any, **kwargs: Any) -> Any:
        found = sys.modules[module] if module in sys.modules else importlib.import_module(module)
        return getattr(found, name)(*args, **kwargs)

    return call


# torch's stubs lack many of these functions, so the types are given here.
_C: Any = torch._C
_functorch: Any = torch._C._functorch

# The stack of running transforms. An interpreter describes one level of it.
TransformType = torch._C._functorch.TransformType
Interpreter = torch._C._functorch.CInterpreter
VmapInterpreter = torch._C._functorch.CVmapInterpreterPtr
DynamicLayer = torch._C._functorch.DynamicLayer
are_transforms_active: Callable[[], bool] = _C._are_functorch_transforms_active
maybe_current_level: Callable[[], int | None] = _functorch.maybe_current_level
current_level: Callable[[], int] = _functorch.current_level
get_interpreter_stack: Callable[[], list[Interpreter]] = _functorch.get_interpreter_stack
peek_interpreter_stack: Callable[[], Interpreter | None] = _functorch.peek_interpreter_stack
pop_dynamic_layer_stack: Callable[[], DynamicLayer] = _functorch.pop_dynamic_layer_stack
push_dynamic_layer_stack: Callable[[DynamicLayer], int] = _functorch.push_dynamic_layer_stack
vmap_increment_nesting: Callable[[int, str], int] = _functorch._vmap_increment_nesting
vmap_decrement_nesting: Callable[[], int] = _functorch._vmap_decrement_nesting
grad_increment_nesting: Callable[[], int] = _functorch._grad_increment_nesting
grad_decrement_nesting: Callable[[], int] = _functorch._grad_decrement_nesting
is_vmap_fallback_enabled: Callable[[], bool] = _functorch._is_vmap_fallback_enabled
get_inplace_requires_grad_allowed: Callable[[], bool] = _functorch.get_inplace_requires_grad_allowed
set_inplace_requires_grad_allowed: Callable[[bool], None]
set_inplace_requires_grad_allowed = _functorch.set_inplace_requires_grad_allowed
current_interpreter = _late(
    "torch._functorch.pyfunctorch", "retrieve_current_functorch_interpreter"
)

# Wrappers: vmap's BatchedTensor, and the TensorWrapper of grad and jvp. A TensorWrapper is dead
# once its level has ended. maybe_get_level gives -1 for a plain tensor, and -2 for a dead wrapper.
is_batchedtensor: Callable[[Tensor], bool] = _functorch.is_batchedtensor
is_gradtrackingtensor: Callable[[Tensor], bool] = _functorch.is_gradtrackingtensor
is_dead_tensor_wrapper: Callable[[Tensor], bool] = _functorch.is_dead_tensor_wrapper
is_functorch_wrapped_tensor: Callable[[Tensor], bool] = _functorch.is_functorch_wrapped_tensor
maybe_get_level: Callable[[Tensor], int] = _functorch.maybe_get_level
maybe_get_bdim: Callable[[Tensor], int] = _functorch.maybe_get_bdim
get_unwrapped: Callable[[Tensor], Tensor] = _functorch.get_unwrapped
wrap_for_grad: Callable[[Tensor, int], Tensor] = _functorch._wrap_for_grad
unwrap_for_grad: Callable[[Tensor, int], Tensor] = _functorch._unwrap_for_grad
add_batch_dim: Callable[[Tensor, int, int], Tensor] = _functorch._add_batch_dim
remove_batch_dim: Callable[[Tensor, int, int, int], Tensor] = _functorch._remove_batch_dim
unwrap_batched: Callable[[Tensor, int], tuple[Tensor, int | None]] = _functorch._unwrap_batched

# The Python side of the transforms.
_VMAP, _EAGER = "torch._functorch.vmap", "torch._functorch.eager_transforms"
vmap_level = _late(_VMAP, "vmap_increment_nesting")
flat_vmap = _late(_VMAP, "_flat_vmap")
create_batched_inputs = _late(_VMAP, "_create_batched_inputs")
function_name = _late(_VMAP, "_get_name")
lazy_load_decompositions = _late(_VMAP, "lazy_load_decompositions")
maybe_remove_batch_dim = _late(_VMAP, "_maybe_remove_batch_dim")
process_batched_inputs = _late(_VMAP, "_process_batched_inputs")
grad_level = _late(_EAGER, "grad_increment_nesting")
autograd_grad = _late(_EAGER, "_autograd_grad")
create_differentiable = _late(_EAGER, "_create_differentiable")
undo_create_differentiable = _late(_EAGER, "_undo_create_differentiable")
slice_argnums = _late(_EAGER, "_slice_argnums")
ctx_with_saved_tensors = _late("torch._functorch.autograd_function", "CtxWithSavedTensors")
single_level_functions = _late("torch._functorch.utils", "enable_single_level_autograd_function")


@functools.cache
def _run_operator(name: str) -> Callable[..., Any]:
    return functools.partial(getattr(torch.ops._vmap, name).default._op_dk, DispatchKey.CPU)


def call_run_operator(name: str, *args: object) -> Any:
    """Calls an operator of VmapRuns.cpp or DualLevel.cpp, past transforms, modes and subclasses."""
    with DisableTorchFunction():
        return _run_operator(name)(*args)


def count_collectives() -> int:
    """Returns how many collectives of torch.distributed this process has started."""
    module = sys.modules.get("torch.distributed.distributed_c10d")
    count = 0
    for group in [*module._pg_map] if module else ():
        # Some back ends keep no count.
        with contextlib.suppress(RuntimeError):
            count += group._get_sequence_number_for_group()
    return count


# Tensors and storages.
version: Callable[[Tensor], int] = attrgetter("_version")
#: The address of the C++ object behind a tensor, a storage or a generator.
address: Callable[[object], int] = attrgetter("_cdata")
use_count: Callable[[Tensor], int] = methodcaller("_use_count")
is_zerotensor: Callable[[Tensor], bool] = methodcaller("_is_zerotensor")
#: Under vmap it answers for all samples together, so Python can read the result.
is_any_true: Callable[[Tensor], Tensor] = methodcaller("_is_any_true")
is_all_true: Callable[[Tensor], Tensor] = methodcaller("_is_all_true")
has_storage: Callable[[Tensor], bool] = _C._has_storage
swap_tensor_impl: Callable[[Tensor, Tensor], None] = _late("torch._C", "_swap_tensor_impl")
#: A copy that shares memory with the original until either may be written into.
lazy_clone: Callable[[Tensor], Tensor] = methodcaller("_lazy_clone")
neg_view: Callable[[Tensor], Tensor] = _late("torch", "_neg_view")
assert_async: Callable[[Tensor, str], None] = _late("torch", "_assert_async")
standard_gamma: Callable[[Tensor], Tensor] = _late("torch", "_standard_gamma")
standard_gamma_grad: Callable[[Tensor, Tensor], Tensor] = _late("torch", "_standard_gamma_grad")
clone_preserve_strides = _late("torch._prims_common", "clone_preserve_strides")
#: The coordinates of a sparse COO tensor, whether or not it is coalesced.
coo_indices: Callable[[Tensor], Tensor] = methodcaller("_indices")
is_fake: Callable[[Tensor], bool] = _late("torch._subclasses.fake_tensor", "is_fake")

# Autograd.
set_grad_enabled: Callable[[bool], None] = _C._set_grad_enabled
is_fwd_grad_enabled: Callable[[], bool] = _C._is_fwd_grad_enabled
fwd_grad_mode: Callable[[bool], Context]
fwd_grad_mode = _late("torch.autograd.forward_ad", "_set_fwd_grad_enabled")
current_graph_task_id: Callable[[], int] = _C._current_graph_task_id
below_autograd: Callable[[], Context] = _late("torch._C", "_AutoDispatchBelowAutograd")
#: The shape, dtype and device of each result of the operator that an autograd node belongs to.
result_metadata: Callable[[Any], list[Any]] = attrgetter("_input_metadata")


def saved_by(node: object, name: str) -> Any:
    """Returns an argument or a result that a built-in autograd node has saved."""
    return getattr(node, f"_saved_{name}")


def saves(node: object, name: str) -> bool:
    return hasattr(type(node), f"_saved_{name}")


def next_node_number() -> int:
    """Returns the sequence number that this thread's next autograd node will get."""
    return int(_C._autograd._get_sequence_nr())


def running_node_number() -> int | None:
    """Returns the sequence number of the autograd node whose backward is running, if one is."""
    node = _C._current_autograd_node()
    return None if node is None else int(node._sequence_nr())


def is_in_python_backward() -> bool:
    """Whether the running autograd node is that of a custom Function."""
    return isinstance(_C._current_autograd_node(), _C._FunctionBase)


def is_in_accumulate_grad() -> bool:
    """Whether the running autograd node is the one that adds to a leaf's `.grad`."""
    return isinstance(_C._current_autograd_node(), _C._functions.AccumulateGrad)


def ignore_saved_tensor_hooks(ignore: bool) -> bool:
    """Makes autograd ignore the hooks for saved tensors, and returns whether it did so before."""
    return _C._autograd._saved_tensors_hooks_set_tracing(ignore)  # type: ignore[no-any-return]


def is_below_autograd() -> bool:
    return bool(_C._dispatch_tls_is_dispatch_key_excluded(_C.DispatchKey.AutogradFunctionality))


def has_dual_level() -> bool:
    """Whether a jvp or a forward_ad.dual_level is running, in Python or in a graph."""
    if torch.compiler.is_dynamo_compiling():
        return torch.autograd.forward_ad._current_level >= 0
    return bool(call_run_operator("has_dual_level"))


def unpack_dual(tensor: Tensor) -> Any:
    """Acts as forward_ad.unpack_dual, which would miss a dual level that a graph has entered."""
    return torch.autograd.forward_ad.unpack_dual(tensor, level=0 if has_dual_level() else -1)


def make_dual(primal: Tensor, tangent: Tensor) -> Tensor:
    """Acts as forward_ad.make_dual, also in a dual level that a graph has entered."""
    dual: Tensor = torch.autograd.forward_ad.make_dual(primal, tangent, level=0)
    return dual


def single_level_function() -> Any:
    """Returns the base class of an autograd.Function that records a node at one level alone."""
    return torch.autograd.function._SingleLevelFunction


def run_engine(*args: Any) -> tuple[Tensor | None, ...]:
    """Runs a backward pass with no checks, and on this thread; see `levels.State`."""
    engine: Any = torch.autograd.Variable._execution_engine
    was_multithreaded = _C._is_multithreading_enabled()
    _C._set_multithreading_enabled(False)
    try:
        return tuple(engine.run_backward(*args))
    finally:
        _C._set_multithreading_enabled(was_multithreaded)


# Modes and the dispatcher.
_MODES = "torch.utils._python_dispatch"
DispatchKey = torch._C.DispatchKey
AFTER_AUTOGRAD: torch.DispatchKeySet = _C._after_autograd_keyset
DisableTorchFunction = torch._C.DisableTorchFunction
DisableTorchFunctionSubclass = torch._C.DisableTorchFunctionSubclass
disable_autocast: Callable[[], Context] = _late("torch._C", "_DisableAutocast")
function_mode_count: Callable[[], int] = _C._len_torch_function_stack
function_modes: Callable[[], list[Any]] = overrides._get_current_function_mode_stack
innermost_function_mode: Callable[[], Any] = overrides._get_current_function_mode
pop_function_mode: Callable[[], object] = _C._pop_torch_function_stack
push_function_mode: Callable[[object], None] = _C._push_on_torch_function_stack
pop_mode_temporarily: Callable[[], Context] = overrides._pop_mode_temporarily
dispatch_mode_count: Callable[[], int] = _C._len_torch_dispatch_stack
dispatch_modes: Callable[[], list[Any]] = _late(_MODES, "_get_current_dispatch_mode_stack")
push_dispatch_mode: Callable[[object], None] = _late(_MODES, "_push_mode")
pop_dispatch_mode: Callable[[], object] = _late(_MODES, "_pop_mode")
disable_dispatch_modes: Callable[[], Context] = _late(_MODES, "_disable_current_modes")
is_dispatch_key_included: Callable[[DispatchKey], bool] = _C._dispatch_tls_is_dispatch_key_included
has_kernel: Callable[[str, DispatchKey | str], bool] = _C._dispatch_has_kernel_for_dispatch_key
all_operator_names: Callable[[], list[str]] = _C._dispatch_get_all_op_names
privateuse1_name: Callable[[], str] = _C._get_privateuse1_backend_name
set_eval_frame = _late("torch._C._dynamo.eval_frame", "set_eval_frame")


def is_default_device_mode(mode: object) -> bool:
    """Whether it is the function mode of torch.set_default_device, or of `with torch.device`."""
    return isinstance(mode, getattr(sys.modules.get("torch.utils._device"), "DeviceContext", ()))


_LAZY_VALUES = (
    _C.DispatchKeySet(DispatchKey.Conjugate)
    | _C.DispatchKeySet(DispatchKey.Negative)
    | _C.DispatchKeySet(DispatchKey.ZeroTensor)
)


def with_lazy_values() -> Context:
    """Lets operators resolve conjugate views and the like, which they do not in a dispatch mode."""
    excluded = _C._dispatch_tls_local_exclude_set() - _LAZY_VALUES
    guard: Context = _C._ForceDispatchKeyGuard(_C._dispatch_tls_local_include_set(), excluded)
    return guard


def has_fake_mode() -> bool:
    return _C._get_dispatch_mode(_C._TorchDispatchModeKey.FAKE) is not None


def has_proxy_mode() -> bool:
    """Whether make_fx is recording, below autograd or above it."""
    key = _C._TorchDispatchModeKey.PROXY
    return bool(_C._get_dispatch_mode(key) or torch._ops._get_dispatch_mode_pre_dispatch(key))


def has_compile_context() -> bool:
    return torch._guards.CompileContext.try_get() is not None


def has_tracing_context() -> bool:
    return torch._guards.TracingContext.try_get() is not None


# Operators.
schema: Callable[[OpOverload], torch.FunctionSchema] = attrgetter("_schema")
#: Calls an operator with less overhead than OpOverload.__call__ has.
direct_call: Callable[[OpOverload], Callable[..., Any]] = attrgetter("_op")
#: Calls an operator's kernel for the dispatch key that is given first.
call_at_key: Callable[[OpOverload], Callable[..., Any]] = attrgetter("_op_dk")
fill_defaults = _late("torch._library.utils", "fill_defaults")
#: The functions that register_autograd has given a custom operator.
backward_of: Callable[[object], Callable[..., Any] | None] = attrgetter("_backward_fn")
setup_context_of: Callable[[object], Callable[..., Any] | None] = attrgetter("_setup_context_fn")


def check_linalg_errors(info: Tensor, message: str) -> None:
    torch.ops.aten._linalg_check_errors(info, message, is_matrix=True)


# Modules and TorchScript.
parameters_of: Callable[[Any], dict[str, Tensor | None]] = attrgetter("_parameters")
buffers_of: Callable[[Any], dict[str, Any]] = attrgetter("_buffers")
forward_hooks_of: Callable[[Any], tuple[dict[int, Any], dict[int, Any]]]
forward_hooks_of = attrgetter("_forward_pre_hooks", "_forward_hooks")
children_of: Callable[[Any], dict[str, Any]] = attrgetter("_modules")
optimized_execution: Callable[[bool], Context] = _late("torch.jit._fuser", "optimized_execution")
create_script_function = _late("torch._C", "_create_function_from_graph")


def meshes_of_fsdp(module: Any) -> list[Any]:
    """Returns the device meshes over which fully_shard has divided the module's own parameters."""
    state = module._get_fsdp_state()
    groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
    return [group.mesh_info.mesh for group in groups if group]


def swap_module_tensor() -> Callable[..., Any]:
    """Returns the function that puts a tensor into a module, and returns the one that it held."""
    return torch.nn.utils._named_member_accessor.swap_tensor


def convert_module(module: Any, fn: Callable[[Tensor], Tensor]) -> None:
    module._apply(fn)


# Dynamo traces these three, and older releases cannot trace an attrgetter.
def has_forward_hooks(module: torch.nn.Module) -> bool:
    return len(module._forward_hooks) + len(module._forward_pre_hooks) > 0


def has_packed_projections(attention: torch.nn.MultiheadAttention) -> bool:
    return bool(attention._qkv_same_embed_dim)


def is_attention_fastpath_enabled() -> bool:
    """Reads the flag itself, since its public getter answers False under a transform."""
    return torch.backends.mha._is_fastpath_enabled


#: The modules whose functions compute their results from their arguments and do nothing else.
PURE_MODULES = {
    *("torch", "torch._tensor", "torch.functional", "torch.nn.functional", "torch.nn.init"),
    *("torch._C", "torch._C._fft", "torch._C._linalg", "torch._C._nn", "torch._C._special"),
}

# Pytrees.
pytree = _pytree
TreeSpec = _pytree.TreeSpec
tree_any = _pytree.tree_any
tree_flatten = _pytree.tree_flatten
tree_leaves = _pytree.tree_leaves
tree_map = _pytree.tree_map
tree_map_only = _pytree.tree_map_only
tree_unflatten = _pytree.tree_unflatten
broadcast_to_and_flatten = _pytree._broadcast_to_and_flatten


def backend_setting(name: str) -> Any:
    """Returns a function of torch._C, such as "get_cudnn_enabled", or None if there is none."""
    return getattr(_C, f"_{name}", None)
