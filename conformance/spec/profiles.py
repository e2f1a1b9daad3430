"""An op's profiles, fitted to what a kernel says that it supports."""

import copy
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from conformance.spec.op import Op, Profile

REAL_SIZE = "real_size"  # the profile of a shrunk problem at the size that its kernels were written for
PROMISES = ("repeatable", "batch_invariant", "past_int32")


@dataclass(frozen=True)
class Limits:
    """What a kernel gives up within a cell, and what it takes on. The fields are those of `supports`."""

    options: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    sizes: Mapping[str, Sequence[int]] = field(default_factory=dict)
    skip_profiles: Collection[str] = ()
    skip_checks: Collection[str] = ()
    backward: bool = True
    promises: Collection[str] = ()  # the checks that it asks for

    def profiles_of(self, op: Op) -> list[Profile]:
        return [profile for profile in op.profiles if profile.name not in self.skip_profiles]

    def fit(self, op: Op, profile: Profile) -> Profile:
        """The profile with every setting filled in, and within these limits."""
        settings = wanted_settings(op, profile)
        for name, sizes in self.sizes.items():
            settings[name] = min(sizes, key=lambda size: abs(size - settings[name]))
        for name, values in self.options.items():
            if settings[name] not in values:
                settings[name] = values[0]
        fitted = copy.copy(profile)
        fitted.settings = settings
        fitted.rerun = profile.rerun or profile.name == self.profiles_of(op)[0].name
        return fitted


def wanted_settings(op: Op, profile: Profile) -> dict[str, Any]:
    alone = {"world_size": 1} if op.shards else {}
    return {**alone, **op.sizes, **op.options, **op.data, **profile.settings}


def profile_at(op: Op, sizes: Mapping[str, Any]) -> Profile:
    """The op's first profile, at sizes that the user asked for."""
    finds = "a limit that only this size passes, or sums in half precision"
    return Profile(spelled(sizes), finds=finds, **op.profiles[0].settings | dict(sizes))


def spelled(sizes: Mapping[str, int]) -> str:
    return ",".join(f"{name}={length}" for name, length in sizes.items())
