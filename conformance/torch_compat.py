"""Every private part of PyTorch that the suite uses. tests/test_torch_compat.py fails when one of them changes."""

import contextlib
import functools
import importlib
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import FrameType
from typing import Any
from unittest import mock

import torch
import torch.autograd.profiler_legacy
import torch.nn.attention.flex_attention
import torch.utils.checkpoint
from torch import Tensor, nn
from torch.autograd.graph import Node
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._python_dispatch import return_and_correct_aliasing as return_and_correct_aliasing
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map_only as tree_map_only

CAST = torch.ops.aten._to_copy.default
COMPILER = "torch._dynamo"
_AFTER_MODES = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.Python)
Modes = tuple[Sequence[Any], Sequence[Any], Any]  # of functions, of dispatch, and the one of set_default_device


def active_modes() -> Modes:
    functions = [torch._C._get_function_stack_at(index) for index in range(torch._C._len_torch_function_stack())]
    dispatch = [torch._C._get_dispatch_stack_at(index) for index in range(torch._C._len_torch_dispatch_stack())]
    return functions, dispatch, getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None)


def set_active_modes(modes: Modes) -> None:
    for _ in range(torch._C._len_torch_function_stack()):
        torch._C._pop_torch_function_stack()
    for _ in range(torch._C._len_torch_dispatch_stack()):
        torch._C._pop_torch_dispatch_stack(None)
    functions, dispatch, torch._GLOBAL_DEVICE_CONTEXT.device_context = modes
    for mode in functions:
        torch._C._push_on_torch_function_stack(mode)
    for mode in dispatch:
        torch._C._push_on_torch_dispatch_stack(mode)


def function_modes(*, enabled: bool) -> Any:
    """A context that turns torch function modes on or off."""
    return torch._C._EnableTorchFunction() if enabled else torch._C.DisableTorchFunction()


def unseen_by_dispatch_modes() -> Any:
    return _disable_current_modes()


def call_its_kernel(operator: Any, args: Any, kwargs: Mapping[str, Any]) -> Any:
    """From a dispatch mode that is to see what the operator does, and not the operator itself again."""
    keys = (torch._C._dispatch_keys(each) for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor))
    return operator.redispatch(functools.reduce(torch.DispatchKeySet.__or__, keys) & _AFTER_MODES, *args, **kwargs)


def is_an_operator(function: Any) -> bool:
    """With a schema, and not one of a higher order, such as flex_attention."""
    return isinstance(function, torch._ops.OpOverload)


def under_vmap() -> bool:
    return torch._C._are_functorch_transforms_active()


def is_operator(function: object) -> bool:
    """Whether it is one of torch.ops."""
    return isinstance(function, torch._ops.OpOverloadPacket | torch._ops.OpOverload)


def operator_name(operator: Any) -> str:
    """Without its namespace and overload, as in `add_`."""
    return str(operator._schema.name).rpartition(":")[2]


def written_arguments(operator: Any) -> list[tuple[int, str]]:
    """The position and name of each that it writes to."""
    arguments = enumerate(operator._schema.arguments)
    return [(position, each.name) for position, each in arguments if each.alias_info and each.alias_info.is_write]


def operator_in(frame: FrameType) -> str | None:
    """The one of torch.ops that this frame calls, as in `aten::mm`."""
    called = frame.f_locals.get("self") if frame.f_code.co_filename == torch._ops.__file__ else None
    if isinstance(called, torch._ops.OpOverloadPacket):
        return str(called._qualified_op_name)
    return str(called._schema.name) if isinstance(called, torch._ops.OpOverload) else None


def argument_named(operator: Any, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Its value in this call, or its default."""
    at, argument = next(each for each in enumerate(operator._schema.arguments) if each[1].name == name)
    return args[at] if at < len(args) else kwargs.get(name, argument.default_value)


class HollowTensor(Tensor):
    """A tensor with a shape and a dtype but no memory. Only a dispatch mode can work with it."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls, like: Tensor, dtype: torch.dtype, *more: Any) -> Any:
        hollow = Tensor._make_wrapper_subclass(cls, like.shape, like.stride(), like.storage_offset(), dtype=dtype)
        torch._C._set_throw_on_mutable_data_ptr(hollow)
        return hollow

    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise RuntimeError(f"{operator} got a tensor that the reference kept from an earlier call")


def load_lazy_parts() -> None:
    """Those that a first dispatch mode, checkpoint or backward pass would import, which takes as long as torch did."""
    for name in (COMPILER, "torch.fx.experimental.symbolic_shapes"):
        importlib.import_module(name)


@functools.cache
def op_infos() -> dict[str, Any]:
    """The operators that PyTorch's own tests describe, with their samples, by name."""
    with torch.backends.__allow_nonbracketed_mutation():  # or the import would freeze the back ends' flags for good
        from torch.testing._internal.common_methods_invocations import op_db

    return {".".join(filter(None, [each.name, each.variant_test_name])): each for each in op_db}


# Newer versions can tell a switch that inherits its value from one that was set to it.
_AS_IT_WAS_SET: dict[str, Any] = {"raw": True} if hasattr(torch.backends, "_get_fp32_precision_state") else {}


def fp32_precision(switch: tuple[str, str]) -> str:
    """Of a library and an operation. The public attributes do not reach every one."""
    return torch._C._get_fp32_precision_getter(*switch, **_AS_IT_WAS_SET)


def set_fp32_precision(switch: tuple[str, str], precision: str) -> None:
    torch._C._set_fp32_precision_setter(*switch, precision, **_AS_IT_WAS_SET)


def allow_tf32_in_cudnn(allowed: bool) -> None:
    """The public attribute refuses once PyTorch's testing helpers have frozen it."""
    torch._C._set_cudnn_allow_tf32(allowed)


@contextlib.contextmanager
def cudnn_switched_off() -> Iterator[None]:
    """`cudnn.flags` would also rewrite its switches of TF32."""
    before = torch.backends.cudnn.enabled
    torch._C._set_cudnn_enabled(False)
    try:
        yield
    finally:
        torch._C._set_cudnn_enabled(before)


def flex_attention_as(function: Callable[..., Any]) -> Any:
    """A context in which that stands for its operator, which is then not compiled, and takes any device."""
    return mock.patch.multiple(
        torch.nn.attention.flex_attention,
        flex_attention_hop=function,
        _FLEX_ATTENTION_DISABLE_COMPILE_DEBUG=True,
        _validate_device=lambda *_: None,
    )


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


class _DeviceStandIn(HollowTensor):
    @staticmethod
    def __new__(cls, like: Tensor, dtype: torch.dtype, device: str) -> Any:
        return Tensor._make_wrapper_subclass(cls, like.shape, dtype=dtype, device=torch.device(device, 0))


class _InterceptedError(Exception):
    pass


class _AutocastProbe(TorchDispatchMode):
    """Notes the casts of its stand-ins, and stops at the call that autocast passes on."""

    def __init__(self, device: str) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._device = device

    def stand_in(self, tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        made = _DeviceStandIn(tensor, dtype or tensor.dtype, self._device)
        made.original = tensor
        return made  # type: ignore[no-any-return]

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operator is torch.ops.aten.to.dtype:
            return self.stand_in(args[0].original, args[1])
        raise _InterceptedError(operator, args, kwargs or {})


Call = tuple[Any, Any, Any]  # an operator, with its arguments and keywords
_autocasts: list[Callable[[Any, Any, Any], Call | None]] = []
_SPARE_KEY = "AutocastIPU"  # it comes before the CPU's, and PyTorch registers nothing for it


@contextlib.contextmanager
def autocast_switched(device: str, dtype: torch.dtype | None) -> Iterator[None]:
    """Unlike torch.autocast, it does not ask whether the device is present."""
    was_on, before = torch.is_autocast_enabled(device), torch.get_autocast_dtype(device)
    torch.set_autocast_enabled(device, dtype is not None)
    torch.set_autocast_dtype(device, dtype or before)
    try:
        yield
    finally:
        torch.set_autocast_enabled(device, was_on)
        torch.set_autocast_dtype(device, before)


def _as_autocast_calls(device: str, dtype: torch.dtype, operator: Any, args: Any, kwargs: Any) -> Call:
    """What the device's own autocast makes of a call. The device need not be present."""
    probe = _AutocastProbe(device)
    try:
        # Inference mode keeps composite operators whole.
        with autocast_switched(device, dtype), _disable_current_modes(), torch.inference_mode():
            stand_ins = tree_map_only(Tensor, probe.stand_in, (args, kwargs))
            with probe:
                operator(*stand_ins[0], **stand_ins[1])
    except _InterceptedError as call:
        operator, args, kwargs = call.args
    args, kwargs = tree_map_only(_DeviceStandIn, lambda each: each.original.to(each.dtype), (args, kwargs))
    return operator, args, kwargs


@functools.cache
def _library(namespace: str) -> torch.library.Library:
    library = torch.library.Library(namespace, "IMPL")
    if namespace == "_":
        library.fallback(torch.library.fallthrough_kernel, _SPARE_KEY)
    return library


@functools.cache
def _take_over(name: str) -> None:
    namespace, _, rest = name.partition("::")
    packet, _, overload = rest.partition(".")
    operator = getattr(getattr(getattr(torch.ops, namespace), packet), overload or "default")
    ours, cpus = (torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, key)) for key in (_SPARE_KEY, "AutocastCPU"))

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        with torch._C._ExcludeDispatchKeyGuard(ours):
            call = _autocasts[-1](operator, args, kwargs)
        if call is None:  # the operators that it consists of may still have rules
            return operator.redispatch(keys - ours - cpus, *args, **kwargs)
        with torch._C._ExcludeDispatchKeyGuard(ours | cpus):
            return call[0](*call[1], **call[2])

    _library(namespace).impl(name, kernel, _SPARE_KEY, with_keyset=True)


@contextlib.contextmanager
def autocast_rules_of(device: str, dtype_now: Callable[[], torch.dtype | None]) -> Iterator[None]:
    """Inside, tensors on the CPU are autocast by that device's rules in the place of their own."""
    own, cpus = (set(_operators_with_rules(each)) for each in (device, "cpu"))
    _library("_")
    for name in own | cpus:
        _take_over(name)

    def autocast(operator: Any, args: Any, kwargs: Any) -> Call | None:
        dtype = dtype_now() if operator.name() in own else None
        return _as_autocast_calls(device, dtype, operator, args, kwargs) if dtype else None

    _autocasts.append(autocast)
    try:
        key = getattr(torch._C.DispatchKey, _SPARE_KEY)
        with torch._C._IncludeDispatchKeyGuard(key), torch._C._SetExcludeDispatchKeyGuard(key, False):
            yield
    finally:
        _autocasts.pop()


@functools.cache
def _operators_with_rules(device: str) -> list[str]:
    key = f"Autocast{torch._C._dispatch_key_for_device(device)}"
    return torch._C._dispatch_get_registrations_for_dispatch_key(key)


def onednn_has(half: str) -> bool:
    return torch.backends.mkldnn.is_available() and bool(getattr(torch.ops.mkldnn, f"_is_mkldnn_{half}_supported")())


@contextlib.contextmanager
def operators_called() -> Iterator[list[str]]:
    """Once it ends, the list has the outermost ones, less the casts that change nothing.

    Unlike a mode, the profiler makes no compiled code run otherwise. Its legacy form prints nothing.
    """
    names: list[str] = []
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        profile = torch.autograd.profiler_legacy.profile()
    with profile:
        yield names
    outermost = [each for each in profile.function_events or () if each.cpu_parent is None]
    names += [each.name for each in outermost if each.cpu_children or each.name not in ("aten::to", "aten::type_as")]


def keep_stream_busy(cycles: int) -> None:
    torch.cuda._sleep(cycles)


def times_written(tensor: Tensor) -> int:
    return tensor._version


def storage_id(tensor: Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def next_node_number() -> int:
    """Autograd numbers its nodes in the order in which they are made."""
    return torch._C._autograd._get_sequence_nr()


def node_number(node: Node) -> int:
    return node._sequence_nr()


def own_tensors(module: nn.Module) -> tuple[Any, Any]:
    """The tables that hold the module's own parameters and buffers."""
    return module._parameters, module._buffers


class _Forbidden(dict[str, Any]):
    def __getitem__(self, *_: object) -> Any:
        raise LookupError("a module's tensor was looked up")

    get = items = values = __getitem__


def forbid_own_tensors(module: nn.Module) -> None:
    """From now on, looking up one of its parameters or buffers raises."""
    vars(module).update(_parameters=_Forbidden(dict(module._parameters)), _buffers=_Forbidden(dict(module._buffers)))


def has_own_operators(tensor: Tensor) -> bool:
    """As a subclass has that wraps other tensors."""
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def refresh_weights(module: nn.Module) -> None:
    """A recurrent module keeps a list of its parameters, which is stale once they are swapped."""
    if isinstance(module, nn.RNNBase):
        module._init_flat_weights()


@contextlib.contextmanager
def intercepted(module: nn.Module, stand_in: Callable[..., Any]) -> Iterator[None]:
    """Unlike a hook, this can replace the module's call; unlike `forward`, it takes in the user's own hooks."""
    vars(module)["_compiled_call_impl"] = functools.partial(stand_in, module)
    try:
        yield
    finally:
        vars(module).pop("_compiled_call_impl", None)


@contextlib.contextmanager
def before_compiled_calls(notify: Callable[[], object]) -> Iterator[None]:
    if COMPILER not in sys.modules:
        yield
        return
    frames = sys.modules[COMPILER].eval_frame
    choose = frames._callback_from_stance

    def noting(callback: object) -> object:
        if callback:
            notify()
        return choose(callback)

    with mock.patch.object(frames, "_callback_from_stance", noting):
        yield


@contextlib.contextmanager
def compiled_calls(model: nn.Module) -> Iterator[list[object]]:
    """The list has the modules that were compiled in place, and gains an item when compiled code is called."""
    found: list[object] = [each for each in model.modules() if vars(each).get("_compiled_call_impl")]
    with before_compiled_calls(lambda: found.append(None)):
        yield found


@contextlib.contextmanager
def never_falling_back_to_eager() -> Iterator[None]:
    """Dynamo does that when it has compiled a function too often, or has been told to suppress its errors."""
    dynamo = importlib.import_module(COMPILER)
    # Its configured limits would not do, since torch.compile takes a limit of its own.
    unlimited = mock.patch.object(dynamo.convert_frame, "exceeds_recompile_limit", return_value=(False, ""))
    with unlimited, dynamo.config.patch(suppress_errors=False):
        yield


@contextlib.contextmanager
def compiling_afresh() -> Iterator[None]:
    """If compiled code is called inside, Dynamo forgets its functions before that and afterwards.

    It may have given up on one already, and it would give up on one that has been compiled for every profile.
    """
    forget = importlib.import_module(COMPILER).reset_code_caches
    with contextlib.ExitStack() as undo, before_compiled_calls(functools.cache(lambda: undo.callback(forget)())):
        yield


def graphs_compiled() -> int:
    """By Dynamo, in this process so far."""
    utils = sys.modules.get(f"{COMPILER}.utils")
    return int(utils.counters["stats"]["unique_graphs"]) if utils else 0


def call_unintercepted(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return module._call_impl(*args, **kwargs)


@contextlib.contextmanager
def without_recomputation() -> Iterator[None]:
    """Activation checkpointing becomes a plain call, and TorchScript does not swap in fused graphs."""
    checkpoint = torch.utils.checkpoint

    def no_hooks(*args: object, **kwargs: object) -> Iterator[None]:
        yield

    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.jit.optimized_execution(False))
        stack.enter_context(mock.patch.object(checkpoint.CheckpointFunction, "apply", lambda run, _, *args: run(*args)))
        for name in [name for name in vars(checkpoint) if name.startswith("_checkpoint_without_reentrant")]:
            stack.enter_context(mock.patch.object(checkpoint, name, no_hooks))
        yield


@contextlib.contextmanager
def filling_empty_tensors() -> Iterator[None]:
    """With NaN, in C++ too. It comes with the deterministic mode, whose public switch would import the compiler."""
    was = torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()
    fills = torch._C._get_deterministic_fill_uninitialized_memory()
    torch._C._set_deterministic_algorithms(True, warn_only=was[1] or not was[0])
    torch._C._set_deterministic_fill_uninitialized_memory(True)
    try:
        yield
    finally:
        torch._C._set_deterministic_algorithms(was[0], warn_only=was[1])
        torch._C._set_deterministic_fill_uninitialized_memory(fills)
