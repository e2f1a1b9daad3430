"""An op's profiles, fitted to what a kernel says that it supports."""

import copy

from conformance.api.op import Op, Profile
from conformance.matrix.schema import Supports


def selected_profiles(op: Op, supports: Supports) -> list[Profile]:
    return [profile for profile in op.profiles if profile.name not in supports.skip_profiles]


def fit_profile(op: Op, profile: Profile, supports: Supports) -> tuple[Profile, list[str]]:
    """The profile with every setting filled in, and what `supports` made it give up."""
    settings, given_up = {**op.sizes, **op.options, **op.data, **profile.settings}, []
    nearest = {name: min(sizes, key=lambda size: abs(size - settings[name])) for name, sizes in supports.sizes.items()}
    allowed = {name: values[0] for name, values in supports.options.items() if settings[name] not in values}
    for name, value in (nearest | allowed).items():
        if value != settings[name]:
            given_up.append(f"{name}={settings[name]} (ran with {value})")
            settings[name] = value
    fitted = copy.copy(profile)
    fitted.settings = settings
    fitted.rerun = profile.rerun or profile.name == selected_profiles(op, supports)[0].name
    return fitted, given_up
