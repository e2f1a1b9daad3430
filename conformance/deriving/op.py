"""A plain reference and an example, as an op."""

import contextlib
import functools
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from conformance.deriving import caveats
from conformance.deriving.arguments import bounds_of, may_be_lengths, seeds
from conformance.deriving.axes import (
    allowed_lengths,
    counts_rows,
    declared_leading_sizes,
    index_sizes,
    is_safe_to_resize,
    mask_sizes,
)
from conformance.deriving.calls import Calls
from conformance.deriving.derived_op import DerivedOp
from conformance.deriving.dimensions import Dimension, Finder, leading_dimensions
from conformance.deriving.drawing import draw
from conformance.deriving.example import BadExampleError, Plain
from conformance.deriving.factors import space_around
from conformance.deriving.modules import end_loan
from conformance.deriving.operands import Operands
from conformance.deriving.option_factors import check_choices, chosen_sizes
from conformance.deriving.patterns import Pattern
from conformance.deriving.probing import Probe
from conformance.deriving.profiles import MOST_WORK, Deriver, severity_of
from conformance.deriving.reliance import read_by_the_kernel, takes_any_mask
from conformance.deriving.room import room_of
from conformance.deriving.work import EXAMPLE, WorkModel, first_problem, shapes_at, work_at
from conformance.oracle.kinks import Truth
from conformance.oracle.operators import MATRIX_PRODUCTS
from conformance.oracle.place import NeedsHostError, Place, holds_fp64
from conformance.oracle.reference import Evaluation, Key
from conformance.oracle.runs import CannotJudgeError, widened_truth
from conformance.spec.dtype_rule import DtypeRule
from conformance.spec.formats import BF16
from conformance.spec.op import Op, OtherProblem, Profile
from conformance.spec.precision import Precision
from conformance.spec.profiles import REAL_SIZE
from conformance.spec.space import Space

_LARGE = 2**20  # elements in an example's arguments
_FEW_ROWS, _TILE = 16, 128


class Derivation:
    def __init__(self, plain: Plain, kernel: Any = None) -> None:
        """Without a `kernel`, the op can only call the reference and its copies."""
        end_loan()
        self._plain, self._kernel, self.operands = plain, kernel, Operands(plain, kernel)
        self.calls = Calls(plain.reference, kernel, self.operands)
        self.suits_other_kernels = True  # or else the op depends on what this one counts on
        self._place = Place(self.operands.device) if holds_fp64(self.operands.device) else Place()

    def op(self, device: str = "cpu") -> DerivedOp:
        """For cells on that device. Raises CannotJudgeError if the reference does not run on the example."""
        plain, operands = self._plain, self.operands
        op = self._observed(device, self._cut_short())
        ignored = [] if plain.only_long_sums else self._ignored_arguments(op)
        operands.hold(read_by_the_kernel(operands, ignored))
        if operands.unvaried:
            op = self._observed(device, self._cut_short())
        padded = [name for name, each in operands.patterns.items() if each.pads and plain.stress]
        operands.patterns |= {
            name: Pattern(lambda t: t) for name in padded if takes_any_mask(operands, plain.reference, name)
        }
        self.suits_other_kernels = not (ignored or padded)
        if not plain.stress:
            return op
        self._learn_what_may_change(op)
        if not operands.declared_sizes:
            op = self._with_dimensions(op)
        self._learn_lengths(op)
        op = replace(op, find_nan=functools.cache(functools.partial(_results_with_nan, op)))
        check_choices(plain.choices, op.sizes, operands)
        chosen = chosen_sizes(plain.choices, op.sizes, operands)
        free, few_rows = ({n: it for n, it in each.items() if n not in chosen} for each in (op.sizes, op.few_rows))
        model = WorkModel.of(op, {}, {**op.sizes, **op.few_rows}, self._place)
        allowed = {} if plain.only_long_sums else allowed_lengths(operands, op.sizes)
        room = room_of(operands, chosen)
        deriver = Deriver(free, functools.partial(work_at, op, place=self._place), model, few_rows, allowed, room)
        if plain.only_long_sums:
            derived = deriver.long_sums(index_sizes(operands))
        else:
            probe = Probe(op, operands, self._place)
            space = functools.partial(space_around, op, operands, probe, self.calls.effects, plain.choices)
            find_space = functools.cache(lambda: replace(space(plain.as_given), work=model, room=room))
            op = replace(op, has_lengths=bool(operands.lengths), find_space=find_space)
            derived = deriver.profiles(
                has_values=bool(operands.free),
                has_probabilities=bool(operands.probabilities),
                has_gradient=any(each.requires_grad for each in operands.given.values()),
                index_sizes=(sizes := index_sizes(operands)) and [each for each in sizes if each in free],
                mask_sizes=mask_sizes(operands),
            )
        op = replace(op, profiles=[*op.profiles, *derived])
        if real := plain.real_size:
            whole = OtherProblem(REAL_SIZE, lambda: Derivation(real(), self._kernel).op(device))
            op = replace(op, profiles=[*op.profiles, whole], is_shrunk=True)
        severities = {each.name: severity_of(each.name) for each in op.profiles[1:]}
        return replace(op, severities=severities, dropped=deriver.dropped, bench_sizes=plain.bench_sizes)

    def _ignored_arguments(self, op: Op) -> list[str]:
        with contextlib.suppress(NeedsHostError, torch.OutOfMemoryError):
            return Probe(op, self.operands, self._place).ignored_arguments()
        return Probe(op, self.operands, Place()).ignored_arguments()

    def _cut_short(self) -> dict[str, int]:
        """For a large example: the sizes of a small part of it that the reference takes, if there is one."""
        operands, short, work = self.operands, dict[str, int](), 0
        if sum(each.numel() for each in operands.resizable.values()) <= _LARGE:
            return short
        declared = [(name, Dimension(length, {})) for name, length in declared_leading_sizes(operands).items()]
        candidates = (
            declared
            if operands.declared_sizes
            else leading_dimensions(operands.resizable, {*operands.fixed, *operands.offsets})
        )
        candidates = [each for each in candidates if not any(name in operands.unvaried for name, _ in each[1].axes)]
        if operands.has_codes and not operands.declared_sizes:  # what reads them may not check their sizes
            candidates = [each for each in candidates if counts_rows(operands, each[1])]
        cut: dict[str, Dimension] = {}
        for name, dimension in sorted(candidates, key=lambda each: -each[1].length):
            operands.dimensions = {**cut, name: dimension}
            for shorter in (each for each in (_FEW_ROWS, _TILE) if 2 * each <= dimension.length and name not in cut):
                if isinstance(tried := self._work_somewhere(self._on_the_example(), {**short, name: shorter}), int):
                    cut[name], short[name], work = dimension, shorter, tried
        # A kernel may count on whole tiles without saying so.
        for name, dimension in cut.items():
            if dimension.length >= 2 * _TILE and (more := work * _TILE // short[name]) <= MOST_WORK:
                short[name], work = _TILE, more
        operands.dimensions = {} if operands.declared_sizes else cut
        return short

    def _work_somewhere(self, op: Op, sizes: Mapping[str, int]) -> int | str:
        found = work_at(op, sizes, self._place)
        if isinstance(found, str) and not self._place.is_host and isinstance(found := work_at(op, sizes, Place()), int):
            self._place = Place()
        return found

    def _with_dimensions(self, op: DerivedOp) -> DerivedOp:
        """Those of an example that declares none. A large one is tried with its rows cut short."""
        operands, cut = self.operands, self.operands.dimensions

        def cut_to(dimension: Dimension) -> int | None:
            return next(
                (op.few_rows[name] for name, each in cut.items() if each.axes.keys() & dimension.axes.keys()), None
            )

        def takes(dimension: Dimension, length: int) -> list[torch.Size] | None:
            if not is_safe_to_resize(operands, dimension):
                return None
            rest = {n: {a: it for a, it in each.axes.items() if a not in dimension.axes} for n, each in cut.items()}
            operands.dimensions = {
                **{n: Dimension(cut[n].length, axes) for n, axes in rest.items()},
                "tried": dimension,
            }
            tried = replace(op, sizes={**op.few_rows, "tried": cut_to(dimension) or dimension.length})
            return shapes_at(tried, {"tried": length}, self._place)

        finder = Finder(
            operands.resizable,
            operands.fixed,
            operands.in_place,
            takes,
            lambda each: cut_to(each) or each.length,
            is_wary=not self._plain.only_long_sums,
        )
        found = finder.dimensions()
        few_rows = {name: rows for name, each in found.items() if (rows := cut_to(each))}
        operands.may_part = {axes: it for n in found if n not in few_rows for axes, it in finder.parting(found[n])}
        tables = [(name, 0, 1) for each in found.values() if each.is_looked_up for name, _ in each.axes]
        operands.indices = {name: each.preferring(tables) for name, each in operands.indices.items()}
        operands.dimensions, sizes = found, {name: each.length for name, each in found.items()}
        return replace(op, sizes=sizes, few_rows=few_rows, may_regroup=bool(found))

    def _learn_what_may_change(self, op: DerivedOp) -> None:
        operands, probe = self.operands, Probe(op, self.operands, self._place)
        if self._plain.only_long_sums:  # PyTorch's operators take any indices
            operands.indices = {name: replace(each, is_distinct=False) for name, each in operands.indices.items()}
        if any(isinstance(operands.example.arguments.get(name), list | tuple) for name in operands.options):
            operands.hold_offsets()
        operands.partly_written = list(filter(probe.has_unread_nan, operands.resizable))
        operands.indices = {name: probe.indices(name, turns_angles=self._turns_angles) for name in operands.indices}

    def _learn_lengths(self, op: DerivedOp) -> None:
        operands, probe = self.operands, Probe(op, self.operands, self._place)
        wanted = {
            it: most
            for it, most in may_be_lengths(operands).items()
            if isinstance(it, str) or not operands.declared_sizes
        }
        capacities = {it: probe.capacity(it, longest) for it, longest in wanted.items()}
        operands.lengths = {it: capacity for it, capacity in capacities.items() if capacity}
        operands.bounds = dict(bounds_of(operands))
        operands.never_one = [] if self._plain.only_long_sums else list(filter(probe.only_broadcasts, op.sizes))

    def _on_the_example(self) -> DerivedOp:
        plain, operands, calls = self._plain, self.operands, self.calls
        return DerivedOp(
            inputs=functools.partial(draw, operands),
            find_space=lambda: Space(
                untried={"stress": "only the example's own sizes, values and options ran; leave stress on"}
                if not plain.only_long_sums
                else {}
            ),
            reference=calls.reference,
            call_function=lambda kernel, p, /, **tensors: calls.kernel(kernel, lambda each: each, p, tensors),
            calls=calls,
            given=operands,
            plain=plain.reference,
            derive=lambda kernel, device: Derivation(plain, kernel).op(device),
            may_regroup=bool(operands.declared_sizes),
            profiles=[Profile(EXAMPLE)],
            sizes=operands.declared_sizes or {name: each.length for name, each in operands.dimensions.items()},
            data={"stress": None},
            floor=plain.floor,
            own_dtypes={
                name: t.dtype for name, t in operands.given.items() if plain.as_given or name in operands.keep_dtype
            },
            in_place=[name for name in operands.given if name in (*operands.in_place, *calls.effects.written)],
            captured=operands.captured,
            unshared=operands.state.unshared,
        )

    def _observed(self, device: str, few_rows: Mapping[str, int]) -> DerivedOp:
        """With what a forward pass of the reference shows: its results, its randomness, and what autocast does."""
        operands, calls = self.operands, self.calls

        def run(op: DerivedOp, precision: Precision) -> tuple[Truth, Evaluation]:
            in_fp32 = replace(op, own_dtypes={})
            try:
                problem = first_problem(in_fp32, few_rows, precision, self._place)
                mode, _, found = widened_truth(replace(problem, allowance=replace(problem.allowance, device=device)))
            except (NeedsHostError, torch.OutOfMemoryError):
                if self._place.is_host:
                    raise
                self._place = Place()
                return run(op, precision)
            return mode, found

        plain, found = run(replace(self._on_the_example(), reference=calls.observe), Precision())
        effects, uncompared = calls.effects, self._uncompared_state()
        calls.effects = replace(effects, written=[name for name in effects.written if name not in uncompared])
        calls.results = [name for name in found.outlines if name not in uncompared]
        if not calls.results:
            returned = f"{', '.join(effects.unreadable)}, and no tensor" if effects.unreadable else "no tensor"
            raise CannotJudgeError(f"the reference returns {returned}, and writes to none of its arguments")
        self._turns_angles = bool(plain.operators & {"sin", "polar"})
        # Such an operator may not check its sizes, and would then read past the end of a tensor.
        operands.unchecked = {length for lengths in plain.unwidened.values() for length in lengths}
        operands.products = plain.operators & MATRIX_PRODUCTS
        operands.learn(effects.written, effects.captured)
        is_scored = bool(operands.free) and operands.given[operands.free[0]].shape[-1:].numel() in plain.scored
        operands.fills_scores = is_scored and not operands.products
        op = self._on_the_example()
        lowers = run(op, Precision(autocast=BF16))[0].halves > plain.halves
        is_loss = any(not each.shape for name, each in found.outlines.items() if name not in effects.written)
        return replace(
            op,
            dtypes=DtypeRule(autocast={device: "lower" if lowers else "input"}, loss=is_loss),
            random=len(plain.draws),
            masks_whole_rows=plain.masks_whole_rows,
            seeds=seeds(operands),
            few_rows=few_rows,
            in_place=[*op.in_place, *uncompared, *_upstream_of(operands.spent_upstream, calls.results)],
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


def _results_with_nan(op: Op) -> list[Key]:
    example = replace(first_problem(op, op.few_rows, Precision(), Place()), backward=True)
    return [key for key, each in widened_truth(example)[2].values.items() if each.isnan().any()]


def _upstream_of(given: Sequence[int | str], results: Collection[str]) -> Iterator[str]:
    """`output.grad` stands for those of all the results. A name that this example lacks may suit another."""
    for name in map(str, given):
        if not name.startswith("output"):
            raise BadExampleError(
                f"in_place: {name!r} is no upstream gradient; write 'output.grad' or 'output[0].grad'"
            )
        yield from (f"{each}.grad" for each in results if each.startswith(name.removesuffix(".grad")))


def with_long_sizes(op: Op) -> Op:
    """An op file that gives no `size_ranges` has its sizes taken as far as the memory budget allows."""
    if op.size_ranges is not None:
        return op
    first, names = op.profiles[0].settings, {each.name for each in op.profiles}
    own = {name: first.get(name, length) for name, length in op.sizes.items()}
    deriver = Deriver(
        own, lambda sizes: work_at(op, {**first, **sizes}, Place()), WorkModel.of(op, first, own, Place())
    )
    others = {name: value for name, value in first.items() if name not in op.sizes}
    derived = [each for each in deriver.by_length({}, {}, shortest=1024) if each.name not in names]
    for each in derived:
        each.settings, each.milder = {**others, **each.settings}, ()
    return replace(op, profiles=[*op.profiles, *derived])
