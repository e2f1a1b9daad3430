"""A plain reference and an example, as an op."""

import functools
import textwrap
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from conformance.deriving import caveats
from conformance.deriving.calls import Calls
from conformance.deriving.dimensions import Dimension, find_dimensions, locked_lengths
from conformance.deriving.example import Plain
from conformance.deriving.lengths import Capacity, find_capacity
from conformance.deriving.modules import end_loan
from conformance.deriving.operands import Operands
from conformance.deriving.profiles import Deriver, severity_of
from conformance.oracle.floor import CannotJudgeError, widened_truth
from conformance.oracle.kinks import Truth
from conformance.oracle.operators import MATRIX_PRODUCTS, SOFTMAXES
from conformance.oracle.problem import Problem
from conformance.oracle.reference import Evaluation, evaluate_widened
from conformance.oracle.widening import Widening
from conformance.spec.dtype_rule import DtypeRule
from conformance.spec.formats import BF16
from conformance.spec.op import DerivedOp, Op, OtherProblem, Profile
from conformance.spec.precision import Precision
from conformance.spec.profiles import REAL_SIZE, Limits

EXAMPLE = "example"
_LONGEST_REASON = 120


class Derivation:
    def __init__(self, plain: Plain, kernel: Any = None) -> None:
        """Without a `kernel`, the op can only call the reference and its copies."""
        end_loan()
        self._plain, self._kernel, self.operands = plain, kernel, Operands(plain, kernel)
        self.calls = Calls(plain.reference, kernel, self.operands)

    def op(self, device: str = "cpu") -> DerivedOp:
        """For cells on that device. Raises CannotJudgeError if the reference does not run on the example."""
        plain, operands = self._plain, self.operands
        op = self._observed(device)
        if not plain.stress:
            return op
        if not op.sizes:
            accepts = functools.partial(self._accepts, op)
            operands.dimensions = find_dimensions(operands.resizable, operands.fixed, accepts)
            op = replace(op, sizes={name: each.length for name, each in operands.dimensions.items()})
            found = {it: self._capacity(op, it, longest) for it, longest in operands.may_be_lengths().items()}
            operands.lengths = {it: capacity for it, capacity in found.items() if capacity}
            if locked := ", ".join(map(str, sorted(locked_lengths(operands.resizable, operands.fixed) - {1}))):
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
        if real := plain.real_size:
            whole = OtherProblem(REAL_SIZE, lambda: Derivation(real(), self._kernel).op(device))
            op = replace(op, profiles=[*op.profiles, whole], is_shrunk=True)
        severities = {each.name: severity_of(each.name) for each in op.profiles[1:]}
        return replace(op, severities=severities, dropped=deriver.dropped, bench_sizes=plain.bench_sizes)

    def _on_the_example(self) -> DerivedOp:
        plain, operands, calls = self._plain, self.operands, self.calls
        return DerivedOp(
            inputs=operands.draw,
            reference=calls.reference,
            call_function=lambda kernel, p, /, **tensors: calls.kernel(kernel, lambda each: each, p, tensors),
            call_kernel=calls.kernel,
            lend=calls.lend,
            plain=plain.reference,
            control=calls.control,
            for_kernel=lambda kernel, device: Derivation(plain, kernel).op(device),
            other_values=operands.other_values,
            outside_domain=operands.outside_domain,
            free=operands.unstructured,
            batched=operands.batched(),
            profiles=[Profile(EXAMPLE)],
            sizes=operands.declared_sizes,
            data={"stress": None},
            floor=plain.floor,
            own_dtypes={
                name: t.dtype for name, t in operands.given.items() if plain.as_given or name in operands.keep_dtype
            },
            in_place=[name for name in operands.given if name in (*operands.in_place, *calls.effects.written)],
            structured=operands.fixed,
            captured=operands.captured,
        )

    def _observed(self, device: str) -> DerivedOp:
        """With what a forward pass of the reference shows: its results, its randomness, and what autocast does."""
        operands, calls = self.operands, self.calls

        def run(op: DerivedOp, precision: Precision) -> tuple[Truth, Evaluation]:
            in_fp32 = replace(op, own_dtypes={name: op.own_dtypes[name] for name in operands.float8})
            problem = _problem(in_fp32, {}, precision)
            mode, _, found = widened_truth(replace(problem, allowance=replace(problem.allowance, device=device)))
            return mode, found

        plain, found = run(replace(self._on_the_example(), reference=calls.observe), Precision())
        effects, uncompared = calls.effects, self._uncompared_state()
        calls.effects = replace(effects, written=[name for name in effects.written if name not in uncompared])
        calls.results = [name for name in found.outlines if name not in uncompared]
        if not calls.results:
            returned = f"{', '.join(effects.unreadable)}, and no tensor" if effects.unreadable else "no tensor"
            raise CannotJudgeError(f"the reference returns {returned}, and writes to none of its arguments")
        operands.learn(effects.written, effects.captured)
        operands.fills_scores = (
            bool(plain.operators & {*SOFTMAXES, "logsumexp"}) and not plain.operators & MATRIX_PRODUCTS
        )
        op = self._on_the_example()
        lowers = run(op, Precision(autocast=BF16))[0].halves > plain.halves
        is_loss = any(not each.shape for name, each in found.outlines.items() if name not in effects.written)
        return replace(
            op,
            dtypes=DtypeRule(autocast={device: "lower" if lowers else "input"}, loss=is_loss),
            random=bool(plain.draws),
            in_place=[*op.in_place, *uncompared],
            notes=[*self._plain.notes, *caveats.notes(operands, effects, uncompared)],
            gaps=dict(caveats.gaps(operands, effects)),
            leads=dict(caveats.leads(operands, effects)),
        )

    def _uncompared_state(self) -> list[str]:
        """The counters and caches that the reference updates, and that the kernel is free to do without."""
        state = self.operands.state
        if state.reference.module is None:
            return []
        end_loan()
        saved = state.reference.module.state_dict().keys()
        lacking = [
            name for name in self.calls.effects.written if name in state.operands.keys() - state.kernel.paths.keys()
        ]
        return [
            name
            for name in lacking
            if not (state.operands[name].is_floating_point() and state.reference.paths[name] in saved)
        ]

    def _accepts(self, op: DerivedOp, dimension: Dimension) -> bool:
        self.operands.dimensions = {"tried": dimension}
        lengths = (dimension.length + 8, 2 * dimension.length)  # a longer one keeps every index valid
        return any(isinstance(_work(replace(op, sizes={"tried": length}), {}), int) for length in lengths)

    def _capacity(self, op: DerivedOp, length: str | int, longest: int) -> Capacity | None:
        def run(value: int | None, sizes: Mapping[str, int], mode: Widening) -> None:
            problem = _problem(op, sizes, Precision())
            if value and isinstance(length, str):
                problem = problem.with_values({length: torch.full_like(problem.tensors[length], value)})
            self.operands.lengths = {length: Capacity(value, {})} if value and isinstance(length, int) else {}
            evaluate_widened(problem, mode, Precision())

        return find_capacity(longest, op.sizes, run)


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


def _work(op: Op, sizes: Mapping[str, int]) -> int | str:
    try:
        problem, mode = _problem(op, sizes, Precision()), Widening(torch.float32)
        evaluate_widened(problem, mode, Precision())
    except Exception as error:
        return f"{type(error).__name__}: {textwrap.shorten(str(error), _LONGEST_REASON, placeholder=' ...')}"
    return mode.work + sum(each.numel() for each in problem.tensors.values())
