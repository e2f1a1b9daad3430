"""Getting past the places where a model raises, with the matrix's remedies."""

import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Generic, TypeVar

import torch

from conformance import errors
from conformance.auditing.run import Breakdown, Run
from conformance.auditing.step import Step
from conformance.auditing.watch import Patch, name_of
from conformance.checking.raised import raised
from conformance.checking.remedies import Trouble, in_half, remedies
from conformance.results.audit import LOSS, Raise, label
from conformance.results.privacy import anonymous
from conformance.spec.formats import dtype_name

_MOST_PLACES = 8
_NOT_THE_USERS = (*(f"{Path(each.__file__ or '').parent}/" for each in (errors, torch)), "<")
SomeRun = TypeVar("SomeRun", bound=Run)


@dataclass
class Patched(Generic[SomeRun]):
    run: SomeRun
    patches: list[Patch]
    raises: list[Raise]


def run_patched(attempt: Callable[[Sequence[Patch]], SomeRun], step: Step, recipe: str) -> Patched[SomeRun]:
    """A workaround is reported only if the whole step then runs."""
    first = run = attempt([])
    places: list[tuple[Breakdown, Patch]] = []
    while run.breakdown and len(places) < _MOST_PLACES:
        if (further := _get_further(attempt, step, run.breakdown, places)) is None:
            break
        run, places = further
    if first.breakdown and run.breakdown:
        return Patched(first, [], [_describe(first.breakdown, step, recipe)])
    raises = [
        _describe(breakdown, step, recipe).model_copy(
            update={"workaround": patch.remedy, "apply_to": _target(patch, step)}
        )
        for breakdown, patch in places
    ]
    return Patched(run, [patch for _, patch in places], raises)


def _get_further(
    attempt: Callable[[Sequence[Patch]], SomeRun], step: Step, stuck: Breakdown, places: list[tuple[Breakdown, Patch]]
) -> tuple[SomeRun, list[tuple[Breakdown, Patch]]] | None:
    furthest = None
    for changed in _changes(step, stuck, places):
        run = attempt([patch for _, patch in changed])
        if (now := run.breakdown) is None:
            return run, changed
        elsewhere = (now.phase, now.spot.name) != (stuck.phase, stuck.spot.name) or (
            changed[-1][1].function and now.spot.function is not stuck.spot.function
        )
        if furthest is None and elsewhere and now.progress > stuck.progress:
            furthest = run, changed
    return furthest


def _changes(
    step: Step, stuck: Breakdown, places: list[tuple[Breakdown, Patch]]
) -> Iterator[list[tuple[Breakdown, Patch]]]:
    module, function = step.module_named(stuck.spot.name), stuck.spot.function
    for index, (earlier, patch) in enumerate(places):
        # The second of its kind: the rest would follow, one run each.
        if type(step.module_named(earlier.spot.name)) is type(module) and stuck.spot.name not in patch.modules:
            alike = frozenset(name for each, name in step.names.items() if type(each) is type(module))
            yield [*places[:index], (earlier, replace(patch, modules=alike)), *places[index + 1 :]]
    # Nobody can edit the code of a stock module.
    editable = function is not None and not type(module).__module__.startswith("torch.")
    for around in [name_of(function), None] if editable else [None]:
        trouble = Trouble(
            failed={"runs"},
            device=step.device.type,
            autocast=stuck.autocast is not None,
            half=any(dtype != torch.float32 for dtype in stuck.spot.dtypes),
            mixed=len(set(stuck.spot.dtypes)) > 1,
            is_module=around is None and stuck.spot.name != LOSS,
            is_loss=stuck.spot.name == LOSS,
            has_parameters=any(True for _ in module.parameters()),
            has_buffers=any(True for _ in module.buffers()),
        )
        for remedy in (*remedies(trouble), in_half("torch.float16", trouble), in_half("torch.bfloat16", trouble)):
            yield [*places, (stuck, Patch(frozenset([stuck.spot.name]), around, remedy))]


def _target(patch: Patch, step: Step) -> str:
    name, *others = sorted(patch.modules)
    modules = (
        f"every {type(step.module_named(name)).__name__}" if others else "loss_fn" if name == LOSS else label(name)
    )
    return f"{patch.function} in {modules}" if patch.function else modules


def _describe(breakdown: Breakdown, step: Step, recipe: str) -> Raise:
    spot, error = breakdown.spot, breakdown.error
    frames = [
        each for each in traceback.extract_tb(error.__traceback__) if not each.filename.startswith(_NOT_THE_USERS)
    ]
    function = None if spot.function is None else name_of(spot.function)
    return Raise(
        recipe=recipe,
        phase=breakdown.phase,
        module=spot.name,
        type=step.type_of(spot.name),
        function=f"{function} ({breakdown.node})" if function and breakdown.node else function or breakdown.node,
        dtypes=list(dict.fromkeys(map(dtype_name, spot.dtypes))),
        gradient_dtypes=list(dict.fromkeys(map(dtype_name, breakdown.gradient_dtypes))),
        autocast=dtype_name(breakdown.autocast) if breakdown.autocast else None,
        message=anonymous(str(raised(error))),
        location=anonymous(f"{frames[-1].filename}:{frames[-1].lineno}") if frames else None,
    )
