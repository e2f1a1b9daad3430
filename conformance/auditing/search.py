"""Looking for a small set of modules whose running in fp32 brings the error within the budget."""

import math
import sys
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from conformance.auditing.baseline import Baseline
from conformance.auditing.casting import HALVES, Casting, norms_of
from conformance.auditing.own_error import OwnError
from conformance.auditing.run import Run
from conformance.auditing.totals import total_error
from conformance.auditing.watch import Patch
from conformance.checking.remedies import MASTER_WEIGHTS
from conformance.report.audit_text import errors_in_words
from conformance.report.escape import plain
from conformance.results.audit import ACCUSING, LOSS, KeepInFp32, TotalError, label
from conformance.results.record import count
from conformance.spec.precision import Precision
from conformance.templating import templates_of

_MOST_RUNS = 48


class Search:
    def __init__(
        self, casting: Casting, baseline: Baseline, patches: Sequence[Patch], loss_scale: float, budget: float
    ) -> None:
        self._casting, self._baseline, self._patches = casting, baseline, patches
        self._step, self._scale, self._budget = casting.step, loss_scale, budget
        self._start = Casting(self._step, Precision(as_is=casting.precision.as_is))  # what the code starts from
        self._tried: dict[tuple[str, ...], TotalError] = {}
        self._still_mixed: set[tuple[str, ...]] = set()  # the sets that leave some work in half precision
        self._template = templates_of("conformance.auditing").get_template("keep_in_fp32.py.jinja")
        self._leaves = [
            call.key.name for call in baseline.calls.values() if not call.children and call.key.name != LOSS
        ]

    def find(self, own: Mapping[str, Sequence[OwnError]], half_only: Collection[str]) -> KeepInFp32:
        """Take twice as many of the most harmful until they suffice, then drop those that are not needed."""
        candidates = [name for name in self._by_harm(own) if not any(_within(each, [name]) for each in half_only)]
        size = 1
        while not self._suffices(chosen := candidates[:size]):
            # With everything in fp32 still over the budget, no part of it can do.
            if size >= len(candidates) or (size == 2 and not self._suffices(candidates)):
                return self._result(min(self._tried, key=lambda names: self._tried[names].worse), found=False)
            size *= 2
        kept = self._closed(self._pruned(chosen))
        return self._result(kept, found=kept in self._still_mixed)

    def keeping(self, tensors: Iterable[str]) -> KeepInFp32 | None:
        """For accused tensors in a model that meets its budget, where there is nothing to search for."""
        kept = self._closed(tensors)
        return self._result(kept, found=True) if self._suffices(kept) else None

    def _by_harm(self, own: Mapping[str, Sequence[OwnError]]) -> list[str]:
        harm = dict.fromkeys(own, 0.0)
        for side in ("forward_harm", "backward_harm"):
            sums = {name: sum(getattr(each, side) for each in errors) for name, errors in own.items()}
            total = sum(each for each in sums.values() if each < math.inf) or 1.0
            harm = {name: harm[name] + sums[name] / total for name in own}

        def priority(name: str) -> tuple[bool, float]:
            accused = any(each.verdict in ACCUSING for each in own[name])
            # A module brings all that is inside it along.
            return accused, harm[name] / max(1, sum(_within(leaf, [name]) for leaf in set(self._leaves)))

        # One tensor is less to keep than its module, so it comes just before that.
        ranked = sorted(own, key=priority, reverse=True)
        return list(dict.fromkeys(it for name in ranked for it in (*(each.rounded for each in own[name]), name) if it))

    def _pruned(self, chosen: list[str]) -> list[str]:
        """Least harmful first, in blocks that shrink to one."""
        block = max(1, len(chosen) // 4)
        while block:
            end = len(chosen)
            while end > 0 and len(self._tried) < _MOST_RUNS:
                rest = chosen[: max(0, end - block)] + chosen[end:]
                # A module within another costs no run to drop, but must stay in case that one goes.
                if rest and self._closed(rest) != self._closed(chosen) and self._suffices(rest):
                    chosen = rest
                end -= block
            block //= 2
        return chosen

    def _suffices(self, names: Iterable[str]) -> bool:
        if (kept := self._closed(names)) not in self._tried:
            self._tried[kept] = error = self._measure(kept)
            which = ", ".join(map(label, kept)) if 0 < len(kept) <= 3 else count(len(kept), "module")
            print(
                plain(f"Search, run {len(self._tried)}: {errors_in_words(error)} with {which} in fp32"), file=sys.stderr
            )
        return self._tried[kept].within(self._budget)

    def _measure(self, kept: tuple[str, ...]) -> TotalError:
        """By running the very code that the user is given."""
        code: dict[str, Any] = {}
        exec(compile(self._code(kept), "<keep_in_fp32>", "exec"), code)
        run = Run(self._step, self._patches, self._baseline.seed)
        with self._start.applied():
            code["keep_in_fp32"](self._step.model)
            if self._step.loss and LOSS in kept:
                vars(self._step.loss)["forward"] = code["in_fp32"](self._step.loss.forward)
            run.execute(self._step.fresh_arguments(self._casting.input_dtype), self._casting.autocast, self._scale)
        others = (call for call in run.calls.values() if call.functions and not _within(call.key.name, kept))
        if any(dtype in HALVES for call in others for dtype in call.dtypes.values()):
            self._still_mixed.add(kept)
        return total_error(run, self._baseline, self._scale)

    def _closed(self, names: Iterable[str]) -> tuple[str, ...]:
        """With the modules whose half weights are tied to theirs, and without those that lie within another."""
        kept = set(names)
        if self._casting.half:
            modules = kept - self._casting.originals.keys()
            tied = {id(each) for name in modules for each in self._step.module_named(name).parameters()}
            holders = self._step.names.items()
            kept |= {name for module, name in holders if name and tied & set(map(id, module.parameters(recurse=False)))}
        in_order = (*self._casting.originals, *self._step.names.values())
        return tuple(name for name in in_order if name in kept and not _within(name, kept - {name}))

    def _split(self, kept: Sequence[str]) -> tuple[list[str], list[str]]:
        """The modules, and the single tensors."""
        stored = self._casting.originals
        return [name for name in kept if name not in stored], [name for name in kept if name in stored]

    def _code(self, kept: Sequence[str]) -> str:
        casting, last, (modules, tensors) = self._casting, self._leaves[-1], self._split(kept)
        trains_in_half = casting.half and self._baseline.gradients
        return self._template.render(
            names=[name for name in modules if name != LOSS],
            tensors=tensors,
            loss=LOSS in kept,
            device=self._step.device.type if casting.autocast else None,
            half=casting.half,
            as_is=casting.precision.as_is,
            norms=norms_of(self._step.model) if casting.precision.fp32_norms else [],
            last=next((name for name in modules if _within(last, [name]) and self._leaves.count(last) == 1), None),
            master_weights=MASTER_WEIGHTS if trains_in_half else None,
        )

    def _result(self, kept: tuple[str, ...], *, found: bool) -> KeepInFp32:
        modules, tensors = self._split(kept)
        wide: set[object] = {each for name in modules for each in self._step.module_named(name).parameters()}
        wide |= {self._casting.originals[name] for name in tensors}
        sizes = [(each.numel(), each in wide) for each in self._step.model.parameters()]
        share = sum(size for size, is_wide in sizes if is_wide) / (sum(size for size, _ in sizes) or 1)
        return KeepInFp32(
            found=found,
            modules=modules if found else [],
            tensors=tensors if found else [],
            error=self._tried[kept],
            parameter_share=round(share, 4),
            runs=len(self._tried),
            code=self._code(kept) if found else None,
        )


def _within(name: str, modules: Iterable[str]) -> bool:
    return any(name == module or name.startswith(f"{module}.") for module in modules)
