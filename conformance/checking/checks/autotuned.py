"""Each configuration of a kernel under `triton.autotune`, and not only the one that would win today."""

from dataclasses import dataclass

from conformance.checking.checks.rerun import new_faults, rerun
from conformance.checking.trial import ProfileTrial, Records, RunFailedError
from conformance.checking.variant import Variant


@dataclass
class Configured(Variant):
    configuration: int
    words: str = ""

    def describe(self) -> str:
        return f"with {self.words or f'configuration {self.configuration}'}"


@dataclass
class Tuning(Variant):
    tunes = True

    def describe(self) -> str:
        return "on the call that tunes it"


def judge(trial: ProfileTrial) -> Records | None:
    """On the example and at each other size. The plain call has had the first."""
    is_resized = not trial.problem.op.sizes.items() <= trial.profile.settings.items()
    choices = max(trial.gather(trial.first.launches.choices))
    if choices < 2 or not (trial.profile.rerun or is_resized):
        return None
    likely = "the tuner's trial runs change what the kernel reads; name that in reset_to_zero or restore_value"
    records = rerun(trial, Tuning(), likely) if trial.profile.rerun else []
    for number in sorted({choices // 2, choices - 1}) if trial.profile.is_searched else range(1, choices):
        try:
            seen = trial.run_variant(Configured(number))
            records += new_faults(trial, seen, Configured(number, str(seen.launches)))
        except RunFailedError as error:
            words = Configured(number, str(error.seen.launches)).describe()
            records += [
                each.model_copy(update={"message": f"{words}, {each.message}"}) for each in error.seen.breakdowns
            ]
    return records
