"""The `supports.options` that would declare what a kernel refuses."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from conformance.results.model import Verdict
from conformance.spec.profiles import Limits

Options = dict[str, list[Any]]


def accepted_options(failed: Verdict, by_profile: Mapping[str, Mapping[str, Any]], limits: Limits) -> Options:
    """Empty unless each failing profile has an option's value with which the kernel has never passed."""
    failures = [failure for _, failure in failed.failures()]
    taken: Options = defaultdict(list)
    for profile, options in by_profile.items():
        for name, value in options.items():
            if value not in taken[name] and all(each.profile != profile for each in failures):
                taken[name].append(value)
    found: Options = {}
    for failure in failures:
        options = by_profile.get(failure.profile or "", {})
        if not (untaken := [name for name, value in options.items() if taken[name] and value not in taken[name]]):
            return {}
        if failure.kind == "not_a_drop_in" or (failure.kind, failure.phase) == ("raised", "forward"):
            found |= {name: taken[name] for name in untaken}
    return found and {name: list(values) for name, values in limits.options.items()} | found


def fewest_options(options: Options, limits: Limits, attempt: Callable[[Limits], Verdict]) -> Options:
    """A refused profile may set several options, of which the kernel takes some."""

    def suffices(options: Options) -> bool:
        runs = attempt(replace(limits, options=options)).checks.get("runs")
        return runs is not None and not runs.failures

    if not options or not suffices(options):
        return {}
    for name in [name for name in options if name not in limits.options]:
        fewer = {other: values for other, values in options.items() if other != name}
        if fewer != limits.options and suffices(fewer):
            options = fewer
    return options
