"""Standing between a model and each module and torch function that it calls."""

import contextlib
import functools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from conformance.auditing.chance import call_repeatably, reseed
from conformance.auditing.step import Step
from conformance.judging.subject import compile_remedy
from conformance.results.model import Workaround

Arguments = tuple[Sequence[Any], Mapping[str, Any]]


class Key(NamedTuple):
    """One call of a module."""

    name: str
    number: int


@dataclass(frozen=True)
class Patch:
    """A workaround around some modules, or around one function where they call it."""

    modules: frozenset[str]
    function: str | None
    remedy: Workaround


class Watch(TorchFunctionMode):
    """Subclasses override `call_module` and `call_function`. Inside those, torch functions go unwatched."""

    def __init__(self, step: Step, patches: Sequence[Patch], seed: int) -> None:
        super().__init__()
        self.step, self.seed = step, seed
        self.stack: list[Key] = []
        self._remedies = {(name, each.function): each.remedy.code for each in patches for name in each.modules}
        self._counts: Counter[str] = Counter()
        self._in_remedy: set[nn.Module] = set()

    @contextlib.contextmanager
    def over(self, modules: Iterable[nn.Module]) -> Iterator[None]:
        """The step must be borrowed, or a module that was compiled in place would lose that."""
        watched = {module for module in modules if module in self.step.names}
        try:
            for module in watched:
                # Unlike a hook, this can stand in for a module; unlike `forward`, it takes in the user's own hooks.
                vars(module)["_compiled_call_impl"] = functools.partial(self._intercept, module)
            with self:
                yield
        finally:
            for module in watched:
                vars(module).pop("_compiled_call_impl", None)

    def call_module(self, module: nn.Module, arguments: Arguments) -> Any:
        raise NotImplementedError

    def call_function(self, function: Callable[..., Any], arguments: Arguments, call: Callable[[], Any]) -> Any:
        return call()

    def next_key(self, module: nn.Module) -> Key:
        name = self.step.names[module]
        self._counts[name] += 1
        return Key(name, self._counts[name] - 1)

    def proceed(self, module: nn.Module, key: Key, arguments: Arguments) -> Any:
        """Really call the module. If it raises, it stays on the stack."""
        args, kwargs = arguments
        depth = len(self.stack)
        self.stack.append(key)
        self.reseed(key, "before")
        with torch._C._EnableTorchFunction():
            if code := self._remedies.get((key.name, None)):
                self._in_remedy.add(module)
                result = _safely(code, module, *args, **kwargs)
                self._in_remedy.discard(module)
            else:
                result = module._call_impl(*args, **kwargs)
        del self.stack[depth:]
        self.reseed(key, "after")
        return result

    def reseed(self, key: Key, when: str) -> None:
        reseed(self.step.devices, self.seed, *key, when)

    def __torch_function__(self, function: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not self.stack:
            return function(*args, **kwargs)
        if self._remedies and (code := self._remedies.get((self.stack[-1].name, name_of(function)))):
            call = functools.partial(_safely, code, function, *args, **kwargs)
        else:
            call = functools.partial(call_repeatably, function, args, kwargs)
        return self.call_function(function, (args, kwargs), call)

    def _intercept(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        # Under vmap its tensors cannot be looked at, so it counts as its caller's own code.
        if module in self._in_remedy or torch._C._are_functorch_transforms_active():
            return module._call_impl(*args, **kwargs)
        with torch._C.DisableTorchFunction():
            return self.call_module(module, (args, kwargs))


def name_of(function: object) -> str:
    """As a user would write it."""
    name = str(getattr(function, "__name__", function))
    if isinstance(function, torch._ops.OpOverloadPacket | torch._ops.OpOverload):
        return f"torch.ops.{function}"
    owners = {"torch.nn.functional": torch.nn.functional, "torch": torch, "torch.linalg": torch.linalg}
    found = (f"{prefix}.{name}" for prefix, owner in owners.items() if vars(owner).get(name) is function)
    return next(found, f"Tensor.{name}" if hasattr(Tensor, name) else name)


def floats_in(arguments: object) -> list[Tensor]:
    return [each for each in tree_leaves(arguments) if isinstance(each, Tensor) and each.is_floating_point()]


def float_dtypes(arguments: object) -> tuple[torch.dtype, ...]:
    return tuple(each.dtype for each in floats_in(arguments))


def _safely(code: str, kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
    if "args[0]" in code and not (args and args[0].data.is_floating_point()):
        raise TypeError("this workaround takes its dtype from the first argument")
    return compile_remedy(code)(kernel, *args, **kwargs)
