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

from conformance import torch_compat
from conformance.auditing.seeding import call_repeatably, reseed
from conformance.auditing.step import Step
from conformance.checking.remedies import compile_remedy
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
    # For a library's Python function, which no mode sees: each namespace that holds it, with its name there.
    holders: Sequence[tuple[dict[str, Any], str]] = ()


class Watch(TorchFunctionMode):
    """Subclasses override `call_module` and `call_function`. Inside those, torch functions go unwatched."""

    def __init__(self, step: Step, patches: Sequence[Patch], seed: int) -> None:
        super().__init__()
        self.step, self.seed = step, seed
        self.stack: list[Key] = []
        self._remedies = {
            (name, each.function): each.remedy.code for each in patches if each.function for name in each.modules
        }
        self._patches = patches
        self._counts: Counter[str] = Counter()
        self._in_remedy: set[nn.Module] = set()

    @contextlib.contextmanager
    def over(self, modules: Iterable[nn.Module]) -> Iterator[None]:
        """The step must be borrowed, or a module that was compiled in place would lose that."""
        with contextlib.ExitStack() as stack:
            for module in {module for module in modules if module in self.step.names}:
                stack.enter_context(torch_compat.intercepted(module, self._intercept))
            for patch in self._patches:
                for namespace, name in patch.holders:
                    stack.callback(namespace.__setitem__, name, namespace[name])
                    namespace[name] = functools.partial(self._call_patched, patch, namespace[name])
            with self:
                yield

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
        with torch_compat.function_modes(enabled=True):
            if around := self.remedies_around(key.name):
                kernel: Callable[..., Any] = module
                for remedy in around:
                    kernel = functools.partial(compile_remedy(remedy.code), kernel)
                self._in_remedy.add(module)
                result = kernel(*args, **kwargs)
                self._in_remedy.discard(module)
            else:
                result = torch_compat.call_unintercepted(module, *args, **kwargs)
        del self.stack[depth:]
        self.reseed(key, "after")
        return result

    def remedies_around(self, name: str) -> list[Workaround]:
        """Those around the whole module, innermost first."""
        return [each.remedy for each in self._patches if not each.function and name in each.modules]

    def reseed(self, key: Key, when: str) -> None:
        reseed(self.step.devices, self.seed, *key, when)

    def __torch_function__(self, function: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not self.stack:
            return function(*args, **kwargs)
        if self._remedies and (code := self._remedies.get((self.stack[-1].name, name_of(function)))):
            call = functools.partial(compile_remedy(code), function, *args, **kwargs)
        else:
            call = functools.partial(call_repeatably, function, args, kwargs)
        return self.call_function(function, (args, kwargs), call)

    def _call_patched(self, patch: Patch, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self.stack and self.stack[-1].name in patch.modules:
            return compile_remedy(patch.remedy.code)(function, *args, **kwargs)
        return function(*args, **kwargs)

    def _intercept(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        # Under vmap its tensors cannot be looked at, so it counts as its caller's own code.
        if module in self._in_remedy or torch_compat.under_vmap():
            return torch_compat.call_unintercepted(module, *args, **kwargs)
        with torch_compat.function_modes(enabled=False):
            return self.call_module(module, (args, kwargs))


def name_of(function: object) -> str:
    """As a user would write it."""
    name = str(getattr(function, "__name__", function))
    if torch_compat.is_operator(function):
        return f"torch.ops.{function}"
    owners = {"torch.nn.functional": torch.nn.functional, "torch": torch, "torch.linalg": torch.linalg}
    found = (f"{prefix}.{name}" for prefix, owner in owners.items() if vars(owner).get(name) is function)
    return next(found, f"Tensor.{name}" if hasattr(Tensor, name) else name)


def floats_in(arguments: object) -> list[Tensor]:
    return [
        each for each in torch_compat.tree_leaves(arguments) if isinstance(each, Tensor) and each.is_floating_point()
    ]


def float_dtypes(arguments: object) -> tuple[torch.dtype, ...]:
    return tuple(each.dtype for each in floats_in(arguments))
