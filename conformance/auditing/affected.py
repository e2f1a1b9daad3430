"""Which known issues apply to a model: those that its own calls show, or are large enough for."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from conformance import cases
from conformance.auditing.cells import Use, cell_at, uses_in
from conformance.auditing.flow import Flow
from conformance.auditing.own_error import OwnError
from conformance.auditing.workarounds import Patched
from conformance.matrix.known_issues import Entry, built_in_issues
from conformance.results.audit import ACCUSING, KnownCell, KnownHere, label
from conformance.results.model import Environment
from conformance.spec.cell import Cell

_OF_GRADIENTS = {"backward", "loss_scale", "strided"}
_NEARLY = 0.25  # of the size where an issue starts: from there on, it may explain why a module is accused


def known_cells(
    mixed: Patched[Flow], own: Mapping[str, Sequence[OwnError]], environment: Environment
) -> Iterator[KnownCell]:
    flow, device = mixed.run, mixed.run.step.device.type
    entries = [issue.entry for issue in built_in_issues(cases.op_names()) if issue.holds_in(environment)]
    found: dict[Cell, dict[str, KnownHere]] = defaultdict(dict)

    def note(cell: Cell, entry: Entry, module: str, because: str) -> None:
        known = KnownHere(reason=entry.reason, link=entry.link, module=module, because=f"{label(module)} {because}")
        found[cell].setdefault(entry.reason, known)

    for stuck in mixed.breakdowns:
        if cell := cell_at(stuck.spot, stuck.autocast, device):
            found.setdefault(cell, {})
            for entry in (each for each in entries if each.selects(cell) and "runs" in (each.check or ())):
                if any(text in str(stuck.error) for text in entry.message or [""]):
                    note(cell, entry, stuck.spot.name, "raises so")
    with_gradients = {call.key.name for call in flow.calls.values() if call.gradient_dtypes}
    for use in uses_in(flow.calls.values(), device):
        found.setdefault(use.cell, {})
        for entry in (each for each in entries if each.selects(use.cell)):
            needs_gradients = entry.check and set(entry.check) <= _OF_GRADIENTS
            if (use.module in with_gradients or not needs_gradients) and (why := _why(entry, use, own[use.module])):
                note(use.cell, entry, use.module, why)
    for cell, known in found.items():
        flags = f"--op {cell.op} --kernel {cell.kernel} --dtype {cell.dtype} --autocast {cell.autocast}"
        command = f"conformance run {flags} --device {cell.device} --world-size 1"
        yield KnownCell(id=cell.id, command=command, known=list(known.values()))


def _why(entry: Entry, use: Use, errors: Sequence[OwnError]) -> str | None:
    shares = {name: use.measures.get(name, 0) / start for name, start in entry.starts_at.items()}
    for name in (name for name, share in shares.items() if share >= 1):
        return f"has {name} = {use.measures[name]:,.0f}, and it starts at {entry.starts_at[name]:,}"
    accused = [error for error in errors if error.verdict in ACCUSING and _may_come_from(error, use)]
    is_accused = any(set(entry.check or ()) & (_OF_GRADIENTS if each.in_backward else {"forward"}) for each in accused)
    return "is accused of such an error" if is_accused and max(shares.values(), default=1) >= _NEARLY else None


def _may_come_from(error: OwnError, use: Use) -> bool:
    culprits = [each.function for each in error.cure.culprits]
    return not error.rounded and (not culprits or use.function in culprits)
