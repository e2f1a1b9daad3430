"""The size from which a fault of scale shows, by bisection."""

import math
from collections.abc import Callable
from dataclasses import replace

from conformance.checking.verdict import CheckConfig
from conformance.results.failure import Failure
from conformance.results.model import Verdict
from conformance.spec.space import lengths_in

_CLOSE_ENOUGH = 1.5  # the failing length, over the passing one


def find_onsets(failed: Verdict, config: CheckConfig, attempt: Callable[[CheckConfig], Verdict]) -> None:
    """Set `starts_at`. For each fault and size, it searches on the shortest profile that fails."""
    for failures in failed.faults().values():
        if any(each.severity == "everyday" or each.fatal for _, each in failures):
            continue
        shortest: dict[str, tuple[int, str, Failure]] = {}
        for check, failure in failures:
            if (
                failure.severity == "at_scale"
                and not failure.starts_at
                and (longest := failed.longest_size(failure.profile))
            ):
                size, length = longest
                if size not in config.limits.sizes and length < shortest.get(size, (math.inf,))[0]:
                    shortest[size] = length, check, failure
        for size, (length, check, failure) in shortest.items():
            usual = next(iter(failed.profiles.values())).sizes[size]
            probe = replace(config, only_profiles=(str(failure.profile),), only_checks=(check,))
            onset = _bisected(size, usual, length, failure, probe, attempt)
            # A profile's other sizes may be so small that it fails later than the input that it was shrunk to.
            if (shrunk := lengths_in(name := failure.input or "").get(size, length)) < (onset or length):
                probe = replace(probe, only_profiles=(name,), found=(name,))
                onset = _bisected(size, usual, shrunk, failure, probe, attempt) or shrunk
            failure.starts_at = {size: onset} if onset else {}


def _bisected(
    size: str,
    passing: int,
    failing: int,
    failure: Failure,
    config: CheckConfig,
    attempt: Callable[[CheckConfig], Verdict],
) -> int | None:
    """None if it could not narrow them down."""
    given = passing, failing
    while failing > _CLOSE_ENOUGH * passing and passing < (length := _between(passing, failing)) < failing:
        verdict = attempt(resized := _at_length(config, size, length))
        raised = {each.raised is not None for _, each in verdict.failures()}
        if verdict.profiles.keys().isdisjoint(resized.only_profiles) or raised - {failure.raised is not None}:
            return None if (passing, failing) == given else failing  # the op or the kernel does not take this length
        if any(each.tensor == failure.tensor for _, each in verdict.failures()):
            failing = length
        else:
            passing = length
    return failing


def _at_length(config: CheckConfig, size: str, length: int) -> CheckConfig:
    """A limit would also hold for the first input, from which a searched one is made again."""
    (profile,) = config.only_profiles
    if profile not in config.found:
        return replace(config, limits=replace(config.limits, sizes={**config.limits.sizes, size: [length]}), found=())
    name = ",".join(f"{size}={length}" if each.startswith(f"{size}=") else each for each in profile.split(","))
    return replace(config, only_profiles=(name,), found=(name,))


def _between(low: int, high: int) -> int:
    """With three binary digits, so that it suits kernels that want a multiple of 8."""
    middle = math.sqrt(max(1, low) * high)
    step = 2 ** max(0, math.floor(math.log2(middle)) - 2)
    return int(round(middle / step) * step)
