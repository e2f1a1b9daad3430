"""A kernel that stores through pointers keeps within the tensors that it makes."""

from dataclasses import replace

from conformance.checking.checks.rerun import new_faults
from conformance.checking.checks.traits import KEEPS, Again
from conformance.checking.margins import Margins, RawStores
from conformance.checking.trial import ProfileTrial, Records


def needs_margins(trial: ProfileTrial) -> bool:
    """A further call shows whether the kernel stores through pointers, and bears the watching."""
    stores = RawStores()
    trial.caller.device.seed(trial.problem.seed + trial.problem.seed_offset)
    seen = replace(trial.caller, margins=lambda: stores).observe(trial.problem, trial.outlines, Again())
    if seen.complete:
        trial.note_writes(seen, Again())
        trial.overruns += [] if trial.has_own_draws else new_faults(trial, seen, Again(), KEEPS)
    return seen.complete and stores.were_seen()


def judge(trial: ProfileTrial) -> Records | None:
    return [*trial.overruns] if trial.overruns or trial.caller.margins is Margins else None
