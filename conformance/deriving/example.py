"""The arguments that a user gave, with a name for each tensor."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from conformance.deriving.trees import leaves, modules_in, rebuilt, tensors_in
from conformance.errors import unknown
from conformance.oracle.rounding import takes_any_dtype
from conformance.spec import axes
from conformance.spec.formats import FORMATS
from conformance.spec.op import Floor
from conformance.torch_compat import has_own_operators

_FLOAT4 = torch.float4_e2m1fn_x2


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
    choices: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    dtypes: Mapping[int | str, str] = field(default_factory=dict)  # of the arguments that have theirs in every cell
    as_given: bool = False  # every tensor keeps its dtype
    surrounding: Callable[[], contextlib.AbstractContextManager[object]] = contextlib.nullcontext  # of a call of `args`
    build_with: Sequence[Any] = ()  # the arguments of a kernel that is a class
    notes: Sequence[str] = ()
    only_long_sums: bool = False  # no other profile is derived
    bench_sizes: Mapping[str, Mapping[str, int]] = field(default_factory=dict)
    real_size: "Callable[[], Plain] | None" = None  # for one that was shrunk; it raises CannotJudgeError without room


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
        found = (item for name, value in self.arguments.items() for item in tensors_in(value, name).items())
        return {path: each for path, each in found if _is_operand(each)}

    @cached_property
    def operand_at(self) -> dict[str, str]:
        """A tensor that is passed twice is one operand."""
        first: dict[int, str] = {}
        return {path: first.setdefault(id(tensor), _operand_name(path)) for path, tensor in self.paths.items()}

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        """PyTorch can do little with pairs of float4, so they go as bytes."""
        return {
            self.operand_at[path]: tensor.view(torch.uint8) if tensor.dtype == _FLOAT4 else tensor
            for path, tensor in self.paths.items()
        }

    @cached_property
    def in_modules(self) -> set[str]:
        """The operands that are parameters or buffers of a module among the arguments."""
        in_modules = {
            id(each) for module in modules_in(dict(self.arguments)) for each in tensors_in(module, "").values()
        }
        return {name for name, each in self.tensors.items() if id(each) in in_modules}

    def arguments_with(self, tensors: Mapping[str, Tensor], numbers: Mapping[int, int]) -> dict[str, Any]:
        """With `tensors` in the place of its own, and with `numbers` mapping each whole number that has changed."""
        given = ((each, tensors[self.operand_at[path]]) for path, each in self.paths.items())
        others = {id(each): other.view(_FLOAT4) if each.dtype == _FLOAT4 else other for each, other in given}
        arguments: dict[str, Any] = rebuilt(dict(self.arguments), lambda each: others.get(id(each), each), numbers)
        return arguments

    def cast(self, dtypes: Mapping[int | str, str], callables: Sequence[Any]) -> "Example":
        tensors = dict(self.tensors)
        for argument, given in dtypes.items():
            names = [n for n in self.operands_under("dtype", [argument], callables) if takes_any_dtype(tensors[n])]
            if not names or "+" in (dtype := axes.dtype(given)):
                raise BadExampleError(
                    f"dtype: {argument!r} must be a tensor of floats, and get one of fp32, fp16, bf16"
                )
            for name in names:
                own, value = tensors[name], tensors[name].detach().to(FORMATS[dtype].dtype)
                value = torch.nn.Parameter(value, False) if isinstance(own, torch.nn.Parameter) else value
                tensors[name] = value.requires_grad_(own.requires_grad)
        return Example(self.arguments_with(tensors, {}), self.positional) if dtypes else self

    def without_values(self) -> "Example":
        """It can still be called, and holds no memory."""
        return Example(
            self.arguments_with({name: torch.empty(0, dtype=each.dtype) for name, each in self.tensors.items()}, {}),
            self.positional,
        )

    def leaves_of(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """What is now in a copy of its arguments. A tensor that is where an operand was has that one's name."""
        found = (item for name, value in arguments.items() for item in leaves(value, name).items())
        return {self.operand_at.get(path, _operand_name(path)): each for path, each in found}

    def argument_with(self, operand: str) -> str:
        return next(name for name, value in self.arguments.items() if operand in self.leaves_of({name: value}))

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
            if isinstance(key, bool) or not isinstance(key, int | str):
                raise BadExampleError(f"{option} takes the names or positions of arguments; got a {type(key).__name__}")
            if isinstance(key, int) and not -self.positional <= key < self.positional:
                raise BadExampleError(f"{option}: there is no argument at position {key}; there are {self.positional}")
            if not isinstance(key, int) and key not in aliases:
                raise BadExampleError(f"{option}: {unknown('argument', key, aliases)}")
            name = names[key % self.positional] if isinstance(key, int) else aliases[key]
            found |= {self.operand_at[path] for path in tensors_in(self.arguments[name], name) if path in self.paths}
        return found

    def spread(
        self, function: Any, arguments: Mapping[str, Any], without: Collection[str] = ()
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """As the positional and the keyword arguments of that function."""
        given = list(arguments.items())
        args = [value for _, value in given[: self.positional]]
        kwargs = {name: value for name, value in given[self.positional :] if name not in without}
        later = [*signature_of(function).values()][self.positional :] if kwargs else []
        while any(each.kind == each.POSITIONAL_ONLY and each.name in kwargs for each in later):
            args.append(kwargs.pop(later[0].name, later.pop(0).default))
        return tuple(args), kwargs

    def call(self, function: Callable[..., Any], arguments: Mapping[str, Any], without: Collection[str] = ()) -> Any:
        args, kwargs = self.spread(function, arguments, without)
        return function(*args, **kwargs)


def _is_operand(tensor: Tensor) -> bool:
    """A quantised or packed weight is more than its elements, so it is passed on as it is."""
    is_special_weight = isinstance(tensor, torch.nn.Parameter) and type(tensor) is not torch.nn.Parameter
    return not (is_special_weight or tensor.is_quantized or has_own_operators(tensor))


def _operand_name(path: str) -> str:
    return "output (the argument)" if path == "output" else path


def signature_of(function: Any) -> Mapping[str, inspect.Parameter]:
    if forward := _forward_behind(function):
        parameters = signature_of(forward).values()
        by_position = (it.replace(kind=it.POSITIONAL_ONLY) if it.kind < it.VAR_POSITIONAL else it for it in parameters)
        return {each.name: each for each in by_position}
    function = function.forward if isinstance(function, torch.nn.Module) else function
    with contextlib.suppress(TypeError, ValueError):  # a built-in
        return inspect.signature(function).parameters
    return {}


def _forward_behind(function: Any) -> Any:
    """That of an autograd function, without its context, if this is its `apply`."""
    owner = getattr(function, "__self__", None)
    if not (isinstance(owner, type) and issubclass(owner, torch.autograd.Function) and function.__name__ == "apply"):
        return None
    takes_a_context = owner.setup_context is torch.autograd.Function.setup_context
    return functools.partial(owner.forward, None) if takes_a_context else owner.forward


def parameter_names(function: Any) -> list[str]:
    parameters = () if _forward_behind(function) else signature_of(function).values()
    return [each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]


def size_defaults(function: Any) -> dict[str, int]:
    """The sizes of a function that makes the arguments."""
    return {name: each.default for name, each in signature_of(function).items() if type(each.default) is int}
