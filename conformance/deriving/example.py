"""The arguments that a user gave, with a name for each tensor."""

import contextlib
import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from conformance.deriving.trees import change_leaves, tensors_in
from conformance.errors import unknown
from conformance.spec.op import Floor


class BadExampleError(ValueError):
    """What was given cannot be judged."""


@dataclass(frozen=True)
class Plain:
    """What a user gives. The first fields are arguments of `verify`."""

    reference: Any
    args: Any
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    floor: Floor = "stepwise"
    stress: bool = True
    fixed: Collection[int | str] = ()
    in_place: Collection[int | str] = ()
    as_given: bool = False  # every tensor keeps its dtype
    build_with: Sequence[Any] = ()  # the arguments of a kernel that is a class
    notes: Sequence[str] = ()
    only_long_sums: bool = False  # no other profile is derived
    bench_sizes: Mapping[str, Mapping[str, int]] = field(default_factory=dict)


@dataclass(frozen=True)
class Example:
    arguments: Mapping[str, Any]  # the positional ones first
    positional: int

    @classmethod
    def of(cls, args: object, kwargs: Mapping[str, Any], callables: Sequence[Any]) -> "Example":
        """Positional arguments are named after the parameters of the first of `callables` that has such."""
        if isinstance(args, Tensor):
            args = (args,)
        if not isinstance(args, tuple | list):
            raise BadExampleError(f"args must be a tuple, or a function that returns one; got a {type(args).__name__}")
        names = next((names for names in map(parameter_names, callables) if len(names) >= len(args)), [])
        names = [name for name in names[: len(args)] if name not in kwargs]
        names = names if len(names) == len(args) else [f"args[{index}]" for index in range(len(args))]
        return cls({**dict(zip(names, args, strict=True)), **kwargs}, len(args))

    @cached_property
    def paths(self) -> dict[str, Tensor]:
        return {path: each for name, value in self.arguments.items() for path, each in tensors_in(value, name).items()}

    @cached_property
    def operand_at(self) -> dict[str, str]:
        """A tensor that is passed twice is one operand."""
        first: dict[int, str] = {}
        return {path: first.setdefault(id(tensor), _operand_name(path)) for path, tensor in self.paths.items()}

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        return {self.operand_at[path]: tensor for path, tensor in self.paths.items()}

    def without_values(self) -> "Example":
        """It can still be called, and holds no memory."""
        blanks = {name: torch.empty(0) for name in self.tensors}

        def blank(path: str, value: Any) -> Any:
            return blanks[self.operand_at[path]] if isinstance(value, Tensor) else value

        return Example(
            {name: change_leaves(blank, each, name) for name, each in self.arguments.items()}, self.positional
        )

    def operands_under(
        self, option: str, given: Collection[int | str] | int | str, callables: Sequence[Any]
    ) -> set[str]:
        """The tensors within the arguments that are given by position or by name."""
        names = list(self.arguments)
        aliases = {
            alias: name
            for each in callables
            for alias, name in zip(parameter_names(each), names[: self.positional], strict=False)
        }
        aliases |= {name: name for name in names}
        found = set()
        for key in [given] if isinstance(given, int | str) else given:
            if isinstance(key, int) and not -self.positional <= key < self.positional:
                raise BadExampleError(f"{option}: there is no argument at position {key}; there are {self.positional}")
            if not isinstance(key, int) and key not in aliases:
                raise BadExampleError(f"{option}: {unknown('argument', key, aliases)}")
            name = names[key % self.positional] if isinstance(key, int) else aliases[key]
            found |= {self.operand_at[path] for path in tensors_in(self.arguments[name], name)}
        return found

    def call(
        self,
        function: Callable[..., Any],
        tensors: Mapping[str, Tensor],
        numbers: Mapping[int, int],
        without: Collection[str] = (),
    ) -> Any:
        """With `tensors` in the place of its own, and with `numbers` mapping each whole number that has changed."""

        def replaced(path: str, value: Any) -> Any:
            if isinstance(value, Tensor):
                return tensors[self.operand_at[path]]
            return numbers.get(value, value) if type(value) is int else value

        given = [(name, change_leaves(replaced, value, name)) for name, value in self.arguments.items()]
        keywords = {name: value for name, value in given[self.positional :] if name not in without}
        return function(*(value for _, value in given[: self.positional]), **keywords)


def _operand_name(path: str) -> str:
    return "output (the argument)" if path == "output" else path


def signature_of(function: Any) -> Mapping[str, inspect.Parameter]:
    function = function.forward if isinstance(function, torch.nn.Module) else function
    with contextlib.suppress(TypeError, ValueError):  # a built-in
        return inspect.signature(function).parameters
    return {}


def parameter_names(function: Any) -> list[str]:
    parameters = signature_of(function).values()
    return [each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]


def size_defaults(function: Any) -> dict[str, int]:
    """The sizes of a function that makes the arguments."""
    return {name: each.default for name, each in signature_of(function).items() if type(each.default) is int}
