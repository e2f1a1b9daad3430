"""An example's tensors at a profile's sizes and values."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Literal

import torch
from torch import Tensor, nn

from conformance.deriving import levels, values
from conformance.deriving.arguments import count_of
from conformance.deriving.integers import Shapes
from conformance.deriving.operands import Operands
from conformance.deriving.patterns import with_a_whole_end
from conformance.deriving.relations import lost_orders
from conformance.deriving.values import Stress
from conformance.oracle import random_tensors
from conformance.oracle.runs import CannotJudgeError
from conformance.spec.op import Operand, Profile

_LARGEST = 2**25  # elements


def draw(operands: Operands, p: Profile) -> dict[str, Operand]:
    """Without stress, and at its own sizes, this is the example as it was given."""
    example, where = operands.example_for(p), torch.device(p.drawn_on)
    every = {**example.tensors, **operands.state.operands}
    shapes, drawn = operands.shapes_at(every, p.settings), {}
    # The model of an input's cost is an estimate, and may miss that a size is squared.
    largest = max(_LARGEST, 4 * sum(each.numel() for each in every.values()))
    if p.is_derived and sum(map(math.prod, shapes.values())) > largest:
        raise CannotJudgeError("it is over the memory budget")
    is_changed = bool(p.stress) or shapes != operands.shapes
    changes_integers = any(f"{name}.values" in p.settings for name in (*operands.lengths, *operands.offsets))
    for name, given in every.items():
        tensor = detached = given.detach()
        if name in operands.float8:
            tensor = tensor.to(where).float()
        if name in operands.outputs or (name in operands.in_place and not tensor.isfinite().all()):
            tensor = random_tensors.drawn(torch.rand, tensor.shape, where).to(
                tensor.dtype
            )  # it may never have been written to
        elif name in operands.partly_written and is_changed:  # it may now be read
            written = tensor[tensor.isfinite()]
            tensor = tensor.where(tensor.isfinite(), written[torch.randint(len(written), tensor.shape, device="cpu")])
        if name in example.tensors and not operands.declared_sizes:
            tensor = _resized(operands, name, tensor, shapes, p)
        if name in operands.indices and changes_integers:
            tensor = operands.indices[name].filled(tensor)
        tensor = tensor.to(where)
        if p.stress and name not in operands.fixed:
            stressed = _stressed(operands, name, tensor, p.stress)
            tensor = stressed if stressed is tensor or operands.keeps_its_range(name, stressed) else tensor
        if level := p.settings.get(f"{name}.values"):
            tensor = _at_level(operands, name, tensor, level, shapes, p)
        if (case := p.settings.get(f"{name}.case")) is not None:
            tensor = tensor.masked_fill(values.some_of(tensor.shape, 0.3, 0.15).to(where), case)
        if (pattern := operands.patterns.get(name)) and (p.stress or tensor.shape != given.shape):
            tensor = pattern.restore(tensor)
        count = count_of(operands, name) if name in operands.indices.keys() - operands.lengths.keys() else None
        if count and (other := p.settings.get(f"{count}.option")):
            tensor = operands.indices[name].moved(tensor, operands.options[count], other, is_part=False)
        tensor = values.in_the_memory_order_of(detached, tensor)
        tensor = tensor.to(given.dtype) if name in operands.float8 else tensor
        role = "input" if name in p.unasked_gradients else _role(given, name in operands.state.operands)
        drawn[name] = Operand(tensor, role, "B" if name in operands.weights else "A")
    for relation in operands.relations if is_changed else ():
        restored = relation.restored({name: each.value for name, each in drawn.items()}, operands.given)
        drawn |= {name: replace(drawn[name], value=each) for name, each in restored.items()}
    if p.stress and operands.scores and (p.stress.masked or p.settings.get(f"{operands.scores}.masked")):
        classes = drawn[operands.scores].value.shape[-1]
        for name, indices in operands.indices.items():  # a label in a masked block would keep that from being whole
            if indices.limit(shapes) == classes and not (indices.is_distinct or name in operands.fixed):
                drawn[name] = replace(drawn[name], value=values.among_the_unmasked(drawn[name].value, classes))
        labels = [drawn[name].value for name in operands.indices]
        scores = values.masked(
            drawn[name := operands.scores].value, -math.inf, labels, shortest=1024 if p.stress.masked else 4
        )
        scores = values.in_the_memory_order_of(every[name], values.normalised(scores, operands.kinds[name]))
        drawn[name] = replace(drawn[name], value=scores)
    if operands.fills_scores and {*operands.free[:1]} & {*operands.masks} and is_changed:
        scores = drawn[operands.free[0]].value
        for name, indices in operands.indices.items():  # the example's labels avoid its padded classes
            if (
                indices.limit(shapes) == scores.shape[-1]
                and shapes[name] == scores.shape[:-1]
                and name not in operands.fixed
            ):
                drawn[name] = replace(drawn[name], value=values.off_the_padding(drawn[name].value, scores))
    for name, each in p.invented.items():
        drawn[name] = Operand(
            each.drawn().to(where), "input" if name in p.unasked_gradients else "constant", each.dtype
        )
    if p.stress:
        _require_contract(operands, {name: each.value for name, each in drawn.items()}, p)
    return drawn


def _resized(operands: Operands, name: str, tensor: Tensor, shapes: Shapes, p: Profile) -> Tensor:
    """A part of the example keeps its values."""
    shape, is_part, kind = shapes[name], not p.stress, operands.kinds[name]
    if name in operands.offsets:
        return operands.offsets[name].resized(tensor, shape[0], shapes)
    if is_resized := shape != tensor.shape:
        keeps = name in operands.fixed or (is_part and all(map(int.__le__, shape, tensor.shape)))
        tensor = (
            values.tiled(tensor, shape) if keeps else values.normalised(values.resampled(tensor, shape, kind), kind)
        )
        if not keeps and (pattern := operands.patterns.get(name)) and pattern.pads:
            tensor = with_a_whole_end(operands.given[name], pattern.restore(tensor))
    if name in operands.lengths:
        return operands.lengths[name].scaled(tensor, p.settings)
    if indices := operands.indices.get(name):
        old, new = indices.limit(operands.shapes), indices.limit(shapes)
        if is_resized or old != new or (indices.has_padding and shapes != operands.shapes):
            return indices.moved(tensor, old, new, is_part=is_part)
    return tensor


def _stressed(operands: Operands, name: str, tensor: Tensor, stress: Stress) -> Tensor:
    free, kind = operands.free, operands.kinds.get(name, "free")
    if stress.opposed and free:  # keys of another length than the queries count as weights, and are data all the same
        rank = operands.given[free[0]].dim()
        like = (n for n in operands.unstructured if n in operands.resizable and operands.given[n].dim() == rank > 2)
        free = [*free, *(n for n in like if not isinstance(operands.given[n], nn.Parameter))]
    if stress.masked and name in operands.masks:
        return values.normalised(values.masked(tensor, operands.given[name].min().item()), kind)
    if stress.impossible and name in operands.probabilities:
        return values.with_impossible_classes(tensor)
    if stress.swings and name in operands.unstructured:
        return values.normalised(values.swung(tensor, changes_sign=name in free[:1]), kind)
    if name in (free[:1] if stress.first_only else free):
        if stress.opposed and stress.mean and name != free[0]:
            stress = replace(stress, mean=-stress.mean)
        return values.normalised(values.stressed(tensor, stress), kind)
    if stress.repeated and name in operands.indices.keys() - operands.lengths.keys():
        return tensor if operands.indices[name].is_distinct else operands.indices[name].repeated(tensor)
    return values.varied(tensor) if operands.is_learned(name) else tensor


def _at_level(operands: Operands, name: str, tensor: Tensor, level: str, shapes: Shapes, p: Profile) -> Tensor:
    alike = torch.Generator().manual_seed(torch.initial_seed())
    if ends := operands.mask_values(name):
        return torch.where(levels.mask_at(tensor.shape, level).to(tensor.device), *ends).to(tensor.dtype)
    if name in operands.offsets:
        return operands.offsets[name].at_level(tensor, level, alike)
    if name in operands.lengths:
        return levels.lengths_at(tensor, level, operands.lengths[name].at(p.settings), alike)
    if name in operands.indices:
        return operands.indices[name].at_level(tensor, level, shapes)
    if not tensor.is_floating_point():
        return levels.codes_at(tensor, level)
    return values.normalised(levels.floats_at(tensor, level), operands.kinds.get(name, "free"))


def _require_contract(operands: Operands, drawn: Mapping[str, Tensor], p: Profile) -> None:
    """What the example's integers keep to, a kernel may count on."""
    if operands.declared_sizes and not p.has_special_values:
        return
    before, now = operands.spans_in(operands.given), operands.spans_in(drawn)
    broken = [*lost_orders(before, now)]
    for name in operands.offsets:
        if before[name].all() and not now[name].all() and p.settings.get(f"{name}.values") != "empty":
            broken.append(f"{name} would have empty segments")
    for name, indices in operands.indices.items():
        if name not in operands.lengths and indices.is_broken_by(drawn[name]):
            broken.append(f"{name} has no room for distinct values")
    if broken:
        raise CannotJudgeError(broken[0])


def _role(tensor: Tensor, is_state: bool) -> Literal["input", "parameter", "buffer", "constant"]:
    if isinstance(tensor, nn.Parameter) and tensor.requires_grad:
        return "parameter"
    return "buffer" if is_state else "input" if tensor.requires_grad else "constant"
