"""All the factors of one task, less those that it skips."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any

from conformance.checking.search import calls
from conformance.checking.task import Task
from conformance.oracle.place import NeedsHostError, Place
from conformance.oracle.unread import has_idle_elements
from conformance.spec.op import Op, Profile, SearchedProfile
from conformance.spec.profiles import Limits, wanted_settings
from conformance.spec.space import LONGEST, Factor, Level, Space, size_factor

_UPSTREAM = ("upstream_mean", "upstream_scale")


def space_of(task: Task, device: str, place: Place) -> Space:
    op = task.op
    space = op.space() or _from_profiles(op)
    if not space.factors:
        return space
    try:
        first = task.problem(SearchedProfile(space.base, ()), device, place=place)
        outlines = (expected := task.oracle(first)).summary.outlines
    except NeedsHostError:
        return space_of(task, device, Place())
    roots = {name: each for name, each in outlines.items() if each.has_gradient}
    # Unless an argument says what is in use, an unread element is one of the data, such as the last key, and no NaN.
    is_told = op.has_lengths or not all(
        t.is_floating_point() and t.float().isfinite().all() for t in first.tensors.values()
    )
    is_idle = expected.fact("has idle elements", lambda: has_idle_elements(first))
    garbage = ["large", "nan"] if is_told or (is_idle and op.written(first.operands)) else ["large"] * is_idle
    factors = [
        *(each for each in space.factors if each.kind != "gradient" or task.config.limits.backward),
        *calls.factors(first, max((len(each.shape) for each in roots.values()), default=0), garbage),
        *[_upstream(list(roots))] * bool(roots),
        Factor("like", "profile", list(_like_profiles(op, space.base))),
    ]
    return replace(space, factors=factors)


def within(space: Space, op: Op, limits: Limits, failed: Collection[str], effort: float) -> Space:
    """A check that has `failed` already would only fail again."""
    skipped = {*limits.skip_profiles, *limits.skip_checks, *failed}
    skipped |= {name.partition("_")[0] for name in limits.skip_profiles if name.startswith("masked_")}
    factors, untried = [], dict(space.untried)
    for factor in space.factors:
        levels = [each for each in factor.levels if skipped.isdisjoint(each.like)]
        if factor.kind == "size" and not factor.is_asked_for:
            lengths, usual = lengths_allowed(factor.name, op, limits), op.sizes[factor.name]
            levels = [each for each in levels if lengths is None or each.settings[factor.name] in lengths]
            levels = [each for each in levels if each.settings[factor.name] <= max(usual, LONGEST * effort)]
        if len(levels) < len(factor.levels) and not failed and factor.kind == "size":
            cause = "the effort is below 1" if effort < 1 else "a profile is skipped or its sizes are limited"
            untried[factor.name] = f"some of its lengths are left out, since {cause}"
        factors += [replace(factor, levels=levels)] * bool(levels)
    return replace(space, factors=factors, untried=untried)


def lengths_allowed(size: str, op: Op, limits: Limits) -> Collection[int] | None:
    """Who skips a profile of some length has declared a limit, and only the other profiles show where it lies."""
    if size in limits.sizes:
        return limits.sizes[size]
    lengths = {each.name: each.settings.get(size, op.sizes[size]) for each in op.profiles}
    kept = {length for name, length in lengths.items() if name not in limits.skip_profiles}
    if not (given_up := set(lengths.values()) - kept):
        return None
    is_ragged = any(length % 8 for length in kept - {op.sizes[size], 1}) and min(given_up) > max(kept)
    return range(min(kept), max(kept) + 1) if is_ragged else kept


def _upstream(roots: list[str]) -> Factor:
    words = "the upstream gradient has a mean of 1"
    levels = [Level("upstream", "mean", words, {"upstream_mean": 1}, like=["upstream_mean"])]
    words, sparse = "the upstream gradient is mostly zero, and elsewhere negative", {"upstream.values": "sparse"}
    levels.append(Level("upstream", "sparse", words, sparse, like=["zero_rows"]))
    for name in roots[:4] if len(roots) > 1 else ():
        levels.append(Level("upstream", f"not {name}", f"{name} is not used in the loss", {"unused_output": name}))
    return Factor("upstream", "upstream", levels)


def _like_profiles(op: Op, base: Mapping[str, Any]) -> Iterator[Level]:
    """For running one that has values of its own at other sizes, if the kernel refuses its own."""
    for profile in (each for each in op.profiles if each.is_derived):
        settings = {name: value for name, value in profile.settings.items() if name not in op.sizes}
        if profile.upstream_mean or not settings.items() <= base.items():
            settings |= {name: getattr(profile, name) for name in (*_UPSTREAM, "upstream_swings", "finds")}
            settings["milder"] = [each for each in profile.milder if each.keys().isdisjoint(op.sizes)]
            words, severity = f'the values are those of "{profile.name}"', op.severity_of(profile)
            yield Level("like", profile.name, words, settings, severity=severity, like=[profile.name])


def _from_profiles(op: Op) -> Space:
    """An op file's profiles show which options, and which kinds of values, go together."""
    first = op.profiles[0]
    base = wanted_settings(op, first)
    ranges = op.size_ranges if op.size_ranges is not None else {name: (op.sizes[name], LONGEST) for name in op.sizes}
    sizes = [size_factor(name, base[name], each[0], each[1]) for name, each in ranges.items()]
    options = Factor("options", "option", list(_written(op, "options", op.options, base)))
    data = Factor("values", "values", list(_written(op, "values", op.data, base)))
    return Space([*sizes, options, data], base={**base, **{name: getattr(first, name) for name in _UPSTREAM}})


def _written(op: Op, factor: str, names: Collection[str], base: Mapping[str, Any]) -> Iterator[Level]:
    def changes(profile: Profile) -> dict[str, Any]:
        own = wanted_settings(op, profile)
        return {name: own[name] for name in names if own[name] is not base[name] and own[name] != base[name]}

    alike: dict[str, list[Profile]] = {}
    for profile in (each for each in op.profiles if changes(each) and not each.upstream_swings):
        alike.setdefault(repr(changes(profile)), []).append(profile)
    for profile, *others in alike.values():
        settings = changes(profile)
        words = ", ".join(f"{name} is {value!r}" for name, value in settings.items())
        settings |= {"upstream_scale": profile.upstream_scale} if factor == "values" else {}
        severity = op.severity_of(Profile("", **{**op.profiles[0].settings, **settings}))
        yield Level(
            factor, profile.name, words, settings, severity=severity, like=[each.name for each in (profile, *others)]
        )
