"""The space around an example: a factor for each thing that may change, and the reason for each that may not."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from conformance.deriving import caveats, levels, values
from conformance.deriving.arguments import whole_numbers
from conformance.deriving.axes import allowed_lengths, counts_rows, still_axes
from conformance.deriving.calls import Effects
from conformance.deriving.dimensions import LEAST_BLOCK, Dimension
from conformance.deriving.operands import Operands
from conformance.deriving.option_factors import chosen_sizes, option_factors
from conformance.deriving.probing import IGNORED_LABEL, Probe
from conformance.deriving.state import is_constant
from conformance.spec.op import Op
from conformance.spec.space import LONGEST, VARIED, Factor, Found, Level, Space, bundled, size_factor, size_level

_FEWEST_CODES = 8  # fewer may be flags
_A_FUNCTION = "give a function of the sizes for args"
_MOST_TRIED = 2**14  # elements, to see whether a level keeps to the example's range


def space_around(
    op: Op, operands: Operands, probe: Probe, effects: Effects, choices: Mapping[str, Sequence[Any]], as_given: bool
) -> Space:
    torch.default_generator.manual_seed(0)  # so that it does not depend on what ran before
    found = [
        *_sizes(op, operands, choices),
        *_last_blocks(operands, probe),
        *_lone_axes(operands, probe),
        *option_factors(op, operands, probe, choices, as_given),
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
        for name in (name for name in names if operands.ranges.get(name) and operands.kinds.get(name) == "free"):
            made += _cases(f"{label}.values", name, operands, probe)
        holed = {"holes": [name for name in names if name in scores]}
        holed["all_holes"] = scores * (scores[1:2] == [label] and probe.takes_holes_in_all(scores))
        for level, some in ((level, some) for level, some in holed.items() if some):
            words, settings = (
                f"-inf stands here and there in {' and '.join(some)}",
                {f"{n}.values": "holes" for n in some},
            )
            made.append(Level(f"{label}.values", level, words, settings, like=["masked"]))
        yield Factor(f"{label}.values", "values", made)


def _cases(factor: str, name: str, operands: Operands, probe: Probe) -> Iterator[Level]:
    """The tensor keeps to its range, and the reference says itself what else it may hold."""
    for value in probe.cases_in(name):
        if probe.effect(settings := {f"{name}.case": value}):
            words, like = f"some of {name} is {value:g}", ["zero_rows"] * (value == 0)
            yield Level(factor, f"some of {name} {value:g}", words, settings, like=like, is_a_guess=True)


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
            elif name in operands.indices and operands.indices[name].has_distinct_rows:
                yield f"{name} (repeats)", "no row has an entry twice, as in the example; if one may, repeat one"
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
