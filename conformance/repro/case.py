"""The facts that a repro script is specialised to."""

import contextlib
from dataclasses import replace
from typing import Any

import torch

from conformance.checking.checks.between_calls import Another, Interrupted, Updated
from conformance.checking.checks.nan_and_inf import PoisonedOperand
from conformance.checking.checks.ranks import Reduced
from conformance.checking.checks.strided import StridedInputs
from conformance.checking.checks.traits import Again
from conformance.checking.subject import Subject
from conformance.checking.variant import STEPS, Variant
from conformance.oracle.problem import OTHER_CALL, RANK_STRIDE, Problem, upstream_offset
from conformance.oracle.reference import outlines_of
from conformance.results.failure import Failure
from conformance.results.model import CellResult
from conformance.spec.axes import processes
from conformance.spec.budget import Bound


class Case:
    def __init__(self, cell: CellResult, kernel: Any, problem: Problem, variant: Variant, timeout: float) -> None:
        check, failure = cell.failure_to_show()
        op, precision, posed = problem.op, problem.allowance.precision, variant.pose(problem)

        # Where it runs
        self.device, self.world_size, self.ranks = cell.device, cell.world_size, processes(cell.device, cell.world_size)
        self.shards, self.has_group = dict(op.shards), self.ranks > 1 or bool(op.shards)
        self.spawns = self.has_group or cell.status == "crash"
        self.timeout = timeout if self.ranks > 1 or cell.status == "timeout" else None
        self.tf32 = precision.products == "tf32"

        # The operands
        self.seed, self.rank_stride = posed.seed, RANK_STRIDE * problem.op.differs_by_rank(problem.profile)
        self.is_another, self.updated = isinstance(variant, Another), isinstance(variant, Updated)
        self.other_seed = problem.seed if self.is_another else problem.seed + OTHER_CALL
        self.interrupted = variant.after if isinstance(variant, Interrupted) else None
        self.poisoned = variant.name if isinstance(variant, PoisonedOperand) else None
        floats = {name: tensor for name, tensor in problem.tensors.items() if tensor.is_floating_point()}
        self.dtypes = {name: tensor.dtype for name, tensor in floats.items()}
        largest = problem.allowance.largest_operand
        self.clamp = largest if any((each.float().abs() == largest).any() for each in floats.values()) else None
        self.fed, self.parameters = problem.named("input", "constant"), problem.named("parameter")
        self.buffers = problem.named("buffer")
        self.differentiable = [name for name in problem.differentiable if variant.requires_grad(name)]
        outputs = outlines_of(replace(problem, backward=False))
        self.upstream_seeds = {name: posed.seed + upstream_offset(name) for name in outputs}
        self.repeats_inputs = isinstance(variant, StridedInputs) and posed.operands is not problem.operands

        # How the kernel is called
        self.is_module, self.has_call_module = op.is_module(kernel), op.call_module is not None
        self.state_paths, self.module_dtype = _state_paths(kernel, problem), precision.weights.dtype
        self.autocast = precision.autocast.dtype if precision.autocast else None
        self.steps = [step for step in STEPS if getattr(type(variant), step) is not getattr(Variant, step)]
        self.follows_a_call = bool(self.steps) or isinstance(variant, Again)
        self.reduces = isinstance(variant, Reduced)

        # What to look at
        self.kind = "own_check" if check in op.checks and not failure.bound else failure.kind
        self.random = op.recover is not None or self.kind == "own_check"
        self.tensor, self.rank, self.reduced = failure.tensor or "", failure.rank or 0, failure.reduced
        self.of_gradient, self.bound = failure.phase == "backward", failure.bound is not None
        bound = failure.bound or Bound()
        self.limit, self.elements, self.overflows_at = float(f"{bound.limit:.3g}"), bound.elements, bound.overflows_at
        self.bias = bound.part if bound.part in ("shift", "outward") else None
        self.label, self.allowed = (f"{failure.label}:", []) if self.bound else _fact_at_issue(failure, problem)


def _fact_at_issue(failure: Failure, problem: Problem) -> tuple[str, list[object]]:
    """Its name, and the values that it may have."""
    name, allowance = failure.tensor or "", problem.allowance
    match failure.kind:
        case "wrong_dtype":
            return f"{name}'s dtype:", [*sorted(problem.output_dtypes(name, outlines_of(problem)[name].dtype), key=str)]
        case "dtypes_disagree":
            return "The number of dtypes among the results:", [1]
        case "wrong_shape" | "not_floating":
            return f"{name}'s shape, and whether it holds floats:", [(list(outlines_of(problem)[name].shape), True)]
        case "overwritten":
            return f"Elements of {name} that are overwritten:", [0]
        case "swallowed":
            return f"Whether {failure.label} is finite throughout:", [False]
        case "broken_promise":
            return f"Elements of {failure.label} that differ between the two calls:", [0]
        case "silent_cast":
            own = problem.tensors[name].dtype
            return f"{name}.grad before autograd's cast:", [
                own,
                *sorted(allowance.gradient_dtypes(own) - {own}, key=str),
            ]
        case "missed_overflow" | "skipped_step":
            return "Steps that GradScaler takes:", [int(failure.kind == "skipped_step")]
    return "The kernel:", ["a result"]


def _state_paths(kernel: object, problem: Problem) -> dict[str, str]:
    paths = {name: name for name in problem.named("parameter", "buffer")}
    with contextlib.suppress(Exception):  # building the module may be the very thing that fails
        subject = Subject(kernel, problem, torch.device("cpu"))
        if subject.module is not None:
            known = {id(tensor): path for path, tensor in subject.module.state_dict(keep_vars=True).items()}
            paths = {name: known[id(tensor)] for name, tensor in subject.state.items()}
    return paths
