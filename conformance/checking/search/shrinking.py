"""Taking a failing input back toward the example, for as long as it still fails."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

from conformance.checking.search.pairs import Point
from conformance.checking.search.tries import Tries
from conformance.checking.verdict import ProfileReport
from conformance.spec.op import Op, Profile, SearchedProfile
from conformance.spec.profiles import wanted_settings
from conformance.spec.severity import rank
from conformance.spec.space import VARIED, Factor, Level, Space, lengths_in, size_level

_LONG = 1024


def explained(point: Point, tries: Tries) -> ProfileReport:
    """The report of the plainest input like that failing one."""
    space, inputs = tries.space, tries.inputs
    # Every input runs under no_grad, and an earlier call may spoil all later ones, so neither would seem needed.
    failed = tries.failures[inputs.profile(point).name].checks_failed
    needed = {each.factor: each for each in tries.inference if failed <= {*each.like}}
    needed = needed if tries.fails({**point, **needed}) else {}
    point = _shrunk({**point, **needed}, needed, tries)
    told = dict(point)
    for size in (size for size in space.true_lengths if size in point):
        true_length = space.true_lengths[size]
        true = size_level(size, true_length(point[size].settings[size]), true_length(inputs.usual[size]))
        told[size] = replace(point[size], words=true.words, severity=true.severity)
    name, needs = inputs.profile(point).name, SearchedProfile(space.base, [*told.values()]).needs
    report = tries.failures[name]
    wrong = {failure.label for check in report.checks.values() for failure in check.failures}
    return replace(report, when=replace(needs, input=name, words=needs.words or [space.base_words], tensors=wrong))


def _shrunk(point: Point, needed: Point, tries: Tries) -> Point:
    by_name, tried = {each.name: each for each in tries.space.factors}, {frozenset(point.values())}

    def plainer(point: Point) -> Iterator[Point]:
        # A failing input costs far more than a passing one, and most failures need none of the ways of calling.
        yield plainly(point)
        longest_first = sorted(point, key=lambda name: (-_length(point[name]), -rank(point[name].severity)))
        # Each step at a dear size costs as much again, so that size is settled first.
        is_dear = tries.inputs.work(point) > tries.usual_work
        for names in (longest_first[:is_dear], longest_first):
            yield from ({name: level for name, level in point.items() if name != dropped} for dropped in names)
            for name in (name for name in names if name in by_name):
                yield from ({**point, name: each} for each in _milder(point[name], by_name[name]))

    def still_fails(other: Point) -> bool:
        is_new = (key := frozenset(other.values())) not in tried
        tried.add(key)
        return is_new and tries.inputs.is_affordable(other) and needed.items() <= other.items() and tries.fails(other)

    while (other := next(filter(still_fails, plainer(point)), None)) is not None:
        point = other
    return point


def plainly(point: Point) -> Point:
    """The same input, called as the example is."""
    return {name: level for name, level in point.items() if not level.is_of_the_call}


def _length(level: Level) -> int:
    length = level.settings.get(level.factor)
    return length if type(length) is int else 0


def _milder(level: Level, factor: Factor) -> list[Level]:
    """The shortest of each class of lengths and the long powers of two, or the later members of its group of values."""
    if factor.kind == "size":
        shorter = sorted(
            (each for each in factor.levels if 8 < _length(each) < _length(level)), key=_length, reverse=True
        )
        powers = (each for each in shorter if _length(each) > _LONG and _length(each).bit_count() == 1)
        return sorted({*{each.group or each.name: each for each in shorter}.values(), *powers}, key=_length)
    group = [each for each in factor.levels if each.group and each.group == level.group]
    return group[group.index(level) + 1 :] if factor.kind == "values" and level in group else []


def point_like(profile: Profile, op: Op, space: Space) -> Point:
    """The input of the space that is nearest to a named profile."""
    own = wanted_settings(op, profile) | {
        "upstream_mean": profile.upstream_mean,
        "upstream_scale": profile.upstream_scale,
    }
    point = {}
    for factor in (each for each in space.factors if each.kind != "profile"):
        if factor.kind == "size" and own[factor.name] != (usual := space.base.get(factor.name, op.sizes[factor.name])):
            point[factor.name] = size_level(factor.name, int(own[factor.name]), usual)
        same = (each for each in factor.levels if factor.kind != "size" and each.settings.items() <= own.items())
        alike = (each for each in factor.levels if profile.name in each.like)
        varied = (each for each in factor.levels if each.name == VARIED and profile.is_derived)
        if level := next(itertools.chain(same, alike, varied), None):
            point[factor.name] = level
    return point


def point_named(name: str, op: Op, space: Space) -> Point:
    """The reverse of `spelled`."""
    point = {level.factor: level for each in space.factors for level in each.levels if f",{level}," in f",{name},"}
    for size, length in lengths_in(name).items():
        if size in op.sizes:
            point[size] = size_level(size, length, space.base.get(size, op.sizes[size]))
    return point
