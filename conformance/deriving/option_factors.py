"""A factor for each option that may change, and the reason for each that may not."""

import enum
import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import torch

from conformance.deriving.arguments import kernel_defaults, least_count, optional_tensors, sentinels
from conformance.deriving.example import BadExampleError, signature_of
from conformance.deriving.invented import invented_levels
from conformance.deriving.operands import Operands
from conformance.deriving.options import (
    MOST_CASES,
    candidates,
    counts_splits,
    follows_a_shape,
    is_a_tile,
    keeps_its_side,
    may_size_groups,
)
from conformance.deriving.probing import Probe
from conformance.errors import unknown
from conformance.spec.op import Op
from conformance.spec.space import Factor, Found, Level

_MOST_PER_WORD = 8  # packed codes
_LEAST_GROUP = 32
_MOST_COST = 30  # times the example's work
_TUNED_BLOCKS, _SPLITS = (16, 32, 64, 128, 256), (2, 16, 1, 3, 8)
_FAR = (1031, 4099)  # past the whole numbers that bf16 and fp16 hold


def check_choices(choices: Mapping[str, Sequence[Any]], sizes: Mapping[str, int], operands: Operands) -> None:
    for name, given in choices.items():
        if name not in (known := [*operands.options, *operands.keywords, *sizes]):
            raise BadExampleError(f"choices: {unknown('option or dimension', name, dict.fromkeys(known))}")
        if not isinstance(given, list | tuple | range) or not given:
            raise BadExampleError(f"choices: {name} needs a list of one value or more; got {given!r}")
        if name in chosen_sizes(choices, sizes, operands) and not all(type(it) is int and it > 0 for it in given):
            raise BadExampleError(f"choices: the lengths of {name} must be positive whole numbers; got {given!r}")


def chosen_sizes(choices: Mapping[str, Any], sizes: Mapping[str, int], operands: Operands) -> list[str]:
    return [name for name in sizes if name in choices and (operands.declared_sizes or name not in operands.options)]


def option_factors(
    op: Op, operands: Operands, probe: Probe, choices: Mapping[str, Sequence[Any]], as_given: bool
) -> Found:
    yield from _options(op, operands, probe, choices, as_given)
    yield from _options_of_the_kernel(operands, choices)
    yield from _omissions(operands, probe)


def _options(op: Op, operands: Operands, probe: Probe, choices: Mapping[str, Sequence[Any]], as_given: bool) -> Found:
    sizes = chosen_sizes(choices, op.sizes, operands)
    for name, value in (operands.options | {n: ... for n in choices if n not in (*operands.options, *sizes)}).items():
        found: Factor | str
        if name in choices and name not in sizes:
            others = [_level(name, each) for each in choices[name] if each is not value and each != value]
            yield Factor(name, "option", others, is_asked_for=True)
            yield from [(name, f"choices holds it at {choices[name][0]!r}")] * (len(choices[name]) == 1)
            continue
        is_a_length = type(value) is int and operands.follows_a_size(name, value)
        if name in op.sizes or name in operands.bounds or (is_a_length and name in operands.example.arguments):
            continue
        # A default stays while the dimension of that length changes, so the two are equal by chance.
        is_by_chance = is_a_length or (name in operands.own_sizes and is_a_tile(name, value))
        if may_size_groups(name, value, operands.shapes) and (
            regrouped := [*_other_groups(name, value, operands, probe)]
        ):
            found = Factor(name, "option", regrouped)
        elif name in sentinels(operands) or (not is_by_chance and follows_a_shape(name, value, operands.shapes)):
            found = "it seems to describe a tensor"
        elif operands.holds_option(value):
            found = f"{' and '.join(operands.restating)} may have to agree with it"
        elif operands.unchecked and type(value) is int:
            found = "an operator that runs as it is may not check it"
        else:
            found = _factor(name, value, operands, probe)
        if (
            value is None
            and isinstance(found, str)
            and name not in operands.given
            and (tensors := probe.tensors_for(name))
        ):
            learns = any(each.requires_grad for each in operands.given.values())
            has_halves = not as_given or any(each.itemsize == 2 for each in operands.given.values())
            found = Factor(name, "invented", [*invented_levels(name, tensors, has_halves=has_halves, learns=learns)])
            yield name, "it was a tensor only at the example's sizes; give one in the example"
        yield (
            found
            if isinstance(found, Factor)
            else (name, f"it is always {value!r}, since {found}; list others in choices")
        )


def _options_of_the_kernel(operands: Operands, choices: Collection[str]) -> Found:
    for name, value in kernel_defaults(operands).items():
        if name not in operands.kernel_only or name in choices or value is None:
            continue
        if counts_splits(name, value):
            yield _splits(name, value)
        else:
            yield name, f"it is always {value!r}, since only the kernel has it; list others in choices"


def _other_groups(name: str, size: Any, operands: Operands, probe: Probe) -> Iterator[Level]:
    """A quantiser's groups of half, twice and a quarter of the size, with as many more or fewer scales."""
    axes = [
        (owner, dim, n)
        for owner, t in operands.resizable.items()
        for dim, n in enumerate(t.shape)
        if dim or t.dim() == 2
    ]
    counts = sorted({n for *_, n in axes if n * size <= _MOST_PER_WORD * max(each[2] for each in axes)})
    others = [size // 2, size * 2, *[size // 4] * (size >= 4 * _LEAST_GROUP)]
    for other in others if not (operands.declared_sizes or operands.fixed) else ():
        for count, along in itertools.product((each for each in counts if each * size % other == 0), (1, 0, None)):
            chosen = (f"{owner}.shape[{dim}].times" for owner, dim, n in axes if n == count and along in (dim, None))
            if not (scales := dict.fromkeys(chosen, size / other)):
                continue
            if probe.effect(settings := {f"{name}.option": other, **scales}):
                yield Level(name, str(other), f"{name} is {other}", settings, is_a_guess=True)
                break


def _omissions(operands: Operands, probe: Probe) -> Found:
    for name in (optional := optional_tensors(operands)):
        effect = probe.effect({f"{name}.option": None})
        # Without their integers, the other arguments often mean something else.
        if effect and not (effect[0] and (operands.is_whole(name) or name in operands.unvaried)):
            # Several may only be left out together, as the scales of keys and of values are.
            yield Factor(name, "option", [_level(name, None, is_a_guess=len(optional) > 1)])


def _factor(name: str, value: Any, operands: Operands, probe: Probe) -> Factor | str:
    """Or why it is held still."""
    cases, words = _cases(name, value, operands, probe)
    # A wrapper that hands it on unseen may not be written for other results, or for another dtype.
    is_unseen = name not in {*operands.example.arguments, *signature_of(operands.callables[-1])}
    usual, least, key = [*candidates(name, value)], least_count(operands, value), f"{name}.option"
    effects: dict[Any, tuple[bool, float]] = {}

    def effect_of(other: Any) -> tuple[bool, float] | None:
        if other == value or (least and other < least) or not keeps_its_side(name, other, operands.options):
            return None
        if is_unseen and (isinstance(other, torch.dtype) or not probe.has_the_same_results({key: other})):
            return None
        return probe.effect({key: other})

    for other in dict.fromkeys([*cases, *(usual or words)]):
        if found := effect_of(other):
            if found[1] > _MOST_COST:
                break
            is_a_case = isinstance(other, torch.dtype) or other in cases
            effects[other] = found[0] or is_a_case or (type(other) is bool and probe.reads(name)), found[1]
    if not any(matters for matters, _ in effects.values()):
        # It may say something of the data, on which the kernel alone relies. How the kernel cuts up its work does not.
        if counts_splits(name, value):
            return _splits(name, value)
        if not is_a_tile(name, value):
            return "the reference ignores it" if effects else "no other value of it is known to be valid"
        effects = {other: each for other, each in effects.items() if other in _TUNED_BLOCKS}
    elif type(value) is int and all(cost == 1 for _, cost in effects.values()) and _is_a_count(name, probe):
        effects |= {each: (True, 1) for each in _FAR if effect_of(each) == (True, 1)}
    is_open = value is None or isinstance(value, str | enum.Enum | torch.dtype | tuple)
    kept = {other: max(1, cost) for other, (matters, cost) in effects.items() if matters or not is_open}
    levels = [_level(name, it, cost, is_a_guess=is_unseen or is_open or it not in usual) for it, cost in kept.items()]
    return Factor(name, "option", levels)


def _splits(name: str, value: int) -> Factor:
    return Factor(name, "option", [_level(name, each, is_a_guess=True) for each in _SPLITS if each != value])


def _is_a_count(name: str, probe: Probe) -> bool:
    """Whether it is a number to compute with, as a step or a position is, and measures no tensor."""
    return probe.tells_apart(*({f"{name}.option": _FAR[0] + step} for step in range(2)))


def _cases(name: str, value: Any, operands: Operands, probe: Probe) -> tuple[list[Any], Sequence[str]]:
    """The values for which the reference has a case of its own, and the words that it may take too."""
    kind, key, heard = type(value), f"{name}.option", dict[str, list[Any]]()

    def noting(method: str) -> Callable[[Any, Any], Any]:
        def compare(self: Any, other: Any) -> Any:
            if type(other) in (kind, int if kind is float else kind):
                heard.setdefault(method, []).append(kind(other))
            return getattr(kind, method)(self, other)

        return compare

    def compared_with(*methods: str) -> list[Any]:
        return [each for method in methods for each in heard.get(f"__{method}__", ())]

    if kind not in (str, int, float):
        return [], []
    methods = {f"__{each}__": noting(f"__{each}__") for each in ("eq", "ne", "gt", "le", "lt", "ge")}
    eavesdropper = type("Eavesdropper", (kind,), {**methods, "__hash__": kind.__hash__})
    is_taken = probe.effect({key: eavesdropper("" if kind is str else value)})
    cases = [*compared_with("eq", "ne"), *(each for each in compared_with("gt", "le") if not each)]
    # Mostly 0 and all below it turn something off, and then a kernel need only know one of them.
    if 0 in compared_with("gt", "le", "lt", "ge") and probe.tells_apart({key: kind(-1)}, {key: kind(0)}):
        cases.append(kind(-1))
    # A word that the reference takes as it would any other means nothing.
    return [*dict.fromkeys(cases)][:MOST_CASES], operands.words if kind is str and not is_taken else []


def _level(name: str, value: Any, cost: float = 1.0, *, is_a_guess: bool = False) -> Level:
    return Level(name, str(value), f"{name} is {value!r}", {f"{name}.option": value}, cost=cost, is_a_guess=is_a_guess)
