"""What is found out about a failure by judging the kernel again in other ways."""

from collections.abc import Callable
from dataclasses import replace

from conformance.checking.onset import find_onsets
from conformance.checking.options import fewest_options
from conformance.checking.remedies import Symptoms, blame_tf32, cure_single_faults, find_workaround
from conformance.checking.verdict import CheckConfig
from conformance.results.model import Verdict

Attempt = Callable[[CheckConfig], Verdict]


def advise_on(
    failed: Verdict,
    symptoms: Symptoms,
    config: CheckConfig,
    attempt: Attempt,
    try_remedy: Attempt | None = None,
    *,
    onsets: bool = True,
) -> None:
    """It is written into `failed`. `try_remedy` may be a quicker way to judge the whole cell under one."""
    config = replace(config.after(failed), reports_figures=False)
    only_runs = replace(config, only_checks=("runs",), stops_early=True)
    failed.accepted_options = fewest_options(
        failed.accepted_options, config.limits, lambda limits: attempt(replace(only_runs, limits=limits))
    )
    blame_tf32(failed, config, attempt)
    failed.workaround = find_workaround(symptoms, failed, config, try_remedy or attempt)
    cure_single_faults(symptoms, failed, config, attempt)
    if onsets:
        find_onsets(failed, config, attempt)
