"""The changes between two runs. docs/method/comparing.md states the rules."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from conformance.errors import UsageError
from conformance.gate.changes import Change, Comparison, Kind
from conformance.gate.growth import grown_errors, only_noise
from conformance.gate.speed import DEFAULT_SLOWDOWN, compare_speed
from conformance.report.diagnosis import explain
from conformance.results.failure import Failure, gist
from conformance.results.merge import differences
from conformance.results.model import TRAIT_WORDS, CellResult, Results, Trait
from conformance.spec.space import is_searched

Difference = tuple[Kind, str]
_MOST_NAMED = 3
# The value that a user would rather have, and the change that loses it.
_TRAITS: dict[Trait, tuple[bool, Kind]] = {
    "repeatable": (True, "not_repeatable"),
    "batch_invariant": (True, "not_batch_invariant"),
    "only_stock": (False, "only_stock"),
}


@dataclass(frozen=True)
class Shared:
    """What BASE's version of the suite tested an op with. With one version, None: everything is compared."""

    checks: set[str] | None = None
    profiles: set[str] | None = None

    def has(self, check: str | None = None, profile: str | None = None) -> bool:
        pairs = ((check, self.checks), (profile, self.profiles))
        return all(name is None or names is None or name in names for name, names in pairs)


def compare(
    base: Results, new: Results, required: Sequence[str] = (), slowdown: float = DEFAULT_SLOWDOWN
) -> Comparison:
    for name, results in (("BASE", base), ("NEW", new)):
        if results.partial:
            raise UsageError(f"{name} is a partial run, made with --quick; the gate needs a full one")
    if base.seed != new.seed:
        raise UsageError(f"BASE has seed {base.seed} and NEW has seed {new.seed}; run both with the same --seed")
    if base.shard and not (new.shard and (new.shard.index, new.shard.count) == (base.shard.index, base.shard.count)):
        part = f"{base.shard.index}/{base.shard.count}"
        raise UsageError(f"BASE is only shard {part}, and NEW is not; join its shards with `conformance report`")
    before, after = ({cell.id: cell for cell in results.cells} for results in (base, new))
    shared = _shared_by_op(base, new)
    changes = []
    for name, cell in (after | before | after).items():
        found = _differences(before.get(name), after.get(name), shared[cell.op])
        changes += [Change(cell, kind, detail) for kind, detail in found]
    slower, speed_notes = compare_speed(base, new, slowdown)
    way = "Run all the tests." if new.known_issues else "Finish it with --resume."
    objections = [] if new.complete else [f"NEW is incomplete: its run stopped early. {way}"]
    objections += [
        f"--require {device}: no {device} cell ran in NEW."
        for device in required
        if not any(cell.ran and cell.device == device for cell in new.cells)
    ]
    if not any(cell.ran for cell in new.cells):
        objections.append("Nothing was tested: no cell ran in NEW.")
    return Comparison(base, new, changes + slower, objections, [*_notes(base, new), *speed_notes])


def _notes(base: Results, new: Results) -> Iterator[str]:
    if differing := differences(base, new):
        yield f"The environments differ, which may explain a change. BASE against NEW: {'; '.join(differing)}."
    if base.suite_version != new.suite_version:
        yield "Only the checks and profiles that both versions of the suite have are compared."
    if not base.complete:
        yield "BASE is incomplete, so the cells that it did not reach count as new."
    if new.shard:
        yield f"NEW is only shard {new.shard.index}/{new.shard.count}. `conformance report` joins the shards."


def _shared_by_op(base: Results, new: Results) -> dict[str, Shared]:
    shared: dict[str, Shared] = defaultdict(Shared)
    if base.suite_version == new.suite_version:
        return shared
    tested: dict[str, tuple[set[str], set[str]]] = defaultdict(lambda: ({"runs"}, set()))
    for cell in base.cells:
        # A cell that stopped early shows only a part of what its suite had.
        if cell.status in ("pass", "fail"):
            checks, profiles = tested[cell.op]
            checks |= {*cell.checks, *_skipped(cell, "check")}
            profiles |= {*cell.profiles, *_skipped(cell, "profile")}
    shared.update({op: Shared(*names) for op, names in tested.items()})
    return shared


def _differences(old: CellResult | None, new: CellResult | None, shared: Shared) -> Iterator[Difference]:
    if new is not None and new.status == "error":
        yield "not_judged", (new.reason or "").partition("\n")[0]
    elif new is None or not new.ran:
        if old is not None and old.ran:
            now = f"{new.status}: {new.reason}" if new else "vanished"
            yield ("regressed" if old.status == "pass" and new else "coverage_lost"), f"{old.status} → {now}"
    elif old is None or not old.ran:
        was = old.status if old else "absent"
        if new.status == "pass":
            yield "added", f"{was} → pass"
        else:
            yield from _new_failures("new_failure", f"{was} → {new.status}", new, list(new.failures()), shared)
    else:
        yield from _status_differences(old, new, shared)
        if changed := list(dict.fromkeys(_changed_dtypes(old, new))):
            yield "dtype_changed", _some(changed)
        yield from _changed_traits(old, new)
        if grown := grown_errors(old, new):
            yield "error_grew", _some(grown)
        if lost := _lost_coverage(old, new, shared):
            yield "coverage_lost", f"it no longer runs {_some(lost)}"


def _status_differences(old: CellResult, new: CellResult, shared: Shared) -> Iterator[Difference]:
    lead = f"{old.status} → {new.status}"
    if new.status == "pass":
        if old.failing and not _lost_coverage(old, new, shared):
            yield "fixed", lead
    elif old.status == "pass":
        yield from _new_failures("regressed", lead, new, list(new.failures()), shared)
    elif old.status != new.status:
        fatal = [(name, failure) for name, failure in new.failures() if failure.fatal]
        yield from _new_failures("fails_differently", lead, new, fatal or list(new.failures()), shared)
    elif fresh := _only_in(new, old, shared):
        yield from _new_failures("fails_differently", lead, new, fresh, shared)
    elif mended := [name for name, _ in old.failures() if name in new.checks and not new.checks[name].failures]:
        yield "improved", f"it now passes {', '.join(dict.fromkeys(mended))}"


def _new_failures(
    kind: Kind, lead: str, cell: CellResult, failures: list[tuple[str, Failure]], shared: Shared
) -> Iterator[Difference]:
    compared = [(name, failure) for name, failure in failures if shared.has(name, failure.profile)]
    if not failures:
        yield kind, lead
        return
    check = (compared or failures)[0][0]
    sentence = explain(cell, check, [failure for name, failure in compared or failures if name == check])[0]
    others = [name for name in dict.fromkeys(name for name, _ in compared) if name != check]
    also = f"; it fails {', '.join(others)} too" if others else ""
    yield (kind if compared else "not_compared"), f"{lead}: {check}: {sentence}{also}"


def _only_in(new: CellResult, old: CellResult, shared: Shared) -> list[tuple[str, Failure]]:
    known = Counter(_symptom(*each, shared) for each in old.failures())
    # How far a cell gets before it is stopped depends on timing.
    reached = list(old.profiles)[:-1] if any(failure.fatal for _, failure in old.failures()) else None
    fresh = []
    for name, failure in new.failures():
        symptom = _symptom(name, failure, shared)
        was_reached = reached is None or failure.fatal or failure.profile in reached
        if known[symptom] <= 0 and was_reached and not only_noise(old, new, name, failure):
            fresh.append((name, failure))
        elif failure.kind == "other":  # an op's own check has only words, so its problems are counted
            known[symptom] -= 1
    return fresh


def _symptom(check: str, failure: Failure, shared: Shared) -> tuple[object, ...]:
    """A failure less its figures, which may differ between two runs of the same code."""
    if failure.fatal:
        return check, failure.signal, failure.raised and failure.raised.type
    place = (check, failure.profile, failure.tensor, failure.rank)
    if shared.checks is not None:  # another version of the suite may class it otherwise
        return *place[:-1], failure.raised and gist(str(failure.raised))
    return *place, failure.variant, *failure.cause


def _changed_dtypes(old: CellResult, new: CellResult) -> Iterator[str]:
    def wrong_in(cell: CellResult) -> set[str | None]:
        return {failure.profile for name, failure in cell.failures() if name in ("dtype", "grad_dtype")}

    corrected = wrong_in(old) - wrong_in(new)
    for name in (name for name in new.profiles if name in old.profiles and name not in corrected):
        for role, suffix in (("outputs", ""), ("gradients", ".grad")):
            was, now = (getattr(cell.profiles[name].dtypes, role) for cell in (old, new))
            yield from (f"{t}{suffix}: {was[t]} → {now[t]}" for t in now if t in was and was[t] != now[t])


def _lost_coverage(old: CellResult, new: CellResult, shared: Shared) -> list[str]:
    """A kernel must not get past the gate by narrowing its `supports`, nor an op by dropping a profile."""
    checks, profiles = _skipped(new, "check"), _skipped(new, "profile")
    refusals = {skip.name: skip.refusal for skip in new.skips if skip.refusal}
    if shared.checks is None and new.status == "pass":
        checks |= old.checks.keys() - new.checks.keys()
        profiles |= {name for name in old.profiles.keys() - new.profiles.keys() if not is_searched(name)}
    lost = [f"check {name}" for name in old.checks if name in checks - _skipped(old, "check")]
    lost += [
        f"profile {name}" + (f", on which it raises {refusals[name]}" if name in refusals else "")
        for name in old.profiles
        if name in profiles - _skipped(old, "profile")
    ]
    if old.searched and old.status == new.status == "pass":
        now = new.searched.inputs if new.searched else 0
        lost += [f"{old.searched.inputs - now} inputs of the search"] * (2 * now < old.searched.inputs)
    if old.searched and new.searched:
        lost += [f"{level}, which it refuses" for level in new.searched.refused if level in old.searched.taken]
    if old.status in ("pass", "fail"):
        never_tested = set() if shared.checks is None else _newly_asked_for(old, new)
        lost += sorted(_given_up(new) - _given_up(old) - never_tested)
    return lost


def _skipped(cell: CellResult, kind: str) -> set[str]:
    return {skip.name for skip in cell.skips if skip.kind == kind}


def _given_up(cell: CellResult) -> set[str]:
    """The sizes and options that `supports` replaced, such as width=1031."""
    return {f"{skip.name}={skip.wanted}" for skip in cell.skips if skip.kind == "setting"}


def _newly_asked_for(old: CellResult, new: CellResult) -> set[str]:
    """Of the settings that NEW gives up, those that only its version of the suite has."""
    tested: dict[str, bool] = defaultdict(bool)
    for name, profile in new.profiles.items():
        was = old.profiles.get(name)
        for setting, wanted in profile.given_up.items():
            same_size = was and setting in was.sizes and was.sizes[setting] == profile.sizes.get(setting)
            tested[f"{setting}={wanted}"] |= was is not None and not same_size
    return {setting for setting, was_tested in tested.items() if not was_tested}


def _changed_traits(old: CellResult, new: CellResult) -> Iterator[Difference]:
    for trait, (desirable, loss) in _TRAITS.items():
        was, now = old.observed.get(trait), new.observed.get(trait)
        if was is not None and now is not None and was != now:
            words = TRAIT_WORDS[trait]
            yield "trait_gained" if now == desirable else loss, f"{words[was]} → {words[now]}"


def _some(items: Sequence[str]) -> str:
    more = f"; and {len(items) - _MOST_NAMED} more" if items[_MOST_NAMED:] else ""
    return "; ".join(items[:_MOST_NAMED]) + more
