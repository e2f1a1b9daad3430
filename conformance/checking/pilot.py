"""A small trial run, which shows whether the kernel can afford an input that its reference can.

A kernel that pads a short dimension to a whole block, loops over a long one, or is given a large block, does far more
work than the reference.
"""

import copy
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from conformance.checking.observation import Caller
from conformance.checking.task import Task
from conformance.checking.variant import Forward, Tensors, Variant
from conformance.deriving.work import Counting
from conformance.oracle.runs import CannotJudgeError
from conformance.spec.op import Profile
from conformance.torch_state import eagerly

_SHORTEST, _PILOT_LENGTH = 128, 16
_LARGE_BLOCK = 512
# The elements that its forward pass may make at an effort of 1, and how many of them a call counts for.
# A long loop in Python is worth running once, in a named profile, but not again with every other change.
_NAMED, _SEARCHED = (150_000_000, 100), (40_000_000, 500)


@dataclass
class Counted(Variant):
    most: float = math.inf
    each_call: int = 0

    def prepare(self, model: nn.Module, inputs: Tensors, leaves: Tensors) -> Forward:
        def forward(tensors: Tensors) -> Mapping[str, Any]:
            with eagerly(), Counting() as self.counting:  # type: ignore[no-untyped-call]
                self.counting.most, self.counting.each_call = self.most, self.each_call
                return dict(model(tensors))

        return forward


def require_affordable(profile: Profile, task: Task, caller: Caller) -> None:
    """On the CPU, where some sizes have shrunk to make room for a long one, or where an option is large."""
    usual = task.op.sizes
    lengths = {size: profile.settings.get(size, length) for size, length in usual.items()}
    grown = [size for size, length in lengths.items() if length >= max(_SHORTEST, 2 * usual[size])]
    is_alone = caller.device.kind == "cpu" and caller.link.world_size == 1 and caller.most_programs == math.inf
    options = (value for name, value in profile.settings.items() if name.endswith(".option") and type(value) is int)
    is_lopsided = grown and any(lengths[size] < usual[size] for size in usual)
    if not (profile.is_derived and is_alone and (is_lopsided or max(options, default=0) >= _LARGE_BLOCK)):
        return
    longest = max(grown, key=lengths.__getitem__, default=None)
    length, short = (lengths[longest], max(_PILOT_LENGTH, min(usual[longest], _SHORTEST))) if longest else (1, 1)
    most, each_call = _SEARCHED if profile.is_searched else _NAMED
    most_per_length = most * max(1, task.config.effort) / length
    alone = {each: short for each in grown if lengths[each] == length}
    in_proportion = {each: max(1, lengths[each] * short // length) for each in grown}
    trials = [(short, alone), *[(short, in_proportion)] * (in_proportion != alone), (length, {})]
    for tried, sizes in trials:  # its indices may have no room
        pilot = copy.copy(profile)
        pilot.settings = {**profile.settings, **sizes}
        try:
            problem = replace(task.problem(pilot, "cpu"), backward=False)
            caller.observe(problem, {}, counted := Counted(most_per_length * tried, each_call))
            elements = counted.counting.elements
        except Exception:  # the input itself will show what is wrong
            continue
        if elements > counted.most:
            raise CannotJudgeError("it costs the kernel far more than the reference; raise effort")
        return
