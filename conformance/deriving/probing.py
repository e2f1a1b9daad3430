"""What an example's integers and options mean, found by running its reference on others."""

import contextlib
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from conformance.deriving.arguments import count_of, kernel_defaults, sentinels
from conformance.deriving.integers import Indices, chance_of_no_repeat, with_largest_as
from conformance.deriving.invented import Invented, Shape, is_named_a_mask, shapes_taken, tensors_of
from conformance.deriving.lengths import Capacity, find_capacity
from conformance.deriving.levels import floats_at
from conformance.deriving.operands import Operands
from conformance.deriving.work import first_problem
from conformance.oracle.operators import COMPARISONS, EQUALITIES, Traits, traits_of
from conformance.oracle.place import Place
from conformance.oracle.problem import Problem
from conformance.oracle.reference import Key, evaluate_widened
from conformance.oracle.rounding import takes_any_dtype
from conformance.oracle.widening import Wide, Widening
from conformance.spec.op import Op
from conformance.spec.precision import Precision

IGNORED_LABEL = -100
_BY_CHANCE, _LOOSE_FIT = 0.5, 8
_NEARLY_ZERO, _SAMPLE = 1e-3, 16
_ALWAYS_AFFORDABLE = 2**18  # elements


class _Signs(Widening):
    """Notes whether a comparison tells one negative value from all indices."""

    def __init__(self, value: int) -> None:
        super().__init__(torch.float32)
        self._value, self.is_asked_for = value, False

    def on_integers(self, operator: Any, traits: Traits, args: list[Any], kwargs: dict[str, Any], result: Any) -> None:
        limit = {"ge": 0, "lt": 0, "gt": -1, "le": -1, "eq": self._value, "ne": self._value}.get(traits.name)
        if limit is not None and type(args[1]) is int and args[1] == limit:
            self.is_asked_for |= bool((args[0] == self._value).any())


class _Shapes(Widening):
    """Notes those of the floats that are made, in order."""

    def __init__(self) -> None:
        super().__init__(torch.float32)
        self.made: dict[Shape, None] = {}

    def leaving(self, traits: Traits, result: Wide, operands: Sequence[Wide], *, is_statistic: bool) -> None:
        self.made[(*result.shape,)] = None


class _Bounded(Widening):
    """Stops before it broadcasts to more elements, as a tensor of the wrong shape may make it do by gigabytes."""

    def __init__(self, most: int) -> None:
        super().__init__(torch.float64)
        self._most = most

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        shapes = {each.shape for each in args if isinstance(each, Tensor)} if traits_of(operator).pointwise else ()
        if len(shapes) > 1 and math.prod(torch.broadcast_shapes(*shapes)) > self._most:
            raise MemoryError
        return super().__torch_dispatch__(operator, types, args, kwargs)


class _Cases(Widening):
    """Notes the tensors that are compared with a number, or with what is nearly 0."""

    def __init__(self) -> None:
        super().__init__(torch.float64)
        self.sought: list[tuple[Tensor, float]] = []

    def run(self, operator: Any, traits: Traits, args: list[Any], kwargs: dict[str, Any], live: bool) -> Any:
        value = args[1] if args[1:] and type(args[1]) in (int, float) else math.nan
        if traits.name in COMPARISONS and abs(value) <= _NEARLY_ZERO:
            self.sought.append((args[0].flatten()[:_SAMPLE].clone(), 0.0))
        elif traits.name in EQUALITIES and not math.isnan(value):
            self.sought.append((args[0].flatten()[:_SAMPLE].clone(), float(value)))
        return operator(*args, **kwargs)


class _Unreadable:
    def __bool__(self) -> bool:
        raise TypeError


class Probe:
    def __init__(self, op: Op, operands: Operands, place: Place, base: Mapping[str, Any] = {}) -> None:
        self._op, self._operands, self._place, self._base = op, operands, place, {**op.few_rows, **base}

    def effect(self, settings: Mapping[str, Any] = {}, /, **tensors: Tensor) -> tuple[bool, float] | None:
        """Whether the results or their layout change, and by what factor their cost does. None if it is refused."""
        if (outcome := self._outcome(settings, tensors)) is None:
            return None
        (values, mode), (_, before, first) = outcome, self._first
        is_relaid = bool(settings) and any(
            values[key].stride() != before[key].stride() for key in values.keys() & before.keys()
        )
        return is_relaid or not _are_all_same(values, before), mode.work / max(first.work, 1)

    def _outcome(
        self, settings: Mapping[str, Any], tensors: Mapping[str, Tensor], mode: Widening | None = None
    ) -> tuple[Mapping[Key, Tensor], Widening] | None:
        """None if the reference raises, or newly draws random numbers or gives NaN."""
        try:
            problem = self._problem(settings) if settings else self._first[0]
            values, mode = self._run(problem.with_values(tensors), mode)
        except Exception:
            return None
        _, before, first = self._first
        return None if (mode.draws and not first.draws) or _has_nan(values) > _has_nan(before) else (values, mode)

    def ignored_arguments(self) -> list[str]:
        """Whatever the switches are set to. Zeros may stand for what is to be ignored, such as a stale state."""
        operands, tensors = self._operands, self._first[0].tensors

        def is_ignored(name: str) -> bool:
            if operands.is_whole(name):
                near = (tensors[name] - 1).clamp(min=0) if tensors[name].max() > 0 else tensors[name] + 1
                others = near, torch.zeros_like(near), tensors[name].flip(-1)
                return all(self._is_ignored(name, each) for each in others) and not self._sentinel_in(name)
            if not (tensors[name].is_floating_point() and tensors[name].float().any() and self.ignores(name)):
                return False
            spoilt = {name: torch.full_like(tensors[name], torch.nan)}
            return all(self._outcome(each, spoilt) or not self._outcome(each, {}) for each in self._switch_settings())

        names = [name for name in operands.resizable if name not in operands.in_place and tensors[name].numel()]
        return list(filter(is_ignored, names)) if len(operands.given) > 1 else []

    def has_the_same_results(self, settings: Mapping[str, Any]) -> bool:
        """By their names, among which are those of the arguments that it writes to."""
        return (outcome := self._outcome(settings, {})) is not None and outcome[0].keys() == self._first[1].keys()

    def tells_apart(self, one: Mapping[str, Any], other: Mapping[str, Any]) -> bool:
        """Whether it takes the first settings, and gives what it does not give under the others."""
        first, second = self._outcome(one, {}), self._outcome(other, {})
        return first is not None and not (second and _are_all_same(first[0], second[0]))

    def cases_in(self, name: str) -> list[float]:
        """The values that it looks for in that tensor, as for a temperature of 0, and that the example lacks."""
        first, _, mode = self._first
        own = first.tensors[name].double()
        sought = (value for tensor, value in mode.sought if tensor.numel() and torch.isin(tensor, own).all())
        return [each for each in dict.fromkeys(sought) if not (own == each).any()]

    def reads(self, switch: str) -> bool:
        """Whether it asks about that boolean, which may then matter on other inputs than the example."""
        unreadable = {f"{switch}.option": _Unreadable()}
        return any(self.effect(each) and not self.effect(each | unreadable) for each in self._switch_settings())

    def _switch_settings(self) -> list[dict[str, Any]]:
        """The example's, and each boolean flipped in turn."""
        return [{}, *({f"{name}.option": not it} for name, it in self._operands.options.items() if type(it) is bool)]

    def only_broadcasts(self, size: str) -> bool:
        """Whether it takes a length of 1 but not of 2, as where a slice of a table that is too short is expanded."""
        own = self._base.get(size, self._op.sizes[size])
        if own <= 2 or self.effect({size: 2}) or not self.effect({size: 1}):
            return False
        return any(self.effect({size: each}) for each in (own - 1, own + 1))  # or else it takes divisors, as of heads

    def tensors_for(self, name: str) -> list[Invented]:
        """For an argument which is None: those that change the results, but not the shape of the first."""
        (first, before, _), is_a_mask = self._first, is_named_a_mask(name)
        evaluate_widened(first, mode := _Shapes(), Precision())
        given = [(*each.shape,) for each in (*first.tensors.values(), *before.values())]
        most = max(_ALWAYS_AFFORDABLE, *map(math.prod, (*given, *mode.made)))

        def changes(tensor: Invented) -> bool:
            if math.prod(tensor.shape) > most:
                return False
            after, _ = self._outcome(tensor.settings(name), {}, _Bounded(most)) or (before, None)
            keeps_its_shape = next(iter(after.values())).shape == next(iter(before.values())).shape
            return keeps_its_shape and not _are_all_same(after, before)

        kinds = ("prefix", "suffix") if is_a_mask else ("positive",)
        shapes = shapes_taken(given, mode.made, lambda shape: any(changes(Invented(shape, it)) for it in kinds))
        tensors = [*filter(changes, tensors_of(name, shapes))]
        if is_a_mask or not tensors:
            return tensors
        # If a small change does not show, it stands for lengths, indices or flags, of which nothing is known.
        probe = Probe(self._op, self._operands, self._place, Invented(shapes[0], "positive").settings(name))
        return [] if probe._is_ignored(name, 1.01 * probe._first[0].tensors[name]) else tensors

    def ignored_buffers(self) -> list[str]:
        """They may restate the others, for the kernel's sake."""
        buffers = [name for name in self._operands.buffers if name not in self._operands.fixed]
        return [name for name in buffers if self.ignores(name)]

    def ignores(self, name: str) -> bool:
        return self._is_ignored(name, 2 * self._first[0].tensors[name].float() + 1)

    def has_unread_nan(self, name: str) -> bool:
        """As a cache from `torch.empty` may."""
        given = self._operands.given[name]
        if not (given.is_floating_point() and given.itemsize > 1 and given.isnan().any() and given.isfinite().any()):
            return False
        tensor = self._first[0].tensors[name]
        return self._is_ignored(name, tensor.masked_fill(tensor.isnan(), 3))

    def is_a_score(self, name: str) -> bool:
        """Whether it only gives weights, such as a bias or a log-sum-exp does, so that it may be -inf."""
        first, before, mode = self._first
        if not mode.scored or name not in self._operands.resizable or name == self._operands.scores:
            return False
        holes = {name: (t := first.tensors[name]).masked_fill(t == t.max(), -torch.inf)}
        if not (outcome := self._outcome({}, holes)) or _are_all_same(after := outcome[0], before):
            return False
        return all(torch.equal(after[key].isfinite(), before[key].isfinite()) for key in before)

    def takes_holes_in_all(self, names: Iterable[str]) -> bool:
        """Where they meet, nothing is left to weigh."""
        tensors = self._first[0].tensors
        return self.effect({}, **{n: torch.full_like(tensors[n], -torch.inf) for n in names}) is not None

    def takes_rows_of_nothing(self, name: str) -> bool:
        """As a log-sum-exp does, and a softmax does not."""
        return self.effect({}, **{name: floats_at(self._first[0].tensors[name], "void")}) is not None

    def counts_from_the_end(self, name: str, dim: int) -> bool:
        """Whether a shorter tensor stands for the end of the whole, as the queries of a model with a cache do."""
        first, before, _ = self._first
        kept = first.tensors[name].shape[dim] // 2

        def gives(start: int) -> bool:
            part = self._run(first.with_values({name: first.tensors[name].narrow(dim, start, kept)}))[0]
            cuts = ((key, at) for key in before for at in range(before[key].dim()) if part[key].shape[at] == kept)
            shorter = [(key, at) for key, at in cuts if before[key].shape[at] > kept]
            return any(_are_same(part[key], before[key].narrow(at, start, kept)) for key, at in shorter)

        with contextlib.suppress(Exception):
            return gives(first.tensors[name].shape[dim] - kept) and not gives(0)
        return False

    def indices(self, name: str, *, turns_angles: bool) -> Indices:
        found, first = self._operands.indices[name], self._first[0]
        tensor, shapes = first.tensors[name], {name: each.shape for name, each in first.tensors.items()}
        found = found.probed(name, tensor, shapes, lambda other: self.effect({}, **{name: other}) is not None)
        limit, used = found.limit(shapes) or 0, tensor[tensor >= 0]
        if found.is_distinct and chance_of_no_repeat(len(used), limit) > _BY_CHANCE and self._accumulates():
            found = replace(found, is_distinct=False)
        if not found.is_bounded and (count_of(self._operands, name) or _LOOSE_FIT * (tensor.max() + 1) < limit):
            found = replace(found, into=(), roomy={})  # they would follow an axis that they have nothing to do with
        if turns_angles and not found.is_bounded:
            far, further = ({name: torch.full_like(tensor, 2**12 + step)} for step in range(2))
            with_each = [self.effect({}, **each) and self._run(first.with_values(each))[0] for each in (far, further)]
            if all(with_each) and not all(map(_are_same, *(each.values() for each in with_each if each))):
                found = Indices(roomy={}, are_positions=True)
        if (least := int(self._operands.given[name].min())) < 0:
            fills = (tensor.where(tensor >= 0, each) for each in (0, tensor.max()))
            is_padding = not (tensor < 0).any() or all(self._is_ignored(name, each) for each in fills)
            return replace(found, has_padding=is_padding, sentinel=None if is_padding else least)
        declared = sentinels(self._operands).values() if len(self._operands.indices) == 1 else ()
        sentinel = next(iter(declared), None) or self._sentinel_in(name)
        if sentinel is None and found.is_bounded and self._skips_minus_one(name, found.limit(shapes) or 0):
            sentinel = -1
        # PyTorch's losses ignore it unasked, so it is in the contract only if the kernel says so.
        if sentinel is None and IGNORED_LABEL in kernel_defaults(self._operands).values() and self.ignores_labels(name):
            sentinel = IGNORED_LABEL
        return replace(found, sentinel=sentinel)

    def ignores_labels(self, name: str) -> bool:
        """Whether it takes -100 there but not -99, as an index from the end would."""
        marked = (with_largest_as(self._first[0].tensors[name], IGNORED_LABEL + step) for step in range(2))
        return [self.effect({}, **{name: each}) is not None for each in marked] == [True, False]

    def _sentinel_in(self, name: str) -> int | None:
        """A negative index that the reference asks for by name, or as any that is below 0."""
        first = self._first[0]
        for value in (-1, -100):
            marked = with_largest_as(first.tensors[name], value)
            with contextlib.suppress(Exception):
                problem = first.with_values({name: marked})
                evaluate_widened(problem, mode := _Signs(value), Precision())
                if mode.is_asked_for:
                    return value
        return None

    def _skips_minus_one(self, name: str, limit: int) -> bool:
        """Where Python's own `if` asks for it. It is then no index from the end, and -2 is either that or the same."""

        def results(value: int) -> Mapping[Key, Tensor]:
            return (self._outcome({}, {name: with_largest_as(self._first[0].tensors[name], value)}) or [{}])[0]

        if not (marked := results(-1)) or _are_all_same(marked, results(limit - 1)):
            return False
        is_like_zero = _are_all_same(marked, results(0))  # as a length or a clamped index is
        return not is_like_zero and any(_are_all_same(results(-2), each) for each in (marked, results(limit - 2)))

    def capacity(self, length: str | int, longest: int) -> Capacity | None:
        op, operands = self._op, self._operands

        def is_spare(size: str) -> bool:
            """It counts the lengths, or is looked up through another tensor, so it is not what they measure."""
            axes = operands.dimensions[size].axes if size in operands.dimensions else {}
            looked_up = {span[:2] for name, each in operands.indices.items() if name != length for span in each.into}
            return any(axis[0] == length or axis in looked_up for axis in axes)

        spare = {size: rows for size, rows in op.few_rows.items() if is_spare(size)}

        def run(value: int | None, sizes: Mapping[str, int], mode: Widening) -> None:
            problem = first_problem(op, {**spare, **sizes}, Precision(), self._place)
            if value and isinstance(length, str):
                problem = problem.with_values({length: torch.full_like(problem.tensors[length], value)})
            operands.lengths = {length: Capacity(value, {})} if value and isinstance(length, int) else {}
            evaluate_widened(problem, mode, Precision())

        return find_capacity(longest, {name: each for name, each in op.sizes.items() if name not in spare}, run)

    def _accumulates(self) -> bool:
        """Whether it only adds to the tensors that it writes to, so that several indices may name one place."""
        (first, before, _), in_place = self._first, self._operands.in_place
        raised = {name: first.tensors[name] + 1 for name in in_place if takes_any_dtype(first.tensors[name])}
        if not (raised and (outcome := self._outcome({}, raised))):
            return False
        after = outcome[0]
        return any((after[key].double() - before[key].double() - 1).abs().lt(0.01).all() for key in before)

    def _is_ignored(self, name: str, other: Tensor) -> bool:
        return (found := self.effect({}, **{name: other})) is not None and not found[0]

    @cached_property
    def _first(self) -> tuple[Problem, Mapping[Key, Tensor], _Cases]:
        return (problem := self._problem({})), self._run(problem, mode := _Cases())[0], mode

    def _problem(self, settings: Mapping[str, Any]) -> Problem:
        in_fp32 = replace(self._op, own_dtypes={})  # type: ignore[call-arg]
        return first_problem(in_fp32, {**self._base, **settings}, Precision(), self._place)

    def _run(self, problem: Problem, mode: Widening | None = None) -> tuple[Mapping[Key, Tensor], Widening]:
        mode = mode or Widening(torch.float64)
        return evaluate_widened(problem, mode, Precision()).values, mode


def _has_nan(values: Mapping[Key, Tensor]) -> bool:
    return any(each.isnan().any() for each in values.values())


def _are_all_same(one: Mapping[Key, Tensor], other: Mapping[Key, Tensor]) -> bool:
    return one.keys() == other.keys() and all(_are_same(one[key], other[key]) for key in other)


def _are_same(one: Tensor, other: Tensor) -> bool:
    """But for the order of their sums."""
    return one.shape == other.shape and torch.allclose(one.double(), other.double(), 1e-9, 1e-12, equal_nan=True)
