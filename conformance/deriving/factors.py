"""The space around an example: a factor for each thing that may change, and the reason for each that may not."""

import functools
import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from conformance.deriving import caveats, levels, values
from conformance.deriving.arguments import kernel_defaults, least_count, optional_tensors, sentinels, whole_numbers
from conformance.deriving.axes import allowed_lengths, counts_rows, still_axes
from conformance.deriving.calls import Effects
from conformance.deriving.dimensions import LEAST_BLOCK, Dimension
from conformance.deriving.example import BadExampleError, signature_of
from conformance.deriving.invented import invented_levels
from conformance.deriving.operands import Operands
from conformance.deriving.options import (
    eavesdropper,
    follows_a_shape,
    is_a_tile,
    keeps_its_side,
    may_size_groups,
    option_factor,
    option_level,
)
from conformance.deriving.probing import IGNORED_LABEL, Probe
from conformance.deriving.state import is_constant
from conformance.errors import unknown
from conformance.spec.op import Op
from conformance.spec.space import LONGEST, VARIED, Factor, Level, Space, bundled, size_factor, size_level

Found = Iterator[Factor | tuple[str, str]]  # or the name of what is held still, and why
_MOST_PER_WORD = 8  # packed codes
_FEWEST_CODES = 8  # fewer may be flags
_A_FUNCTION = "give a function of the sizes for args"
_MOST_TRIED = 2**14  # elements, to see whether a level keeps to the example's range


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


def space_around(
    op: Op, operands: Operands, probe: Probe, effects: Effects, choices: Mapping[str, Sequence[Any]], as_given: bool
) -> Space:
    torch.default_generator.manual_seed(0)  # so that it does not depend on what ran before
    found = [
        *_sizes(op, operands, choices),
        *_last_blocks(operands, probe),
        *_lone_axes(operands, probe),
        *_options(op, operands, probe, choices, as_given),
        *_options_of_the_kernel(operands, choices),
        *_omissions(operands, probe),
        *_floats(operands, probe),
        *_quantised(operands),
        *_integers(operands, probe),
        *_gradients(operands),
    ]
    factors = [each for each in found if isinstance(each, Factor)]
    untried = dict(each for each in found if not isinstance(each, Factor)) | dict(caveats.untried(operands, effects))
    if as_given:
        untried["dtype"] = "results were judged for the example's alone; list others in dtype, and modes in autocast"
    true_lengths = {
        name: functools.partial(_first_length, operands, each) for name, each in operands.dimensions.items()
    }
    flat = [name for name in operands.given if operands.is_learned(name) and is_constant(operands.given[name])]
    words = f"the values of {' and '.join(flat)} are not all equal" if flat else Space.base_words
    rows = [name for name, each in operands.dimensions.items() if counts_rows(operands, each)]
    return Space(factors, untried, {"stress": values.Stress(), **op.few_rows}, words, true_lengths, rows)


def _first_length(operands: Operands, dimension: Dimension, size: int) -> int:
    alone = [axis for axis in dimension.axes if sum(axis in each.axes for each in operands.dimensions.values()) == 1]
    name, dim = min(alone or dimension.axes, key=lambda axis: list(operands.given).index(axis[0]))
    return operands.shapes[name][dim] + (size - dimension.length) * dimension.axes[name, dim]


def _sizes(op: Op, operands: Operands, choices: Mapping[str, Sequence[Any]]) -> Found:
    chosen, allowed = chosen_sizes(choices, op.sizes, operands), allowed_lengths(operands, op.sizes)
    for name, own in op.sizes.items():
        if name in chosen:
            lengths = [each for each in choices[name] if each != op.few_rows.get(name, own)]
            yield Factor(name, "size", [size_level(name, each, own) for each in lengths], is_asked_for=True)
            yield from [(name, f"choices holds it at {choices[name][0]:,}")] * (len(choices[name]) == 1)
        else:
            shortest, longest = allowed[name][0], allowed[name][-1]
            yield size_factor(name, op.few_rows.get(name, own), shortest, longest)
            if longest < LONGEST:
                yield name, f"it is taken to be at most {longest:,}; list longer ones in choices"
    by_weights = {n for name, t in operands.given.items() if name not in operands.resizable for n in t.shape}
    for length, axes in still_axes(operands, op.sizes).items():
        name, where = f"{axes[0][0]}.shape[{axes[0][1]}]", f"{length:,}"
        if length in by_weights:
            yield name, f"{where} is fixed by the module's weights; assert again with another module"
        elif operands.declared_sizes:
            yield name, f"{where} follows none of the sizes of the function for args; make it a keyword"
        elif unvaried := [owner for owner, _ in axes if owner in operands.unvaried]:
            yield name, _why_unvaried(operands, unvaried[0])
        elif length == 1:
            yield name, "it is 1 in the example, and so may be broadcast; make it longer"
        elif length in operands.locked_lengths():
            yield name, f"{where} is also a length of an argument that is fixed; {_A_FUNCTION}"
        else:
            yield name, f"the reference takes no other length than {where} for it alone; {_A_FUNCTION}"


def _last_blocks(operands: Operands, probe: Probe) -> Found:
    """Of a width that has a scale for each block, if the reference is written for one that is cut short."""
    for size, dimension in operands.dimensions.items():
        block, factor = max(dimension.axes.values()), f"{size}.last_block"
        count, lengths = dimension.length, {operands.shapes[name][dim] for name, dim in dimension.axes}
        is_in_blocks = block >= LEAST_BLOCK and lengths == {count, count * block}
        if is_in_blocks and count * block not in whole_numbers(operands) and probe.effect({size: 2 * count, factor: 1}):
            words, cut = f"the last block of {size} is cut to", functools.partial(Level, factor, is_a_guess=True)
            yield Factor(factor, "option", [cut(str(n), f"{words} {n}", {factor: block - n}) for n in (block // 2, 1)])


def _lone_axes(operands: Operands, probe: Probe) -> Found:
    for axes, meant in operands.may_part.items():
        (owner, dim), names = axes[0], [f"{owner}.shape[{dim}]" for owner, dim in axes]
        if owner in (*operands.in_place, *operands.outputs, *operands.unvaried) or probe.ignores(owner):
            continue
        name, words = names[0], f"{' and '.join(names)} alone {'are' if axes[1:] else 'is'}"
        made = [
            Level(name, f"{n}x", f"{words} {n} times as long", settings, cost=max(1, n), is_a_guess=True)
            for n in meant or ((0.5, 0.7, 0.01) if probe.counts_from_the_end(owner, dim) else ())
            for settings in [{f"{each}.times": n for each in names}]
        ]
        if made:
            yield Factor(name, "option", made)
        elif not any(each.is_looked_up and axes[0] in each.axes for each in operands.dimensions.values()):
            yield name, "it was always as long as the axes that match it; if it may differ, let it in the example"


def _options(op: Op, operands: Operands, probe: Probe, choices: Mapping[str, Sequence[Any]], as_given: bool) -> Found:
    sizes = chosen_sizes(choices, op.sizes, operands)
    for name, value in (operands.options | {n: ... for n in choices if n not in (*operands.options, *sizes)}).items():
        found: Factor | str
        if name in choices and name not in sizes:
            others = [option_level(name, each) for each in choices[name] if each is not value and each != value]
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
            found = _option_factor(name, value, operands, probe)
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
        if name in operands.kernel_only and name not in choices and value is not None:
            yield name, f"it is always {value!r}, since only the kernel has it; list others in choices"


def _other_groups(name: str, size: Any, operands: Operands, probe: Probe) -> Iterator[Level]:
    """A quantiser's groups of half and of twice the size, with as many more or fewer scales."""
    axes = [
        (owner, dim, n)
        for owner, t in operands.resizable.items()
        for dim, n in enumerate(t.shape)
        if dim or t.dim() == 2
    ]
    counts = sorted({n for *_, n in axes if n * size <= _MOST_PER_WORD * max(each[2] for each in axes)})
    for other in (size // 2, size * 2) if not (operands.declared_sizes or operands.fixed) else ():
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
            yield Factor(name, "option", [option_level(name, None, is_a_guess=len(optional) > 1)])


def _option_factor(name: str, value: Any, operands: Operands, probe: Probe) -> Factor | str:
    heard: list[Any] = []
    is_taken = type(value) in (str, int, float) and probe.effect({f"{name}.option": eavesdropper(value, heard)})
    # A word that the reference takes as it would any other means nothing.
    words = operands.words if isinstance(value, str) and not is_taken else []

    # A wrapper that hands it on unseen may not be written for other results, or for another dtype.
    is_unseen = name not in {*operands.example.arguments, *signature_of(operands.callables[-1])}

    def effect(other: Any) -> tuple[bool, float] | None:
        if not keeps_its_side(name, other, operands.options):
            return None
        if is_unseen and (isinstance(other, torch.dtype) or not probe.has_the_same_results({f"{name}.option": other})):
            return None
        found = probe.effect({f"{name}.option": other})
        return found and (found[0] or other in heard or (type(other) is bool and probe.reads(name)), found[1])

    return option_factor(name, value, effect, least_count(operands, value), heard, words, is_a_guess=is_unseen)


def _floats(operands: Operands, probe: Probe) -> Found:
    varied: dict[str, list[str]] = {}
    unread = probe.ignored_buffers()
    for name, tensor in operands.given.items():
        if (
            not tensor.is_floating_point()
            or not tensor.numel()
            or name in operands.outputs
            or operands.mask_values(name)
        ):
            continue
        if name in operands.float8 and operands.declared_sizes and not operands.fixed:
            continue
        if reason := _why_fixed(operands, name, tensor.detach()):
            yield name, reason
        elif unread and name in operands.buffers:
            yield name, f"the reference ignores {unread[0]}, which may have to agree with the other buffers"
        else:
            varied[name] = _levels_within_range(operands, name, tensor.detach())
            if ranges := operands.ranges.get(name):
                yield name, f"it stays {ranges[0]}, as in the example; if it need not, give other values there"
            yield from [(name, "its rows keep the example's norm of 1")] * (operands.kinds.get(name) == "directions")
    arguments = [name for name in varied if name in operands.resizable]
    scores = [name for name in arguments if probe.is_a_score(name)]
    for label, names in (*bundled(arguments), *bundled((name for name in varied if name not in arguments), most=6)):
        made = [
            it.level(f"{label}.values", level, label, settings)
            for level, it in levels.FLOATS.items()
            if (settings := {f"{name}.values": level for name in names if level in varied[name]})
        ]
        if operands.scores in names:
            words, settings_ = f"{operands.scores} is -inf in whole blocks", {f"{operands.scores}.masked": True}
            made.append(Level(f"{label}.values", "masked", words, settings_, like=["masked"]))
        if operands.scores and operands.scores in names and probe.takes_rows_of_nothing(operands.scores):
            words, settings = f"{operands.scores} is -inf in whole rows", {f"{operands.scores}.values": "void"}
            made.append(Level(f"{label}.values", "void", words, settings, severity="extreme", like=["masked"]))
        holed = {"holes": [name for name in names if name in scores]}
        holed["all_holes"] = scores * (scores[1:2] == [label] and probe.takes_holes_in_all(scores))
        for level, some in ((level, some) for level, some in holed.items() if some):
            words, settings = (
                f"-inf stands here and there in {' and '.join(some)}",
                {f"{n}.values": "holes" for n in some},
            )
            made.append(Level(f"{label}.values", level, words, settings, like=["masked"]))
        yield Factor(f"{label}.values", "values", made)


def _quantised(operands: Operands) -> Found:
    if operands.declared_sizes and operands.has_codes and not operands.fixed:
        factor, keeping_signs = f"{levels.DRAWS}.values", ("large", "tiny", "zero_rows", "outliers", "uneven")
        made = [
            it.level(factor, level, "what args quantises", {factor: level})
            for level, it in levels.FLOATS.items()
            if it.group in keeping_signs
        ]
        yield Factor(factor, "values", made)


def _why_unvaried(operands: Operands, name: str) -> str:
    return f"{operands.unvaried[name]}; {_A_FUNCTION}" if name in operands.unvaried else "it is fixed"


def _why_fixed(operands: Operands, name: str, tensor: Tensor) -> str | None:
    is_flat = is_constant(tensor.float())
    if name in operands.state.fixed:
        return "the kernel and the reference do not share it, so it keeps its values; pass it as an argument"
    if name in operands.fixed:
        return _why_unvaried(operands, name)
    if name in operands.float8:
        return f"it is quantised, so it keeps the example's spread; {_A_FUNCTION}, which quantises other values"
    if name not in operands.resizable and name not in operands.unstructured and not is_flat:
        return "it is a module's buffer that looks like a table; assert again with other values"
    if not is_flat and operands.kinds.get(name) == "levels":
        return "it has only a few values, on which the kernel may count; assert again with other values"
    return None


def _levels_within_range(operands: Operands, name: str, tensor: Tensor) -> list[str]:
    kind, is_data = operands.kinds.get(name, "free"), name in operands.resizable and tensor.dim() > 1
    part = tensor.reshape(-1, *tensor.shape[-1:]) if tensor.dim() else tensor
    part = part[: max(1, _MOST_TRIED // part.shape[-1])].float().cpu() if part.dim() else part.float().cpu()
    is_flat, found = is_constant(part), []
    before = values.varied(part, even_alone=True)
    # The largest values overflow fp16, and no model has them in a vector of weights.
    for level in (each for each in levels.FLOATS if each != "huge" or (is_data and tensor.dtype != torch.float16)):
        changed = values.normalised(levels.floats_at(before, level), kind)
        is_new = is_flat if level == VARIED else not torch.equal(changed, before)
        if is_new and not changed.isnan().any() and operands.keeps_its_range(name, changed):
            found.append(level)
    return found


def _integers(operands: Operands, probe: Probe) -> Found:
    for name, tensor in operands.resizable.items():
        if (
            not tensor.numel()
            or name in operands.outputs
            or (tensor.is_floating_point() and not operands.mask_values(name))
        ):
            continue
        if name in operands.fixed:
            yield name, _why_unvaried(operands, name)
        elif table := _integer_levels(operands, name, tensor):
            factor, like = f"{name}.values", {"repeated": ["repeated"], "none": ["masked"], "rows": ["masked"]}
            made = (
                Level(factor, it, f"{name} {words}", {factor: it}, like=like.get(it, ()), repeats_values=repeats)
                for it, words in table.items()
                for repeats in [it in levels.REPEATING]
            )
            yield Factor(factor, "integers", list(made))
            if name in operands.indices and operands.indices[name].is_distinct and tensor.numel() > 1:
                yield f"{name} (repeats)", "its entries stay distinct, as in the example; if they need not, repeat one"
            if name in operands.indices and "ignored" not in table and probe.ignores_labels(name):
                yield name, f"it never held {IGNORED_LABEL}, which the reference ignores; put one in the example"
        elif tensor.itemsize > 1 or not operands.declared_sizes:
            yield name, "it is not known what other values it may hold; assert again with others"


def _integer_levels(operands: Operands, name: str, tensor: Tensor) -> Mapping[str, str]:
    if ends := operands.mask_values(name):
        return {each: levels.MASKS[each] for each in levels.masks_like(tensor == ends[0])}
    if name in operands.offsets:
        cuts_data = any(operands.given[span[0]].is_floating_point() for span in operands.offsets[name].cuts)
        may_be_empty = cuts_data or len(operands.spans_in(operands.given)) == 1 == len(operands.indices)
        return {level: words for level, words in levels.OFFSETS.items() if level != "empty" or may_be_empty}
    if name in operands.lengths:
        return levels.LENGTHS
    if tensor.itemsize == 1:
        return levels.CODES if not operands.declared_sizes and len(tensor.unique()) >= _FEWEST_CODES else {}
    indices = operands.indices.get(name)
    if indices is None or not (indices.is_bounded or indices.are_positions or tensor.min() < tensor.max()):
        return {}
    lacking = dict.fromkeys(("ignored", "all_ignored"), indices.sentinel is None)
    lacking["repeated"] = indices.is_distinct or tensor.numel() < 2
    return {level: words for level, words in levels.INDICES.items() if not lacking.get(level)}


def _gradients(operands: Operands) -> Found:
    spared = {*operands.fixed, *operands.in_place, *operands.float8, *operands.outputs, *operands.patterns}
    floats = {name: each for name, each in operands.resizable.items() if each.is_floating_point()}
    unasked = [
        name
        for name, each in floats.items()
        if not (each.requires_grad or name in spared or operands.mask_values(name))
    ]
    for label, names in bundled(unasked):
        level = Level(f"{label}.grad", "wanted", f"{label} needs a gradient", {f"{name}.grad": True for name in names})
        yield Factor(level.factor, "gradient", [level])
