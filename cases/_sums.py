"""What the profiles that are aimed at long sums share."""

from typing import Any

from conformance import Profile

HALF_SUMS = "parameter gradients summed in half precision"


def cancelling(name: str, **settings: Any) -> Profile:
    """The upstream gradient's mean changes sign along the long size, so that partial sums far exceed their total."""
    finds = "large partial sums that cancel, added up in half precision"
    return Profile(name, finds=finds, upstream_mean=0.5, upstream_swings=True, may_be_refused=True, **settings)
