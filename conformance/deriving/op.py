"""A plain reference and an example, as an op."""

import contextlib
import functools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from conformance.deriving.calls import Calls
from conformance.deriving.dimensions import Dimension, find_dimensions, locked_lengths
from conformance.deriving.example import Plain
from conformance.deriving.operands import Operands
from conformance.deriving.profiles import Deriver, severity_of
from conformance.oracle.floor import CannotJudgeError, widened_truth
from conformance.oracle.operators import MATRIX_PRODUCTS, SOFTMAXES
from conformance.oracle.problem import Problem
from conformance.oracle.reference import evaluate_widened
from conformance.oracle.widening import Widening
from conformance.spec.dtype_rule import DtypeRule
from conformance.spec.formats import BF16
from conformance.spec.op import DerivedOp, Op, Profile
from conformance.spec.precision import Precision
from conformance.spec.profiles import Limits

EXAMPLE = "example"


class Derivation:
    def __init__(self, plain: Plain, kernel: Any = None) -> None:
        """With the `kernel` at hand, its names count too, and a reference that is no module may use its parameters."""
        self._plain, self.operands = plain, Operands(plain, kernel)
        self.calls = Calls(plain.reference, self.operands.owner, self.operands, plain.build_with)

    def op(self) -> DerivedOp:
        """Raises CannotJudgeError if the reference does not run on the example."""
        plain, operands, calls = self._plain, self.operands, self.calls
        op = DerivedOp(
            inputs=operands.draw,
            reference=calls.reference,
            call_function=lambda kernel, p, /, **tensors: calls.kernel(kernel, lambda each: each, p, tensors),
            call_kernel=calls.kernel,
            lend=calls.lend,
            plain=plain.reference,
            control=calls.control,
            other_values=operands.other_values,
            free=operands.unstructured,
            batched=operands.batched(),
            profiles=[Profile(EXAMPLE)],
            sizes=operands.declared_sizes,
            data={"stress": None},
            floor=plain.floor,
            own_dtypes={
                name: t.dtype for name, t in operands.given.items() if plain.as_given or name in operands.keep_dtype
            },
            in_place=operands.in_place,
            structured=operands.fixed,
            notes=plain.notes,
        )
        op = self._observed(op)
        if not plain.stress:
            return op
        if not op.sizes:
            accepts = functools.partial(self._accepts, op)
            operands.dimensions = find_dimensions(operands.example.tensors, operands.fixed, accepts)
            op = replace(op, sizes={name: each.length for name, each in operands.dimensions.items()})
            if locked := ", ".join(map(str, sorted(locked_lengths(operands.example.tensors, operands.fixed) - {1}))):
                advice = "a function for the arguments would let them change"
                op = replace(op, notes=[*op.notes, f"a table or offsets hold the lengths of {locked}; {advice}"])
        deriver = Deriver(op.sizes, functools.partial(_work, op))
        if plain.only_long_sums:
            derived = deriver.long_sums(operands.index_sizes())
        else:
            derived = deriver.profiles(
                has_values=bool(operands.free),
                has_probabilities=bool(operands.probabilities),
                has_gradient=any(each.requires_grad for each in operands.given.values()),
                index_sizes=operands.index_sizes(),
                mask_sizes=operands.mask_sizes(),
            )
        op = replace(op, profiles=[*op.profiles, *derived])
        severities = {each.name: severity_of(each.name) for each in op.profiles[1:]}
        return replace(op, severities=severities, dropped=deriver.dropped, bench_sizes=plain.bench_sizes)

    def _observed(self, op: DerivedOp) -> DerivedOp:
        """With what a forward pass of the reference shows: its results, its randomness, and what autocast does."""
        in_fp32 = replace(op, own_dtypes={name: op.own_dtypes[name] for name in self.operands.float8})
        plain, _, found = widened_truth(_problem(in_fp32, {}, Precision()))
        if not found.outlines:
            raise CannotJudgeError(
                "the reference returns no tensor; if it works in place, name that argument in in_place"
            )
        self.operands.fills_scores = bool(plain.operators & {*SOFTMAXES, "logsumexp"}) and not (
            plain.operators & MATRIX_PRODUCTS
        )
        self.calls.results = results = list(found.outlines)
        lowered, _, _ = widened_truth(_problem(in_fp32, {}, Precision(autocast=BF16)))
        rule = DtypeRule(
            autocast=dict.fromkeys(["cpu", "cuda"], "lower") if lowered.halves > plain.halves else {},
            loss=any(not each.shape for each in found.outlines.values()),
        )
        updated = [name for name in self.operands.buffers if name in results]
        return replace(op, dtypes=rule, random=bool(plain.draws), in_place=[*op.in_place, *updated])

    def _accepts(self, op: DerivedOp, dimension: Dimension) -> bool:
        self.operands.dimensions = {"tried": dimension}
        lengths = (dimension.length + 8, 2 * dimension.length)  # a longer one keeps every index valid
        return any(_work(replace(op, sizes={"tried": length}), {}) is not None for length in lengths)


def with_long_sizes(op: Op) -> Op:
    """An op file that gives no `size_ranges` has its sizes taken as far as the memory budget allows."""
    if op.size_ranges is not None:
        return op
    first, names = op.profiles[0].settings, {each.name for each in op.profiles}
    deriver = Deriver(
        {name: first.get(name, length) for name, length in op.sizes.items()},
        lambda sizes: _work(op, {**first, **sizes}),
    )
    others = {name: value for name, value in first.items() if name not in op.sizes}
    derived = [each for each in deriver.by_length({}, {}, shortest=1024) if each.name not in names]
    for each in derived:
        each.settings, each.milder = {**others, **each.settings}, ()
    return replace(op, profiles=[*op.profiles, *derived])


def _problem(op: Op, sizes: Mapping[str, Any], precision: Precision) -> Problem:
    profile = Limits().fit(op, Profile(EXAMPLE, **sizes))
    return replace(Problem.draw(op, profile, precision, "cpu", seed=0), backward=False)


def _work(op: Op, sizes: Mapping[str, int]) -> int | None:
    with contextlib.suppress(Exception):
        problem, mode = _problem(op, sizes, Precision()), Widening(torch.float32)
        evaluate_widened(problem, mode, Precision())
        return mode.work + sum(each.numel() for each in problem.tensors.values())
    return None
