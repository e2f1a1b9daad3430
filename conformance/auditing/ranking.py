"""What is known of each module, worst first."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

import torch

from conformance.auditing.cells import uses_in
from conformance.auditing.flow import Flow
from conformance.auditing.own_error import OwnError
from conformance.auditing.run import Call
from conformance.auditing.totals import finite
from conformance.auditing.watch import Key
from conformance.results.audit import ACCUSING, Dtypes, ModuleAudit
from conformance.results.privacy import anonymous
from conformance.spec.formats import dtype_name


def rank(flow: Flow, own: Mapping[str, Sequence[OwnError]]) -> list[ModuleAudit]:
    """The step must be borrowed, with the recipe's weights. Of equals, the one called first comes first."""
    calls = defaultdict(list)
    for call in flow.calls.values():
        calls[call.key.name].append(call)
    worst = {name: max(own[name], key=_badness) for name in calls}
    modules = [_describe(flow, each, order, worst[name], own[name]) for order, (name, each) in enumerate(calls.items())]
    return sorted(modules, key=lambda module: _badness(worst[module.name]), reverse=True)


def _badness(error: OwnError) -> tuple[bool, bool, float]:
    return error.verdict != "not_judged", error.verdict in ACCUSING, error.times_floor


def _describe(flow: Flow, calls: list[Call], order: int, worst: OwnError, errors: Sequence[OwnError]) -> ModuleAudit:
    def names(dtypes: Iterable[torch.dtype]) -> list[str]:
        return list(dict.fromkeys(map(dtype_name, dtypes)))

    def flowing(table: str, side: str) -> list[str]:
        return names(dtype for call in calls for path, dtype in getattr(call, table).items() if path[0] == side)

    def accumulated(table: Mapping[Key, float]) -> float | None:
        return finite(max((table[call.key] for call in calls if call.key in table), default=None))

    name, judged = calls[0].key.name, worst.verdict != "not_judged"
    parameters = dict(flow.step.module_named(name).named_parameters(name, recurse=False))
    return ModuleAudit(
        name=name,
        type=flow.step.type_of(name),
        order=order,
        parent=calls[0].parent.name if calls[0].parent else None,
        calls=len(calls),
        verdict=worst.verdict,
        reason=next((anonymous(error.reason) for error in errors if error.reason), None),
        times_floor=finite(worst.times_floor) if judged else None,
        own_error=finite(worst.relative) if judged else None,
        tensor=worst.tensor,
        output_error=accumulated(flow.output_errors),
        gradient_error=accumulated(flow.gradient_errors),
        dtypes=Dtypes(
            inputs=flowing("dtypes", "in"),
            parameters=names(each.dtype for each in parameters.values()),
            outputs=flowing("dtypes", "out"),
            output_gradients=flowing("gradient_dtypes", "out"),
            input_gradients=flowing("gradient_dtypes", "in"),
            parameter_gradients=names(
                flow.gradient_dtypes[each] for each in parameters if each in flow.gradient_dtypes
            ),
        ),
        rounded=worst.rounded,
        workaround=worst.cure.workaround,
        culprits=list(worst.cure.culprits),
        cured_times_floor=finite(worst.cure.times_floor),
        half_state=worst.half_state,
        forward_peak=flow.peaks.of(name, "forward"),
        backward_peak=flow.peaks.of(name, "backward"),
        cells=list(dict.fromkeys(use.cell.id for use in uses_in(calls, flow.step.device.type))),
    )
