"""Every private name of torch's compilers and tracers that this package uses.

`core.internals` has all other private names. Importing Dynamo or Inductor takes seconds, and they
import our hooks in turn, so each function here imports what it needs when it is called.
"""

from __future__ import annotations

import functools
import importlib.util
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from types import CodeType
from typing import TYPE_CHECKING, Any, ParamSpec, TypeAlias, TypeGuard, TypeVar, cast

import torch
from torch import Tensor
from torch._compile import _disable_dynamo

from ..core import internals

if TYPE_CHECKING:
    from torch import fx
    from torch._dynamo.output_graph import OutputGraph as OutputGraph
    from torch._dynamo.symbolic_convert import InstructionTranslatorBase
    from torch._dynamo.variables import AutogradFunctionVariable as AutogradFunctionVariable
    from torch._dynamo.variables import TensorVariable as TensorVariable
    from torch._dynamo.variables import VariableTracker
    from torch._dynamo.variables.builder import VariableBuilder as VariableBuilder

    Translator: TypeAlias = InstructionTranslatorBase
    Variable: TypeAlias = VariableTracker

P = ParamSpec("P")
T = TypeVar("T")

#: The attributes in which a recurrent layer keeps the weights of its last call.
RNN_WEIGHT_CACHES = "_flat_weights", "_flat_weight_refs"

is_any_autocast_enabled = torch._C._is_any_autocast_enabled

# Dynamo


def without_dynamo(function: Callable[P, T]) -> Callable[P, T]:
    """Does what torch.compiler.disable does, but imports Dynamo only at the first call."""
    return cast("Callable[P, T]", _disable_dynamo(function))


def current_translator() -> Translator | None:
    """Returns the translator of the frame that Dynamo is compiling on this thread, if any."""
    return getattr(torch._dynamo.symbolic_convert.tls, "current_tx", None)


def innermost_traced_module() -> tuple[str, type] | None:
    """Returns the source and the class of the module whose forward Dynamo is tracing."""
    root = current_translator()
    stack = [*root.output.current_tx.nn_module_stack.values()] if root else []
    return stack[-1] if stack else None


def tensors_stored_outside() -> list[tuple[str, Tensor]]:
    """Returns the fake tensors that the trace has so far left in objects that are older than it.

    Each comes after the expression by which Dynamo reaches that object.
    """
    effects = cast(Any, current_translator()).output.side_effects
    found = []
    for owner in effects._get_modified_vars():
        if owner.source is not None:
            name = owner.source.name() if callable(owner.source.name) else owner.source.name
            stored: list[Any] = []
            torch._dynamo.variables.VariableTracker.visit(
                stored.append,
                [getattr(owner, "items", None), effects.store_attr_mutations.get(owner)],
            )
            tensors = (x for x in stored if x.is_realized() and is_tensor_variable(x))
            found += [(name, x.as_proxy().node.meta["example_value"]) for x in tensors]
    return found


def skip_frames_of(code: CodeType) -> None:
    torch._dynamo.eval_frame.skip_code(code)


def graph_break_class() -> type[Exception]:
    return torch._dynamo.exc.Unsupported


def restart_of_frame(reason: str) -> Exception:
    return torch._dynamo.exc.RestartAnalysis(restart_reason=reason)


def allowing_rnn() -> AbstractContextManager[object]:
    patch: AbstractContextManager[object] = torch._dynamo.config.patch(allow_rnn=True)
    return patch


def is_tensor_variable(variable: Variable) -> TypeGuard[TensorVariable]:
    return isinstance(variable, torch._dynamo.variables.TensorVariable)


def is_size_variable(variable: Variable) -> bool:
    return isinstance(variable, torch._dynamo.variables.tensor.SymNodeVariable)


def variables_in(tree: object) -> list[Variable]:
    """Returns all of Dynamo's variables in a container, and those that they contain."""
    found: list[Variable] = []
    torch._dynamo.variables.VariableTracker.visit(lambda x: found.append(x.realize()), tree)
    return found


def add_call(tx: Translator, function: Callable[..., object], args: Sequence[object]) -> Variable:
    """Adds a call to Dynamo's graph, without tracing into it."""
    proxy = tx.output.create_proxy("call_function", function, tuple(args), {})
    return torch._dynamo.variables.builder.wrap_fx_proxy(tx, proxy)


def guard_dual_level() -> None:
    guards, source = torch._dynamo.guards, torch._dynamo.source.GlobalStateSource()
    guards.install_guard(source.make_guard(guards.GuardBuilder.DUAL_LEVEL))


def guard_constant(variable: Variable) -> None:
    guards = torch._dynamo.guards
    if variable.source:
        guards.install_guard(variable.source.make_guard(guards.GuardBuilder.CONSTANT_MATCH))


def guard_attribute(output: OutputGraph, owner: object, name: str) -> None:
    """Makes the compiled frame valid only while `owner.name` equals its present value."""
    guards, sources = torch._dynamo.guards, torch._dynamo.source
    as_global = sources.GlobalSource(output.install_global_by_id("__captured", owner))
    source = sources.AttrSource(as_global, name)
    guards.install_guard(source.make_guard(guards.GuardBuilder.EQUALS_MATCH))


def global_variable(tx: Translator, value: object) -> Variable:
    """Returns Dynamo's variable for an object, which the frame then reads from a new global."""
    source = torch._dynamo.source.GlobalSource(tx.output.install_global_by_id("__given", value))
    return torch._dynamo.variables.builder.VariableBuilder(tx, source)(value)


def items_of(sequence: Variable) -> list[Variable]:
    return [x.realize() for x in cast("Any", sequence).items]


def mark_static(tensor: Tensor) -> None:
    torch._dynamo.mark_static(tensor)


def outermost_node(tx: Translator, node: fx.Node) -> fx.Node:
    """Returns the node of an enclosing graph for which a subgraph's input stands, or the node."""
    tracer = tx.output.current_tracer
    while tracer.parent is not None:
        lifted = tracer.lifted_freevars.items()
        node = next((outer.node for outer, inner in lifted if inner.node is node), node)
        tracer = tracer.parent
    return node


def source_of(placeholder: fx.Node) -> object:
    """Returns where the frame reads an input of its graph, or None if that is not known."""
    return getattr(placeholder.meta.get("grapharg"), "source", None)


def is_guardable(placeholder: fx.Node) -> bool:
    source: Any = source_of(placeholder)
    return source is not None and not torch._dynamo.source.is_constant_source(source)


def real_input(placeholder: fx.Node) -> Tensor:
    return cast("Tensor", placeholder.meta["grapharg"].example)


def guard_values(source: Any, values: Tensor) -> None:
    """Makes the compiled frame valid only while a tensor that it reads has these values."""

    def install(builder: Any, guard: Any) -> None:
        # A guard on the tensor itself would be skipped while the dict that holds it is unchanged.
        name = builder.arg_ref(guard)
        names = dict(torch._dynamo.guards._get_closure_vars())
        # A NumPy array is an input too.
        names["___has_values"] = lambda x: values.equal(torch.as_tensor(x))
        builder.add_python_lambda_leaf_guard_to_root(
            [f"___has_values({name})"], [f"the indices in {name} are unchanged"], names
        )

    torch._dynamo.guards.install_guard(source.make_guard(install))


def drop_guards_on_code(tx: Translator, is_trusted: Callable[[str], bool]) -> None:
    """Drops the guards that only see whether some modules' own code has been monkeypatched.

    Those are the guards on which function, class or module a trusted module's global leads to.
    Dynamo sets none either for the parts of torch that it does not trace.
    """
    scope: dict[str, Any] = tx.output.global_scope
    kinds = {"CLASS_MATCH", "CLOSURE_MATCH", "FUNCTION_MATCH", "ID_MATCH", "MODULE_MATCH"}

    def path(source: Any) -> list[str]:
        """Returns the attributes that lead to the source, after the name of the module if any."""
        if isinstance(source, torch._guards.ChainedSource):
            return [*path(source.base), getattr(source, "member", "")]
        name = getattr(source, "global_name", "__")
        if name.startswith("__import_"):
            return [scope[name].__name__]
        return [""] if name.startswith("_") else [scope.get("__name__", ""), name]

    def is_needless(guard: Any) -> bool:
        module, *names = path(guard.originating_source)
        # Such a guard says that two names still stand for the same object.
        if other := getattr(guard.create_fn, "keywords", {}).get("source_b"):
            return is_trusted(module) and is_trusted(path(other)[0])
        # Dynamo reaches the user's `torch` through the first module in which it has met it.
        is_own = is_trusted(module) and "torch" not in names
        return is_own and getattr(guard.create_fn, "__name__", "") in kinds

    guards = tx.output.guards.inner
    for guard in [*filter(is_needless, guards)]:
        guards.discard(guard)


def run_node(tx: Translator, node: fx.Node, args: object, kwargs: object) -> Any:
    """Calls what a node of Dynamo's unfinished graph calls."""
    module = tx.output.nn_modules[str(node.target)] if node.op == "call_module" else None
    return torch._dynamo.utils.run_node(tx.output, node, args, kwargs, module)


_LEVEL_PREFIXES = {"Functionalize": "func", "Grad": "grad", "Jvp": "jvp", "Vmap": "vmap"}


@contextmanager
def unwinding_transforms() -> Iterator[None]:
    """After an error, ends the transforms and modes that a graph's nodes have begun inside it."""
    functorch, autograd = torch._C._functorch, cast(Any, torch._C._autograd)
    depth, had_dual_level = functorch.get_dynamic_layer_stack_depth(), internals.has_dual_level()
    had_hooks = autograd._saved_tensors_hooks_is_enabled()
    had_grad, had_tangents = torch.is_grad_enabled(), internals.is_fwd_grad_enabled()
    try:
        yield
    except BaseException:
        # Before 2.13, pop_dynamic_layer_stack_and_undo_to_depth pops each level twice.
        while functorch.get_dynamic_layer_stack_depth() > depth:
            kind = cast(Any, internals.peek_interpreter_stack()).key().name
            getattr(functorch, f"_{_LEVEL_PREFIXES[kind]}_decrement_nesting")()
        if not had_dual_level:
            with suppress(RuntimeError):
                torch._C._exit_dual_level(level=0)
        if had_hooks:
            autograd._saved_tensors_hooks_enable()
        torch._C._set_grad_enabled(had_grad)
        torch._C._set_fwd_grad_enabled(had_tangents)
        raise


def new_fake_mode() -> AbstractContextManager[object]:
    return torch._subclasses.FakeTensorMode()


def copy_placeholder(graph: fx.Graph, node: fx.Node) -> fx.Node:
    """Copies an input of Dynamo's graph, with its source, which is not in `meta`."""
    copy = graph.node_copy(node)
    vars(copy).update({k: v for k, v in vars(node).items() if k == "_dynamo_source"})
    return copy


# AOTAutograd and Inductor


def has_saved_tensors(ctx: Any) -> bool:
    """Answers without unpacking them, which a checkpoint allows only once."""
    return bool(ctx._raw_saved_tensors)


def with_failing_backward(tensors: Sequence[Tensor], message: str) -> Tensor | tuple[Tensor, ...]:
    """Returns the tensors again, behind an autograd node that raises when it runs."""
    node: Callable[..., Tensor] = torch._C._functions.DelayedError(message, len(tensors))
    return node(*tensors)


def inductor_decompositions() -> dict[Any, Callable[..., object]]:
    from torch._inductor.decomposition import decompositions

    return decompositions


def reinplaced_operators() -> Container[object]:
    """Returns the operators that Inductor may make write into their first argument."""
    from torch._inductor.fx_passes.reinplace import inplaceable_ops

    return inplaceable_ops


def add_clone(graph: fx.Graph, node: fx.Node) -> fx.Node:
    """Adds a clone, with its fake value, to the graph that Inductor is compiling."""
    from torch._inductor.fx_passes.reinplace import graph_call_function

    return cast("fx.Node", graph_call_function(graph, torch.ops.aten.clone.default, node))


# Tracing


def decomposition_of(op: torch._ops.OpOverload) -> Callable[..., object]:
    from torch._decomp import decomposition_table

    return decomposition_table[op]


def evaluate_size(size: torch.SymInt, symbols: Mapping[Any, fx.Proxy]) -> object:
    """Computes a symbolic size from a proxy for each symbol."""
    from torch.utils._sympy.interp import sympy_interp
    from torch.utils._sympy.reference import PythonReferenceAnalysis

    return sympy_interp(PythonReferenceAnalysis, dict(symbols), size.node.expr)


def python_dispatcher() -> AbstractContextManager[object]:
    from torch._dispatch.python import enable_python_dispatcher

    return enable_python_dispatcher()


def excluding(key: torch.DispatchKey) -> AbstractContextManager[object]:
    return torch._C._ExcludeDispatchKeyGuard(torch.DispatchKeySet(key))


def is_fake_tensor(value: object) -> TypeGuard[torch._subclasses.FakeTensor]:
    return isinstance(value, torch._subclasses.FakeTensor)


def is_tracers_tensor(tensor: Tensor) -> bool:
    from torch._subclasses.functional_tensor import FunctionalTensor

    return type(tensor) in (torch._subclasses.FakeTensor, FunctionalTensor)


def is_higher_order_operator(value: object) -> bool:
    return isinstance(value, torch._ops.HigherOrderOperator)


def is_operator(value: object) -> bool:
    """Returns whether it is an operator of any kind, or a method of Tensor that is written in C."""
    kinds = (
        torch._ops.OperatorBase,
        torch._ops.OpOverloadPacket,
        torch._library.custom_ops.CustomOpDef,
    )
    return isinstance(value, kinds) or getattr(value, "__objclass__", None) is torch._C.TensorBase


# Rolled loops

#: Whether Inductor's C++ wrapper can write torch's scan and while_loop as C++ loops.
HAS_LOOPS_IN_CPP = torch.__version__ >= "2.13"


@functools.cache
def control_flow_names() -> dict[int, str]:
    """Returns the names of torch's cond, map, scan and while_loop, by the ids of the functions."""
    modules = {
        name: importlib.import_module(f"torch._higher_order_ops.{name}")
        for name in ("cond", "map", "scan", "while_loop")
    }
    return {id(getattr(module, name)): name for name, module in modules.items()}


def resolve_call(
    callee: Variable, args: Sequence[Variable], kwargs: dict[str, Variable]
) -> tuple[object, list[Variable], dict[str, Variable]]:
    """Returns the Python object that Dynamo is to call, below any partial, with its arguments."""
    callee = callee.realize()
    if isinstance(callee, torch._dynamo.variables.functions.FunctoolsPartialVariable):
        return resolve_call(callee.func, [*callee.args, *args], {**callee.keywords, **kwargs})
    # Since torch 2.16, a built-in type such as float has a class of its own, which holds it.
    built_in = getattr(type(callee), "_fn", None)
    return vars(callee).get("fn", vars(callee).get("value", built_in)), [*args], kwargs


def unset_attribute_of_function(owner: Variable, name: Variable) -> Variable | None:
    """Returns an empty value if `name` is one that Dynamo stores in a function when it is read."""
    variables, owner = torch._dynamo.variables, owner.realize()
    if not isinstance(owner, variables.functions.BaseUserFunctionVariable):
        return None
    attribute = name.as_python_constant() if name.is_python_constant() else None
    if attribute == "__annotations__":
        return variables.ConstDictVariable({})
    return variables.TupleVariable([]) if attribute == "__type_params__" else None


def inline_call(
    tx: Translator, function: Any, args: list[Variable], kwargs: dict[str, Variable]
) -> Variable:
    return torch._dynamo.variables.UserFunctionVariable(function).call_function(tx, args, kwargs)


def tuple_variable(number: int, *others: Variable) -> Variable:
    variables = torch._dynamo.variables
    return variables.TupleVariable([variables.ConstantVariable.create(number), *others])


def trace_body(
    tx: Any, function: Variable, args: list[Variable]
) -> tuple[fx.GraphModule, list[fx.Proxy], Variable, Variable]:
    """Traces a call into a graph of its own, whose inputs are `args` and then what it captures.

    Returns that graph, the captured values, and the leaves and the TreeSpec of the result.
    """
    speculate = torch._dynamo.variables.higher_order_ops.speculate_subgraph
    # Our loops take a body that returns its input, and they check its writes themselves.
    newer = {
        "remove_consts_from_outputs": False,
        "supports_aliasing": True,
        "supports_input_mutation": True,
    }
    options: dict[str, Any] = {k: newer[k] for k in speculate.__code__.co_varnames if k in newer}
    effects = tx.output.side_effects
    # Inductor's loops take no symbolic float.
    with torch._dynamo.config.patch(specialize_float=True):
        (leaves, spec), graph, captured = speculate(
            *(tx, function, args, {}, "a loop or a branch"),
            source_target=torch.ops.higher_order.while_loop,
            set_subgraph_inputs="manual",
            should_flatten_outputs=True,
            **options,
        )
    # Dynamo has replaced its table of pending writes by a copy. An object whose attributes were
    # set earlier still writes into the first table, so that one must stay in use.
    vars(effects).update(vars(tx.output.side_effects))
    tx.output.side_effects = effects
    module = torch.fx.GraphModule(dict(tx.output.nn_modules), graph)
    return module, [*captured], leaves, getattr(cast(Any, spec), "treespec", cast(Any, spec))


def make_fx(function: Callable[..., object]) -> Callable[..., fx.GraphModule]:
    """Acts as torch's make_fx, but keeps each detach.

    Given no table of decompositions, torch 2.16 records an alias, through which gradients flow.
    """
    from torch.fx.experimental import proxy_tensor

    return proxy_tensor.make_fx(function, decomposition_table={})


def export_records_vmap() -> bool:
    """Whether non-strict export records vmap's wrappers. Older releases take them for constants."""
    return importlib.util.find_spec("torch._functorch.predispatch") is not None


def jvp_level() -> AbstractContextManager[int]:
    level: AbstractContextManager[int] = torch._functorch.eager_transforms.jvp_increment_nesting()
    return level


def fake_mode_for(tensors: Sequence[Tensor]) -> Any:
    """Returns the FakeTensorMode that is tracing, or a new one. It has a ShapeEnv."""
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    mode = torch._guards.detect_fake_mode(tensors)
    if mode and mode.shape_env:
        return mode
    return torch._subclasses.FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True)


def _shape_env() -> Any:
    return cast(Any, torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE)).shape_env


def new_size(at_least: int) -> int:
    """Returns a symbolic size of unknown value, in the running FakeTensorMode."""
    size = _shape_env().create_unbacked_symint()
    _shape_env()._constrain_range_for_size(size.node.expr, min=at_least)
    return cast(int, size)


def new_symbol(value: int, name: str) -> int:
    """Returns a symbolic size that now has this value, in the running FakeTensorMode."""
    from torch._dynamo.source import ConstantSource
    from torch.fx.experimental.symbolic_shapes import DimDynamic

    symbol = _shape_env().create_symbol(value, ConstantSource(name), DimDynamic.DYNAMIC)
    return cast(int, _shape_env().create_symintnode(symbol, hint=value))


def scan_operator(body: Any, state: Any, rows: Any, others: Any) -> Sequence[Tensor]:
    return cast("Sequence[Tensor]", torch.ops.higher_order.scan(body, state, [*rows], (*others,)))


def while_operator(goes_on: Any, body: Any, state: Any, others: Any) -> Sequence[Tensor]:
    results = torch.ops.higher_order.while_loop(goes_on, body, (*state,), (*others,))
    return cast("Sequence[Tensor]", results)


@functools.cache
def set_mkl_threads() -> Callable[[int], int]:
    """Returns a function that sets MKL's threads for this thread, and returns the old number.

    torch.set_num_threads would change them for new threads too, and make its thread pool again.
    """
    import ctypes

    library = ctypes.CDLL(torch._C.__file__)
    return getattr(library, "MKL_Set_Num_Threads_Local", lambda count: count)


def compile_lock() -> AbstractContextManager[object]:
    """Returns the lock by which Dynamo lets one thread compile at a time."""
    return torch._dynamo.convert_frame.compile_lock


def without_autograd_cache() -> AbstractContextManager[object]:
    patch: AbstractContextManager[object] = torch._functorch.config.patch(
        enable_autograd_cache=False
    )
    return patch


def compile_with_inductor(
    module: fx.GraphModule, examples: Sequence[Any], fake_mode: Any, options: dict[str, Any]
) -> Callable[..., Any]:
    """Compiles an ATen graph for fake inputs. Their ShapeEnv gets the guards."""
    from torch._inductor.compile_fx import compile_fx

    with torch._guards.tracing(torch._guards.TracingContext(fake_mode)):
        return cast("Callable[..., Any]", compile_fx(module, examples, config_patches=options))
