"""What is observed of a kernel. It is no failure, unless the kernel has promised otherwise."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn

from conformance.checking.checks.rerun import new_faults
from conformance.checking.link import LocalLink
from conformance.checking.observation import Caller, Observation
from conformance.checking.trial import ProfileTrial, Records, dtype_names
from conformance.checking.variant import Forward, Tensors, Variant
from conformance.results.model import Trait
from conformance.torch_compat import operators_called

# A wrapper around the stock op may do these too.
_NO_WORK = frozenset(
    f"aten::{name}"
    for name in [
        "alias",
        "as_strided",
        "clone",
        "contiguous",
        "detach",
        "empty",
        "expand",
        "flatten",
        "item",
        "is_nonzero",
        "lift_fresh",
        "movedim",
        "permute",
        "reshape",
        "select",
        "slice",
        "squeeze",
        "t",
        "transpose",
        "unflatten",
        "unsqueeze",
        "view",
        "view_as",
    ]
)
KEEPS = "it keeps something from an earlier call"
_CAUSES: dict[Trait, str] = {
    "repeatable": "atomic additions, memory that was never written, or a generator of its own",
    "batch_invariant": "its order of summation, or its choice of path, follows the size of the batch",
}


@dataclass
class Again(Variant):
    def describe(self) -> str:
        return "called again"


@dataclass
class Recorded(Variant):
    def prepare(self, model: nn.Module, inputs: Tensors, leaves: Tensors) -> Forward:
        def forward(tensors: Tensors) -> Mapping[str, Any]:
            with operators_called() as self.operators:
                return dict(model(tensors))

        return forward


def call_again(trial: ProfileTrial) -> Records:
    trial.caller.device.seed(trial.problem.seed + trial.problem.seed_offset)
    seen = trial.run_variant(Again())
    note_differences(trial, "repeatable", seen, Again())
    return new_faults(trial, seen, Again(), KEEPS)


def note_differences(trial: ProfileTrial, trait: Trait, seen: Observation, variant: Variant) -> None:
    found = trial.differences.setdefault(trait, [])
    for (kind, name), count in seen.differences(trial.first).items():
        if kind == "gradient" or variant.expects_output(name):
            size = (seen.outputs if kind == "output" else seen.gradients)[name].numel()
            place = {"tensor": name, "phase": "forward" if kind == "output" else "backward"}
            remark = f"{count:,} of {size:,} elements"
            found.append(trial.failure("broken_promise", variant, remark=remark, likely=_CAUSES[trait], **place))


def repeatable(trial: ProfileTrial) -> Records:
    """Where it is promised, on every profile."""
    records = [] if "repeatable" in trial.differences else call_again(trial)
    return [*records, *trial.differences["repeatable"]]


def batch_invariant(trial: ProfileTrial) -> Records | None:
    return [*trial.differences["batch_invariant"]] if "batch_invariant" in trial.differences else None


def compare_with_stock(trial: ProfileTrial, stock: Any) -> bool | None:
    """Record the stock kernel's dtypes, and say whether this one called the same operators and no others."""
    problem = trial.problem
    with contextlib.suppress(Exception):  # only for comparison, so a stock kernel that raises leaves it blank
        trial.caller.device.seed(problem.seed + problem.seed_offset)
        seen = Caller(stock, trial.caller.device, LocalLink()).observe(problem, trial.outlines, theirs := Recorded())
        trial.dtypes.stock_outputs = dtype_names(seen.outputs)
        if seen.outputs and trial.first.outputs and trial.caller.link.world_size == 1:
            if any(kind == "output" for kind, _ in seen.differences(trial.first)):
                return False
            trial.caller.observe(problem, trial.outlines, ours := Recorded())
            work = [[name for name in each.operators if name not in _NO_WORK] for each in (ours, theirs)]
            return work[0] == work[1]
    return None
