"""An audit from start to end: the fp32 run, the run in the recipe, the replays and the search."""

import functools
import math
from collections import defaultdict
from collections.abc import Sequence
from contextlib import AbstractContextManager

import torch

from conformance.auditing.affected import known_cells
from conformance.auditing.baseline import Baseline
from conformance.auditing.casting import Casting, like
from conformance.auditing.flow import Flow
from conformance.auditing.notes import notes_on_model, notes_on_reference, notes_on_result
from conformance.auditing.own_error import Judge, OwnError
from conformance.auditing.ranking import rank
from conformance.auditing.replay import Evidence
from conformance.auditing.result import Audit
from conformance.auditing.run import Run
from conformance.auditing.search import Search
from conformance.auditing.step import BadModelError, Step, refuse_batch_as_argument
from conformance.auditing.totals import total_error, underflow_share
from conformance.auditing.watch import Patch
from conformance.auditing.workarounds import Patched, run_patched
from conformance.borrowing import borrowed
from conformance.devices.environment import describe_environment
from conformance.results.audit import FirstNotFinite, ModuleAudit, TotalError, Underflow
from conformance.spec.formats import FP16, FP32, dtype_name
from conformance.spec.precision import NAMED, Precision
from conformance.torch_compat import compiled_calls, without_recomputation
from conformance.torch_state import BLOCKS, TF32, borrowed_state, eagerly
from conformance.version import VERSION

_BACK_OFF = 16  # what a loss scale that overflows is divided by


def audit_step(step: Step, recipe: str, budget: float, search: bool, seed: int) -> Audit:
    casting = Casting(step, NAMED[recipe])
    is_fp32 = FP32 in casting.formats
    if is_fp32:
        _require_fp64(step)
    # Recomputation would look like further calls of each module.
    with borrowed_state(step.devices, [*BLOCKS, TF32]), without_recomputation(), eagerly():
        with compiled_calls(step) as compiled:
            fp32 = run_patched(functools.partial(_baseline, step, seed), step, "fp32")
        if (baseline := fp32.run).breakdown:
            refuse_batch_as_argument(step)
        with casting.applied():
            scale = baseline.loss_scale(casting.half) if FP16 in casting.formats else 1.0
            mixed = run_patched(functools.partial(_flow, casting, baseline, scale), step, recipe)
            flow, finished = mixed.run, not (mixed.run.breakdown or baseline.breakdown)
            error = total_error(flow, baseline, flow.loss_scale) if finished else None
            underflow = _underflow(casting, baseline, mixed) if error and error.worse < math.inf else None
            not_finite = _not_finite(flow, error)
            flow.gradients = {}
            own = _own_errors(casting, fp32, mixed)
            modules = rank(flow, own)
            cured_error = _cured_error(casting, baseline, mixed, modules) if finished else None
        keep, over_budget = None, error is not None and not error.within(budget)
        sensitive = [each.rounded for each in modules if each.accused and each.rounded]
        if search and finished and (over_budget or sensitive) and not is_fp32 and baseline.is_finite:
            half_only = {name for patch in fp32.patches for name in patch.modules}
            finder = Search(casting, baseline, mixed.patches, flow.loss_scale, budget)
            keep = finder.find(own, half_only) if over_budget else finder.keeping(sensitive)
        environment = describe_environment([])
        cells = list(known_cells(mixed, own, environment))
    # What only the fp32 run had to get past is no fault of the recipe.
    raises = [each for each in fp32.raises if is_fp32 or not each.workaround]
    hopeless = [(each.module, each.function) for each in raises]
    raises += [each for each in mixed.raises if not is_fp32 and (each.module, each.function) not in hopeless]
    notes = [
        *notes_on_model(casting, recipe, is_compiled=bool(compiled)),
        *notes_on_reference(fp32, is_recipe=is_fp32),
        *(notes_on_result(casting, baseline, modules, over_budget and not not_finite) if finished else ()),
    ]
    return Audit(
        suite_version=VERSION,
        environment=environment,
        model=step.type_of(""),
        recipe=recipe,
        device=step.device.type,
        seed=seed,
        loss=baseline.loss_source,
        budget=budget,
        ok=not raises and not over_budget and not any(each.accused for each in modules),
        raises=raises,
        not_finite=not_finite,
        underflow=underflow,
        error=error,
        keep_in_fp32=keep,
        notes=notes,
        cells=cells,
        modules=modules,
        little_room=[] if not_finite and not_finite.reaches_result else flow.peaks.little_room(),
        cured_error=cured_error,
    )


def _require_fp64(step: Step) -> None:
    """Without it no module could be judged, and the audit would pass."""
    for device in step.devices:
        try:
            torch.zeros(1, dtype=torch.float64, device=device)
        except (TypeError, RuntimeError):
            raise BadModelError(f"fp32 is judged against fp64, which {device} lacks; audit it on the CPU") from None


def _baseline(step: Step, seed: int, patches: Sequence[Patch]) -> Baseline:
    baseline, casting = Baseline(step, patches, seed), Casting(step, Precision())
    with casting.applied():
        baseline.execute(step.fresh_arguments(casting.input_dtype), None)
    return baseline


def _flow(casting: Casting, baseline: Baseline, loss_scale: float, patches: Sequence[Patch]) -> Flow:
    flow = Flow(baseline, casting.originals, patches, loss_scale)
    _execute(flow, casting, loss_scale)
    flow.look_at_gradients()
    if flow.first_not_finite and flow.first_not_finite.phase == "backward" and loss_scale > 1:
        return _flow(casting, baseline, max(1, loss_scale / _BACK_OFF), patches)
    return flow


def _execute(run: Run, casting: Casting, loss_scale: float) -> None:
    """With the recipe's parameters, and with state that this run may change as it likes."""
    with _own_state(casting.step):
        run.execute(casting.step.fresh_arguments(casting.input_dtype), casting.autocast, loss_scale)


def _own_state(step: Step) -> AbstractContextManager[None]:
    return borrowed(step, lambda parameter: parameter, lambda buffer: like(buffer, torch.clone))


def _own_errors(casting: Casting, fp32: Patched[Baseline], mixed: Patched[Flow]) -> dict[str, list[OwnError]]:
    flow, step = mixed.run, casting.step
    judge = Judge(Evidence(fp32.run, flow, flow.loss_scale), fp32, mixed, casting.formats, casting.rounded())
    found = {key: judge.own_error(key) for key in flow.calls}
    fp32.run.forget_activations()
    unjudged = [key for key, error in found.items() if error.verdict == "not_judged"]
    # A router may choose otherwise in fp32, and a module may need what its caller set on it. The recipe's own values
    # then serve, in the state that its run leaves.
    if unjudged and not (flow.breakdown or fp32.run.breakdown or flow.first_not_finite):
        with _own_state(step):
            values = Baseline(step, mixed.patches, flow.seed)
            values.execute(step.fresh_arguments(casting.input_dtype), casting.autocast, flow.loss_scale)
            judge = Judge(Evidence(values, values, 1.0), fp32, mixed, casting.formats, {})
            found |= {key: judge.own_error(key) for key in unjudged}
    by_name = defaultdict(list)
    for key, error in found.items():
        by_name[key.name].append(error)
    return by_name


def _cured_error(
    casting: Casting, baseline: Baseline, mixed: Patched[Flow], modules: Sequence[ModuleAudit]
) -> TotalError | None:
    """A replay does not show whether the rest of the model can take what a cured module passes on."""
    cures = [
        Patch(frozenset([each.name]), None, each.workaround) for each in modules if each.accused and each.workaround
    ]
    if not cures:
        return None
    _execute(run := Run(casting.step, [*mixed.patches, *cures], baseline.seed), casting, mixed.run.loss_scale)
    return total_error(run, baseline, mixed.run.loss_scale)


def _underflow(casting: Casting, baseline: Baseline, mixed: Patched[Flow]) -> Underflow | None:
    if FP16 not in casting.formats or not baseline.gradients:
        return None
    scaled, mixed.run.gradients = underflow_share(mixed.run, baseline), {}
    _execute(unscaled := Run(casting.step, mixed.patches, baseline.seed), casting, 1.0)
    return Underflow(unscaled=underflow_share(unscaled, baseline), scaled=scaled, loss_scale=mixed.run.loss_scale)


def _not_finite(flow: Flow, error: TotalError | None) -> FirstNotFinite | None:
    if (seen := flow.first_not_finite) is None:
        return None
    return FirstNotFinite(
        module=seen.name,
        phase=seen.phase,
        tensor=seen.tensor,
        kind=seen.kind,
        dtype=dtype_name(seen.dtype),
        in_fp32_too=seen.in_fp32_too,
        reaches_result=error is None or error.worse == math.inf,
    )
