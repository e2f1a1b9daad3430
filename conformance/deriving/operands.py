"""An example's tensors as an op's operands, for any sizes and values."""

import contextlib
import math
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any, Literal

import torch
from torch import Tensor, nn

from conformance.deriving import values
from conformance.deriving.captured import names_in_closure
from conformance.deriving.dimensions import Dimension, is_index, is_offsets
from conformance.deriving.example import BadExampleError, Example, Plain, size_defaults
from conformance.deriving.lengths import Capacity
from conformance.deriving.modules import is_plain, module_of, needs_state_of
from conformance.deriving.state import State, has_same_values, state_of_one, state_of_two
from conformance.deriving.trees import leaves
from conformance.deriving.values import Stress
from conformance.oracle import chance
from conformance.spec.op import Operand, Profile
from conformance.torch_state import seed_generators

_WHOLE = (torch.int32, torch.int64)
_LEAST_SIZE_AS_ARGUMENT = 5  # a smaller number is more likely an axis or a count


class Operands:
    def __init__(self, plain: Plain, kernel: Any) -> None:
        self._plain = plain
        self._failed_build: Exception | None = None
        if isinstance(kernel, type):
            seed_generators(0)  # as for the reference, so that random buffers agree
            try:
                kernel = kernel(*plain.build_with)
            except Exception as error:
                kernel, self._failed_build = None, error
        self._kernel, self._callables = kernel, [plain.reference] + [kernel] * (kernel is not None)
        self.declared_sizes = size_defaults(plain.args) if callable(plain.args) else {}
        self.dimensions: dict[str, Dimension] = {}  # found, where none are declared
        self.lengths: dict[str | int, Capacity] = {}  # by operand, or by the value of a whole number
        self.example = example = self._example_at(self.declared_sizes)
        self._made: dict[tuple[int, ...], Example] = {}  # by declared sizes, for the arguments that are no tensors
        self._outputs = example.operands_under("out", {"out"} & set(plain.kwargs), ())  # they are only written to
        self.declared_in_place = self._outputs | example.operands_under("in_place", plain.in_place, self._callables)
        self.captured: dict[str, list[Tensor]] = {}  # the reference's own leaves, by the operand that stands for them
        self.fills_scores = False  # whether the first free operand may be masked with -inf
        self._ignores_module = False  # the reference does not look up the tensors of the kernel's
        self.state = self._state()
        self._classify(())

    def instance(self) -> Any:
        """The kernel, built if it was a class."""
        if self._failed_build:
            raise self._failed_build
        return self._kernel

    def learn(self, written: Collection[str], captured: Collection[Tensor]) -> None:
        """What a first call of the reference has shown."""
        state, names = self.state, names_in_closure(self._plain.reference) if captured else {}
        for leaf in filter(is_plain, captured):
            if (name := self.standing_for(leaf)) is None:
                name = names.get(leaf, "")
                name = name if name and name not in self.given else f"captured[{len(self.captured)}]"
                state.operands[name] = nn.Parameter(leaf.detach())
                state.keep_dtype.add(name)
            state.fixed.add(name)
            self.captured.setdefault(name, []).append(leaf)
        for name, each in state.operands.items() if self._ignores_module else ():
            if each.requires_grad and name not in self.captured:
                state.operands[name] = nn.Parameter(each.detach(), requires_grad=False)
                state.unjudged.append(name)
        self._classify(written)

    def standing_for(self, leaf: Tensor) -> str | None:
        """The operand that takes a captured tensor's gradient. Captured tensors with equal values share one."""
        held = self.state.operands
        fixed = [name for name in held if name in self.state.fixed and held[name].requires_grad]
        same = [name for name in held if held[name] is leaf]
        equal = (name for name in fixed if has_same_values(held[name], leaf))
        return self.state.gradient_from.get(leaf) or next(iter(same), None) or next(equal, None)

    def _state(self) -> State:
        example, reference, kernel = self.example, self._plain.reference, self._kernel
        theirs, ours = module_of(reference), module_of(kernel)

        def name_of(path: str) -> str:
            return f"self.{path}" if path in example.tensors else path

        if theirs is not None and ours is not None:
            return state_of_two(theirs, ours, name_of)
        if (module := ours if theirs is None else theirs) is None:
            return State()
        state, function = state_of_one(module, name_of), reference if theirs is None else kernel

        def call() -> None:
            example.call(
                function, example.arguments_with({n: t.detach().clone() for n, t in example.tensors.items()}, {})
            )

        if state.operands and function is not None and not needs_state_of(module, call):
            self._ignores_module, state.fixed = theirs is None, set(state.operands)
            state.keep_dtype = set() if theirs is None else set(state.operands)
        return state

    def _classify(self, written_by_reference: Collection[str]) -> None:
        example, plain = self.example, self._plain
        self._held = self.state.operands
        self.given = {**example.tensors, **self._held}
        floats = _floats_among(self.given)
        self.float8 = {name for name, each in floats.items() if is_float8(each)}
        first = next(each for name, each in sorted(floats.items(), key=lambda item: item[0] in example.in_modules))
        self.device = next((each.device for each in self.given.values() if not each.is_cpu), first.device)
        # Such as lengths, which a kernel wants on the CPU.
        self.on_host = {name for name, each in example.tensors.items() if each.is_cpu and self.device.type != "cpu"}
        # Such as a scale or a table in fp32, beside half or float8 inputs.
        wider = {n for n, t in floats.items() if t.itemsize > first.itemsize and not t.requires_grad}
        self.keep_dtype = self.float8 | wider | (self.state.keep_dtype & floats.keys())

        written = {*self.declared_in_place, *written_by_reference}
        self.in_place = [name for name in example.tensors if name in written]
        lengths = {length for each in example.tensors.values() for length in each.shape}
        self.fixed = example.operands_under("fixed", plain.fixed, self._callables) | self.state.fixed
        self.fixed |= {name for name, each in example.tensors.items() if is_offsets(each, lengths)}
        self.fixed |= {name for name in example.in_modules if not self.given[name].requires_grad}
        self.weights = {
            *self._held,
            *example.in_modules,
            *(n for n, t in floats.items() if _is_weight(t, first) and n not in {*written, *self.float8}),
        }
        self._kinds = {
            name: "levels" if name in self.float8 else values.kind_of(each.detach())
            for name, each in example.tensors.items()
        }
        spared = self.fixed | self.weights | self._outputs
        self.free = [n for n, kind in self._kinds.items() if kind in ("free", "log_probabilities") and n not in spared]
        self.probabilities = [n for n, kind in self._kinds.items() if kind == "probabilities" and n not in spared]
        self._indices = [name for name, each in example.tensors.items() if is_index(each) and name not in self.fixed]
        self.unstructured = [*self.free, *(n for n in self.given if n in self.weights and self._may_vary(n))]
        self.masks = [
            n for n, t in example.tensors.items() if n not in self.fixed | self.float8 and values.is_mask(t.detach())
        ]

    @property
    def resizable(self) -> dict[str, Tensor]:
        return {name: each for name, each in self.example.tensors.items() if name not in self.example.in_modules}

    def declared_leading_sizes(self) -> dict[str, int]:
        """Those that are not just the width of its matrices."""
        leading = {
            length
            for each in self.resizable.values()
            for length in each.shape[: max(1, each.dim() - 1)]
            if each.dim() > 1
        }
        widths = {each.shape[-1] for each in self.resizable.values() if each.dim() > 1}
        return {
            name: length for name, length in self.declared_sizes.items() if length in leading or length not in widths
        }

    def may_be_lengths(self) -> dict[str | int, int]:
        """Each integer operand and whole number that may be a length, with its largest value."""
        tensors = {n: t for n, t in self.resizable.items() if t.dtype in _WHOLE and t.numel()}
        found: dict[str | int, int] = {
            name: int(each.max()) for name, each in tensors.items() if name not in self.fixed
        }
        taken = {length for each in self.resizable.values() for length in each.shape}
        return found | {
            each: each for each in self._whole_numbers() if each >= _LEAST_SIZE_AS_ARGUMENT and each not in taken
        }

    def outside_domain(self, tensors: Mapping[str, Tensor]) -> dict[str, str]:
        """Each argument that has left a range which its example keeps to, with that range in words."""
        left = {name: values.range_left(self.given[name].detach(), tensors[name]) for name in self.free}
        return {self.example.argument_with(name): words for name, words in left.items() if words}

    def _whole_numbers(self) -> list[int]:
        return [each for each in leaves(dict(self.example.arguments), "").values() if type(each) is int]

    def other_values(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """For another call. The rows change places, which keeps what structure they have."""
        moved = [*self.free, *self._indices * self._plain.stress]
        other = {name: tensors[name].flip(0) for name in moved if tensors[name].dim()}
        scaled = [name for name in self.unstructured if self._kinds.get(name) != "log_probabilities"]
        return other | {name: other.get(name, tensors[name]) * 0.75 for name in scaled}

    def batched(self) -> list[str]:
        """None where a whole number among the arguments may follow their length."""
        tensors = {name: each for name, each in self.resizable.items() if each.dim()}
        rows = len(next(iter(tensors.values()), ()))
        if not rows or any(each > 0 and each % rows == 0 for each in self._whole_numbers()):
            return []
        lacking = self.weights - {name for name, each in tensors.items() if each.shape[1:] and len(each) == rows}
        return [name for name, each in tensors.items() if len(each) == rows and name not in lacking]

    def mask_sizes(self) -> list[str]:
        """The sizes along which a mask can fill whole blocks."""
        names = [*self.masks, *self.free[: self.fills_scores]]
        last = {(name, self.given[name].dim() - 1) for name in names}
        found = [size for size, each in self.dimensions.items() if last & each.axes.keys()]
        for size, length in self.declared_sizes.items() if names else ():
            with contextlib.suppress(BadExampleError):
                longer = self._example_at(self.declared_sizes | {size: 2 * length}).tensors
                found += [size] * any(longer[name].shape[-1:] != self.given[name].shape[-1:] for name in names)
        return found

    def _may_vary(self, weight: str) -> bool:
        given = self.given[weight]
        is_argument = self._plain.stress and self._kinds.get(weight) == "free"
        is_learned = given.requires_grad or isinstance(given, nn.Parameter)
        return given.is_floating_point() and weight not in self.fixed and (is_learned or is_argument)

    def draw(self, p: Profile) -> dict[str, Operand]:
        """Without stress, and at its own sizes, this is the example as it was given."""
        example = self.example
        if self.declared_sizes:
            seed_generators(torch.initial_seed(), [self.device])
            example = self._example_at({name: p.settings[name] for name in self.declared_sizes})
            self._made[tuple(p.settings[name] for name in self.declared_sizes)] = example.without_values()
        drawn, where = {}, torch.device(p.drawn_on)
        for name, given in {**example.tensors, **self._held}.items():
            tensor = given.detach()
            if name in self.float8:
                tensor = tensor.to(where).float()
            if name in self._outputs or (name in self.in_place and not tensor.isfinite().all()):
                tensor = chance.drawn(torch.rand, tensor.shape, where).to(
                    tensor.dtype
                )  # it may never have been written to
            if name in example.tensors:
                tensor = self._resized(name, tensor, p.settings, is_part=not p.stress)
            tensor = tensor.to(where)
            if p.stress and name not in self.fixed:
                tensor = self._stressed(name, tensor, p.stress)
            drawn[name] = Operand(tensor, _role(given, name in self._held), "B" if name in self.weights else "A")
        if p.stress and p.stress.masked and self.fills_scores and self.free and self.free[0] not in self.masks:
            labels = [
                drawn[name].value for name in drawn if name in example.tensors and drawn[name].value.dtype in _WHOLE
            ]
            scores = drawn[name := self.free[0]]
            drawn[name] = replace(
                scores, value=values.normalised(values.masked(scores.value, -math.inf, labels), self._kinds[name])
            )
        return drawn

    def arguments_at(self, p: Profile) -> tuple[Example, dict[int, int]]:
        """With the whole numbers among them that follow the dimension whose length they were."""
        numbers: dict[int, int] = {}
        for name, dimension in reversed(self.dimensions.items()):
            for factor in set(dimension.axes.values()):
                if dimension.length * factor >= _LEAST_SIZE_AS_ARGUMENT:
                    numbers.setdefault(dimension.length * factor, p.settings[name] * factor)
        for number, capacity in self.lengths.items():
            if isinstance(number, int):
                numbers.setdefault(number, min(number, capacity.at(p.settings)))
        return self._made.get(tuple(p.settings[name] for name in self.declared_sizes), self.example), numbers

    def device_of(self, tensors: Mapping[str, Tensor]) -> torch.device:
        return next(each.device for name, each in tensors.items() if name not in self.on_host)

    def index_sizes(self) -> list[str] | None:
        """The sizes that tensors of indices have, if there are such tensors."""
        found = [size for size, each in self.dimensions.items() if any(name in self._indices for name, _ in each.axes)]
        return found if self._indices else None

    def _example_at(self, sizes: Mapping[str, int]) -> Example:
        args = self._plain.args
        try:
            made = args(**sizes) if callable(args) else args
        except Exception as error:
            raise BadExampleError(
                f"the function that makes the arguments raised {type(error).__name__}: {error}"
            ) from error
        return Example.of(made, self._plain.kwargs, self._callables)

    def _resized(self, name: str, tensor: Tensor, sizes: Mapping[str, int], *, is_part: bool) -> Tensor:
        """A part of the example keeps its values."""
        shape = list(tensor.shape)
        for size, dimension in self.dimensions.items():
            for (owner, dim), factor in dimension.axes.items():
                if owner == name:
                    shape[dim] = sizes[size] * factor
        if shape != list(tensor.shape):
            kind = self._kinds[name]
            tensor = (
                values.tiled(tensor, shape)
                if name in self.fixed or (is_part and all(map(int.__le__, shape, tensor.shape)))
                else values.normalised(values.resampled(tensor, shape, kind), kind)
            )
        if name in self.lengths:
            return self.lengths[name].scaled(tensor, sizes)
        for size, dimension in self.dimensions.items():
            if name in dimension.indexed_by and sizes[size] != dimension.length:
                if is_part and sizes[size] < dimension.length:
                    tensor = values.folded(tensor, sizes[size])
                else:
                    tensor = values.spread_indices(tensor, dimension.length, sizes[size])
        return tensor

    def _stressed(self, name: str, tensor: Tensor, stress: Stress) -> Tensor:
        if stress.masked and name in self.masks:
            return values.normalised(values.masked(tensor, self.given[name].min().item()), self._kinds[name])
        if stress.impossible and name in self.probabilities:
            return values.with_impossible_classes(tensor)
        if stress.swings and name in self.unstructured:
            swung = values.swung(tensor, changes_sign=name in self.free[:1])
            return values.normalised(swung, self._kinds.get(name, "free"))
        if name in (self.free[:1] if stress.first_only else self.free):
            if stress.opposed and stress.mean and name != self.free[0]:
                stress = replace(stress, mean=-stress.mean)
            return values.normalised(values.stressed(tensor, stress), self._kinds[name])
        if name in self._indices and stress.repeated:
            return values.repeated(tensor)
        is_learned = name in self.weights and (self.given[name].requires_grad or name not in self._held)
        return values.varied(tensor) if is_learned and tensor.is_floating_point() else tensor


def _floats_among(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    for name, each in tensors.items():
        too_narrow = is_float8(each) and (each.requires_grad or "float8" not in str(each.dtype))
        if too_narrow or each.layout != torch.strided or each.is_meta or (each.is_complex() and each.requires_grad):
            raise BadExampleError(
                f"{name} is a {each.layout} tensor of {each.dtype} on {each.device}, which cannot be judged"
            )
    if not (floats := {name: each for name, each in tensors.items() if each.is_floating_point()}):
        raise BadExampleError("there is no floating-point tensor among the arguments or the parameters")
    return floats


def is_float8(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.itemsize == 1


def _is_weight(tensor: Tensor, first: Tensor) -> bool:
    """One that is declared so, has another dtype than the first input, or lacks that input's batch dimension."""
    if isinstance(tensor, nn.Parameter) or (tensor.dtype != first.dtype and tensor.requires_grad):
        return True
    is_batched = tensor.shape[:1] == first.shape[:1] and (
        tensor.dim() != 1 or first.dim() == 1 or len(tensor) != first.shape[-1]
    )
    return tensor is not first and not is_batched


def _role(tensor: Tensor, is_state: bool) -> Literal["input", "parameter", "buffer", "constant"]:
    if isinstance(tensor, nn.Parameter) and tensor.requires_grad:
        return "parameter"
    return "buffer" if is_state else "input" if tensor.requires_grad else "constant"
