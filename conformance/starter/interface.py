"""How an op calls its kernels, found out by letting it call a recorder on every profile."""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from conformance.oracle.problem import draw_operands
from conformance.spec.op import Op
from conformance.spec.profiles import Limits


class Interface:
    def __init__(self, op: Op, stock: Any) -> None:
        self.op, self.stock = op, stock
        self.profiles = [Limits().fit(op, profile) for profile in op.profiles]
        self.operands = [draw_operands(op, profile, seed=0) for profile in self.profiles]

    @cached_property
    def function(self) -> "Signature":
        return self._record(self.op.call_function, self.stock, ("input", "constant", "parameter", "buffer"))

    @cached_property
    def constructor(self) -> "Signature":
        return self._record(self.op.build_module, self._stock_constructor(), ())

    @cached_property
    def forward(self) -> "Signature":
        call = self.op.call_module or (lambda module, p, **inputs: module(*inputs.values()))
        return self._record(call, self.stock and self.stock.forward.__get__(self), ("input", "constant"))

    def _stock_constructor(self) -> Any:
        """A stock function's class has its name, without the underscores."""
        if not (self.stock and self.op.call_function):
            return self.stock
        return {name.lower(): each for name, each in vars(torch.nn).items()}.get(self.stock.__name__.replace("_", ""))

    def layouts(self) -> dict[str, list[str]]:
        """Each operand's dimensions in the first profile that has it, by the names of the sizes that they follow."""
        found = {}
        for name in dict.fromkeys(name for operands in self.operands for name in operands):
            seen = [
                (p, each[name].value.shape)
                for p, each in zip(self.profiles, self.operands, strict=True)
                if name in each
            ]
            alike = [(profile, shape) for profile, shape in seen if len(shape) == len(seen[0][1])]
            found[name] = [self._size_name([(p, shape[dim]) for p, shape in alike]) for dim in range(len(seen[0][1]))]
        return found

    def _size_name(self, lengths: Sequence[tuple[Any, int]]) -> str:
        """The multiple of a size that fits the first profile, and most others."""
        first, length = lengths[0]
        fits = {str(length): sum(each == length for _, each in lengths) - 0.5}
        for size in self.op.sizes:
            factor, extra = divmod(length, first.settings[size])
            if factor and extra <= (factor == 1):
                name = f"{factor} × " * (factor > 1) + size + " + 1" * extra
                fits[name] = sum(each == factor * p.settings[size] + extra for p, each in lengths) - factor / 1000
        return max(fits, key=fits.__getitem__)

    def _record(self, call: Callable[..., Any] | None, model: Any, roles: tuple[str, ...]) -> "Signature":
        assert call is not None
        calls, most_calls = [], 0
        for profile, operands in zip(self.profiles, self.operands, strict=True):
            tensors = {name: each.value for name, each in operands.items() if each.role in roles}
            recorder = mock.MagicMock(return_value=mock.MagicMock(__iter__=lambda _: iter([mock.MagicMock()] * 2)))
            with contextlib.suppress(Exception):  # the op goes on to use a result that is none
                call(recorder, profile, **tensors)
            most_calls = max(most_calls, recorder.call_count)
            for args, kwargs in recorder.call_args_list[:1]:
                calls.append(Call({**dict(enumerate(args)), **kwargs}, tensors, profile.settings))
        return Signature(calls, _parameter_names(model), self.op.options, most_calls)


@dataclass(frozen=True)
class Call:
    arguments: Mapping[Any, Any]  # by position or keyword
    tensors: Mapping[str, Tensor]
    settings: Mapping[str, Any]


@dataclass(frozen=True)
class Signature:
    calls: Sequence[Call]
    usual_names: Sequence[str]  # those of stock PyTorch's parameters
    options: Mapping[str, Any]
    most_calls: int  # in one profile

    @cached_property
    def names(self) -> dict[Any, str]:
        """Of each position and keyword; those that are always given come first."""
        keys = dict.fromkeys(key for call in self.calls for key in call.arguments)
        order = sorted(keys, key=lambda key: (self.optional(key), isinstance(key, str)))
        return {key: key if isinstance(key, str) else self._name(key) for key in order}

    def optional(self, key: Any) -> bool:
        return any(key not in call.arguments for call in self.calls)

    def default(self, key: Any) -> object:
        is_tensor = any(isinstance(call.arguments.get(key), Tensor) for call in self.calls)
        return None if is_tensor else self.options.get(key)

    def as_parameters(self) -> str:
        named = self.names.items()
        return ", ".join(f"{name}={self.default(key)!r}" if self.optional(key) else name for key, name in named)

    def as_arguments(self) -> str:
        ordered = sorted(self.names.items(), key=lambda each: isinstance(each[0], str))
        return ", ".join(f"{key}={name}" if isinstance(key, str) else name for key, name in ordered)

    def in_brief(self) -> str:
        """As in (input, eps=, [bias])."""
        always = [name + "=" * isinstance(key, str) for key, name in self.names.items() if not self.optional(key)]
        sometimes = ", ".join(name for key, name in self.names.items() if self.optional(key))
        return f"({', '.join([*always, *[f'[{sometimes}]'] * bool(sometimes)])})"

    def expression(self, values: Sequence[object]) -> str | None:
        """One in the parameters that has these values in the calls."""
        given = [
            {n: call.arguments.get(key, self.default(key)) for key, n in self.names.items()} for call in self.calls
        ]
        for text in self._expressions():
            with contextlib.suppress(Exception):
                got = [eval(text, arguments) for arguments in given]
                if all(map(_same, got, values)):
                    return text
        return None

    def _expressions(self) -> Iterator[str]:
        yield from self.names.values()
        for name in self.names.values():
            yield from (f"{name} is not None", f"len({name})", f"{name}.dim()", f"{name}[-1]")
            yield from (f"{name}.shape[{dim}]" for dim in (-1, 0, -2, 1, -3, 2))

    def _name(self, position: int) -> str:
        if position < len(self.usual_names):
            return self.usual_names[position]
        given = [
            (call.arguments[position], {**call.settings, **call.tensors})
            for call in self.calls
            if position in call.arguments
        ]
        fitting = (name for name in given[0][1] if all(_same(value, known.get(name)) for value, known in given))
        return next(fitting, f"argument_{position + 1}")


def _same(one: object, other: object) -> bool:
    return one is other or (type(one) is type(other) and not isinstance(one, Tensor) and one == other)


def _parameter_names(function: Any) -> list[str]:
    with contextlib.suppress(TypeError, ValueError):  # there is none, or it is a built-in
        return [
            each.name
            for each in inspect.signature(function).parameters.values()
            if each.kind == each.POSITIONAL_OR_KEYWORD
        ]
    return []
