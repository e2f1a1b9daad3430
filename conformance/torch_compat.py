"""Every private part of PyTorch that the suite uses. tests/test_torch_compat.py fails when one of them changes."""

import contextlib
import functools
import importlib
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import torch
import torch.autograd.profiler_legacy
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
def compiled_calls(model: nn.Module) -> Iterator[list[object]]:
    """The list has the modules that were compiled in place, and gains an item when compiled code is called."""
    found: list[object] = [each for each in model.modules() if vars(each).get("_compiled_call_impl")]
    if COMPILER not in sys.modules:
        yield found
        return
    frames = sys.modules[COMPILER].eval_frame
    choose = frames._callback_from_stance

    def noting(callback: object) -> object:
        found.extend([callback] if callback else [])
        return choose(callback)

    with mock.patch.object(frames, "_callback_from_stance", noting):
        yield found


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
