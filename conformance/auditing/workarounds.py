"""Getting past the places where a model raises, with the matrix's remedies."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

import torch

from conformance.auditing.callers import frames_of, library_function
from conformance.auditing.casting import HALVES
from conformance.auditing.run import Breakdown, Call, Run
from conformance.auditing.step import Step
from conformance.auditing.watch import Patch, name_of
from conformance.checking.raised import raised
from conformance.checking.remedies import Symptoms, cast_result, in_half, remedies
from conformance.results.audit import LOSS, Raise, label
from conformance.results.privacy import anonymous
from conformance.spec.formats import dtype_name
from conformance.torch_compat import is_operator

_MOST_PLACES = 8
SomeRun = TypeVar("SomeRun", bound=Run)


@dataclass
class Patched(Generic[SomeRun]):
    run: SomeRun
    patches: list[Patch]
    raises: list[Raise]
    breakdowns: list[Breakdown]


def run_patched(attempt: Callable[[Sequence[Patch]], SomeRun], step: Step, recipe: str) -> Patched[SomeRun]:
    """A workaround is reported only if the whole step then runs."""
    first = run = attempt([])
    places: list[tuple[Breakdown, Patch]] = []
    while run.breakdown and len(places) < _MOST_PLACES:
        if (further := _get_further(attempt, run, run.breakdown, places)) is None:
            break
        run, places = further
    if first.breakdown and run.breakdown:
        return Patched(first, [], [_describe(first.breakdown, step, recipe)], [first.breakdown])
    raises = [
        _describe(breakdown, step, recipe).model_copy(
            update={
                "workaround": patch.remedy,
                "apply_to": _target(patch, step),
                "modules": [] if patch.function else sorted(patch.modules),
            }
        )
        for breakdown, patch in places
    ]
    return Patched(run, [patch for _, patch in places], raises, [breakdown for breakdown, _ in places])


def _get_further(
    attempt: Callable[[Sequence[Patch]], SomeRun], last: Run, stuck: Breakdown, places: list[tuple[Breakdown, Patch]]
) -> tuple[SomeRun, list[tuple[Breakdown, Patch]]] | None:
    furthest = None
    for changed in _changes(last, stuck, places):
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
    run: Run, stuck: Breakdown, places: list[tuple[Breakdown, Patch]]
) -> Iterator[list[tuple[Breakdown, Patch]]]:
    step = run.step
    module = step.module_named(stuck.spot.name)
    for index, (earlier, patch) in enumerate(places):
        # The second of its kind: the rest would follow, one run each.
        if patch.modules < (alike := _alike(step, stuck.spot.name)) and stuck.spot.name not in patch.modules:
            yield [*places[:index], (earlier, replace(patch, modules=alike)), *places[index + 1 :]]
    if stuck.autocast is None and (widening := [call for call in run.calls.values() if _widens(call)]):
        # Better to end the fp32 where it begins, as after a norm with fp32 weights, than to let it spread.
        yield [*places, (stuck, Patch(_alike(step, widening[-1].key.name), None, cast_result()))]
    for around, holders in _places_to_wrap(stuck, step):
        symptoms = Symptoms(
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
        for remedy in (*remedies(symptoms), in_half("torch.float16", symptoms), in_half("torch.bfloat16", symptoms)):
            yield [*places, (stuck, Patch(frozenset([stuck.spot.name]), around, remedy, holders))]


def _alike(step: Step, name: str) -> frozenset[str]:
    return frozenset(other for each, other in step.names.items() if type(each) is type(step.module_named(name)))


def _widens(call: Call) -> bool:
    given, returned = ([dtype for path, dtype in call.dtypes.items() if path[0] == side] for side in ("in", "out"))
    return bool(given and not call.children and given[0] in HALVES and returned[:1] == [torch.float32])


def _places_to_wrap(stuck: Breakdown, step: Step) -> Iterator[tuple[str | None, Sequence[tuple[dict[str, Any], str]]]]:
    """A function that the module's own code calls, and then the whole module, for which None stands."""
    module, function = step.module_named(stuck.spot.name), stuck.spot.function
    author = module.loss_fn if stuck.spot.name == LOSS else type(module)
    package = str(getattr(author, "__module__", "")).partition(".")[0]
    if is_operator(function) and (called := library_function(stuck.error, package)):
        yield called
    # Nobody can edit the code of a stock module, and a failure in backward does not show who called an operator.
    elif function is not None and package != "torch" and not (is_operator(function) and stuck.phase == "backward"):
        yield name_of(function), ()
    yield None, ()


def _target(patch: Patch, step: Step) -> str:
    name, *others = sorted(patch.modules)
    modules = (
        f"every {type(step.module_named(name)).__name__}" if others else "loss_fn" if name == LOSS else label(name)
    )
    return f"{patch.function} in {modules}" if patch.function else modules


def _describe(breakdown: Breakdown, step: Step, recipe: str) -> Raise:
    spot, error = breakdown.spot, breakdown.error
    frames = [f"{frame.f_code.co_filename}:{line}" for frame, line in frames_of(error)]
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
        location=anonymous(frames[-1]) if frames else None,
    )
