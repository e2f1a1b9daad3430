"""The same rows in other batches: split up, among many more, and at the end of over 2³¹ elements."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from conformance.checking.checks.rerun import new_faults
from conformance.checking.checks.traits import note_differences
from conformance.checking.trial import ProfileTrial, Records, RunFailedError
from conformance.checking.variant import Forward, Tensors, Variant
from conformance.oracle.marks import Exact
from conformance.oracle.place import NeedsHostError
from conformance.oracle.reference import call_reference
from conformance.oracle.runs import CannotJudgeError, widened_truth
from conformance.results.failure import Failure
from conformance.spec import policy
from conformance.spec.op import Profile

_CROWD = 600  # rows
_MOST_IN_A_CROWD = 2**16  # elements
_INT32 = 2**31
_NO_ACCELERATORS = ("cpu", "xla")


@dataclass
class Regrouped(Variant):
    rows: int
    inputs: dict[str, int]  # the dimension that counts them, in each tensor that has one
    outputs: dict[str, int]

    def expects_output(self, name: str) -> bool:
        return name in self.outputs

    def expects_gradient(self, name: str) -> bool:
        return False

    def backward(self, roots: Sequence[Tensor], upstream: Sequence[Tensor], leaves: Tensors) -> None:
        return


@dataclass
class Split(Regrouped):
    def describe(self) -> str:
        return "with its rows in small batches"

    def prepare(self, model: nn.Module, inputs: Tensors, leaves: Tensors) -> Forward:
        def forward(tensors: Tensors) -> Mapping[str, Any]:
            cuts = [cut for cut in (1, 2, 4, 8, 16) if cut < self.rows]
            pieces = {name: tensors[name].tensor_split(cuts, dim) for name, dim in self.inputs.items()}
            calls = [
                model({**tensors, **{name: each[i].clone().contiguous() for name, each in pieces.items()}})
                for i in range(len(cuts) + 1)
            ]
            with torch.autocast(next(iter(tensors.values())).device.type, enabled=False):
                return dict(calls[0]) | {
                    n: torch.cat([each[n] for each in calls], dim) for n, dim in self.outputs.items()
                }

        return forward


@dataclass
class Crowded(Regrouped):
    copies: int

    def describe(self) -> str:
        return f"as the last of {self.rows * self.copies:,} rows"

    def prepare(self, model: nn.Module, inputs: Tensors, leaves: Tensors) -> Forward:
        def crowd(tensor: Tensor, dim: int) -> Tensor:
            many = tensor.detach().flip(dim).repeat([self.copies if at == dim else 1 for at in range(tensor.dim())])
            many.narrow(dim, -self.rows, self.rows).copy_(tensor)
            return many

        def forward(tensors: Tensors) -> Mapping[str, Any]:
            results = model({**tensors, **{name: crowd(tensors[name], dim) for name, dim in self.inputs.items()}})
            return dict(results) | {n: results[n].narrow(dim, -self.rows, self.rows) for n, dim in self.outputs.items()}

        return forward


@dataclass
class PastInt32(Crowded):
    """The other rows get an upstream gradient of zero, so the parameters' gradients are the profile's own."""

    def expects_gradient(self, name: str) -> bool:
        return True

    def backward(self, roots: Sequence[Tensor], upstream: Sequence[Tensor], leaves: Tensors) -> None:
        torch.autograd.backward(roots, upstream)


def other_batches(trial: ProfileTrial) -> Records | None:
    if not (found := _batch_of(trial)):
        return None
    copies = min(math.ceil(_CROWD / found.rows), _MOST_IN_A_CROWD // _largest(trial, found))
    variants = [
        Split(**vars(found)),
        *[Crowded(**vars(found), copies=copies)] * (copies > 1 and not trial.first.launches.programs),
    ]
    if not all(trial.gather(_rows_are_independent(trial, variants[0]))):
        return None
    records: Records = []
    for variant in variants:
        try:
            seen = trial.run_variant(variant)
        except RunFailedError:  # which sizes it takes is for the profiles to say
            continue
        note_differences(trial, "batch_invariant", seen, variant)
        likely = "a row reads from the rows around it, or a path for small or large batches is wrong"
        for record in new_faults(trial, replace(seen, complete=False), variant, likely, margin=policy.OTHER_ORDER):
            if isinstance(record, Failure) and isinstance(variant, Crowded):
                record.severity, record.starts_at = "at_scale", {"rows": variant.rows * variant.copies}
            records.append(record)
    return records if "batch_invariant" in trial.differences else None


def past_int32(trial: ProfileTrial) -> Records | None:
    if trial.caller.device.kind in _NO_ACCELERATORS:
        trial.skip("it needs an accelerator")
        return None
    found = _batch_of(trial)
    if not (found and trial.outlines.keys() <= {*found.outputs, *trial.problem.writable}):
        return None
    if not all(trial.gather(_rows_are_independent(trial, Split(**vars(found))))):
        return None
    variant = PastInt32(**vars(found), copies=_INT32 // _largest(trial, found) + 2)
    try:
        seen = trial.run_variant(variant)
    except RunFailedError as error:
        if not any(trial.gather(bool(error.seen.stopped and error.seen.stopped.out_of_memory))):
            raise
        trial.skip("the device has no room for it")
        return None
    return new_faults(trial, seen, variant, "an offset overflows a 32-bit integer", margin=policy.OTHER_ORDER)


def _batch_of(trial: ProfileTrial) -> Regrouped | None:
    """A guess from the shapes, which the reference has to bear out."""
    problem = trial.problem
    rows, fed = problem.op.batch(problem.profile, problem.operands, is_asked_for=bool(trial.limits.promises))
    if rows < 2 or any(rows in lengths for lengths in trial.limits.sizes.values()):
        return None
    inputs = {name: shape.index(rows) for name in fed if rows in (shape := problem.tensors[name].shape)}
    outputs = {name: each.shape.index(rows) for name, each in trial.outlines.items() if rows in each.shape}
    return Regrouped(rows, inputs, outputs) if inputs and outputs else None


def _largest(trial: ProfileTrial, batch: Regrouped) -> int:
    shapes = [
        *(trial.problem.tensors[n].shape for n in batch.inputs),
        *(trial.outlines[n].shape for n in batch.outputs),
    ]
    return max(1, *(shape.numel() for shape in shapes))


def _rows_are_independent(trial: ProfileTrial, variant: Regrouped) -> bool:
    op, expected = trial.problem.op, trial.expected
    assert expected is not None

    def regrouped(p: Profile, /, **tensors: Tensor) -> Mapping[str, Tensor]:
        reference: Any = lambda some: call_reference(op, p, Exact(), some)  # noqa: E731
        return variant.prepare(reference, tensors, {})(tensors)

    def find_out() -> bool:
        try:
            found = widened_truth(replace(trial.problem, op=replace(op, reference=regrouped), backward=False))[2].values
        except (CannotJudgeError, NeedsHostError):  # it does not take such batches
            return False
        pairs = [(found["output", name].double(), expected.screen["output", name].truth) for name in variant.outputs]
        return all(got.shape == true.shape and got.allclose(true, 1e-9, 1e-12, equal_nan=True) for got, true in pairs)

    return expected.fact(variant, find_out)
