"""What became of a fault in each version that ran its cells."""

from collections.abc import Mapping, Sequence

from conformance.report.table import Entry, Table, grouped, lineage, plainest_first
from conformance.results.failure import Failure

Faults = Mapping[Entry, Sequence[tuple[str, Failure]]]
# Where the cells of one version differ, the first of these speaks for it.
OUTCOMES = {
    "fails": "fails",
    "fixed": "fixed",
    "not_yet": "not yet there",
    "absent": "passes",  # with another processor, seed or suite, so torch may not be the cause
    "untold": "cannot tell",
}


def history_of(table: Table, faults: Faults) -> dict[str, dict[str, list[Entry]]]:
    """The cells that ran, by the label of their version and device, and then by outcome."""
    failing = grouped(faults, lambda entry: entry.cell.id)
    devices = {entry.cell.device for entry in faults}

    def outcome(entry: Entry) -> str:
        seen = failing[entry.cell.id]
        if entry in faults:
            return "fails"
        if not any(_would_have_shown(entry, other, *each) for other in seen for each in faults[other]):
            return "untold"
        ages = [table.editions.index(other.edition) for other in seen if lineage(other) == lineage(entry)]
        return "absent" if not ages else "fixed" if min(ages) < table.editions.index(entry.edition) else "not_yet"

    def label(entry: Entry) -> str:
        return entry.edition.label + (f" on {entry.cell.device}" if len(devices) > 1 else "")

    tested = (entry for name in failing for entry in table.by_id[name] if entry.cell.status != "not_run")
    by_age = sorted(plainest_first(tested), key=lambda entry: table.editions.index(entry.edition))
    outcomes = {name: grouped(own, outcome) for name, own in grouped(by_age, label).items()}
    return {name: {each: own[each] for each in OUTCOMES if each in own} for name, own in outcomes.items()}


def _would_have_shown(entry: Entry, other: Entry, check: str, failure: Failure) -> bool:
    """Whether `entry` passed the check and the input on which `other` has that failure."""
    cell = entry.cell
    skipped = {(skip.kind, skip.name) for skip in cell.skips}
    if not cell.ran or skipped & {("check", check), ("profile", failure.profile)}:
        return False
    if cell.status == "pass" and entry.edition.results.suite_version == other.edition.results.suite_version:
        return True
    in_the_way = (
        each.fatal or (name in (check, "runs") and each.profile == failure.profile) for name, each in cell.failures()
    )
    return check in cell.checks and failure.profile in (None, *cell.profiles) and not any(in_the_way)
