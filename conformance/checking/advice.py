"""What is found out about a failure by judging the kernel again in other ways."""

from collections.abc import Callable
from dataclasses import replace

from conformance.checking.onset import find_onsets
from conformance.checking.options import fewest_options
from conformance.checking.remedies import Trouble, blame_tf32, cure_single_faults, find_workaround
from conformance.checking.verdict import Terms
from conformance.results.model import Verdict

Attempt = Callable[[Terms], Verdict]


def advise_on(
    failed: Verdict,
    trouble: Trouble,
    terms: Terms,
    attempt: Attempt,
    try_remedy: Attempt | None = None,
    *,
    onsets: bool = True,
) -> None:
    """It is written into `failed`. `try_remedy` may be a quicker way to judge the whole cell under one."""
    terms = replace(terms.after(failed), reports_figures=False)
    failed.accepted_options = fewest_options(
        failed.accepted_options, terms.limits, lambda limits: attempt(replace(terms, limits=limits))
    )
    blame_tf32(failed, terms, attempt)
    failed.workaround = find_workaround(trouble, failed, terms, try_remedy or attempt)
    cure_single_faults(trouble, failed, terms, attempt)
    if onsets:
        find_onsets(failed, terms, attempt)
