"""A call's own error, against the floor of what rounding its operands and results must cost."""

import contextlib
import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from conformance.auditing.baseline import Baseline
from conformance.auditing.flow import Flow
from conformance.auditing.replay import DivergedError, Manner, Name, Replay
from conformance.auditing.run import Run
from conformance.auditing.watch import Key
from conformance.auditing.workarounds import Patched
from conformance.oracle.rounding import shake
from conformance.oracle.totals import largest, one_rounding, relative, rounding_as_jitter, squares
from conformance.results.audit import LIMIT, LOSS, Verdict
from conformance.spec.formats import FP32, NumberFormat

# Draws are dear, so each further batch is only for a call that is still this many times its floor.
_DRAWS_ABOVE = ((2.0, 1), (LIMIT / 2, 3), (LIMIT, 12))


@dataclass(frozen=True)
class OwnError:
    verdict: Verdict
    times_floor: float = 0.0
    relative: float = 0.0
    tensor: str | None = None
    reason: str | None = None
    # For the search: how much it is expected to move the loss, and its gradients' relative error; both squared.
    forward_harm: float = 0.0
    backward_harm: float = 0.0


@dataclass(frozen=True)
class Evidence:
    """What the replays start from."""

    values: Baseline
    in_recipe: Run
    loss_scale: float  # for the gradients among `values`


class Judge:
    def __init__(
        self, evidence: Evidence, fp32: Patched[Baseline], mixed: Patched[Flow], working: NumberFormat
    ) -> None:
        self._baseline, self._flow, self._scale = evidence.values, evidence.in_recipe, evidence.loss_scale
        self._working, self._fp32, self._mixed = working, fp32, mixed
        wide = torch.float64 if working == FP32 else torch.float32
        self._in_recipe = Manner(mixed.patches, self._flow, lambda tensor: tensor)
        self._exact = Manner(fp32.patches, fp32.run, lambda tensor: tensor.to(wide))
        self._generator = torch.Generator().manual_seed(0)

    def own_error(self, key: Key) -> OwnError:
        calls = [run.calls.get(key) for run in (self._baseline, self._flow)]
        if not all(call and call.finished for call in calls):
            return OwnError("not_judged", reason="it did not finish in both runs")
        if any(key.name in patch.modules and patch.remedy.name == "half" for patch in self._fp32.patches):
            return OwnError("not_judged", reason="it does not run in fp32, so it has no reference")
        try:
            replay = self._replay(key, self._in_recipe)
            got, due = replay.run(), self._replay(key, self._exact).run()
        except DivergedError as error:
            return OwnError("not_judged", reason=f"replayed alone, {error}")
        except (MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            return OwnError("not_judged", reason=f"replayed alone, it raised {type(error).__name__}: {error}"[:300])
        return self._judge(key, got, due, replay.given_too_much) if due else OwnError("sound")

    def _judge(self, key: Key, got: dict[Name, Tensor], due: dict[Name, Tensor], given_too_much: bool) -> OwnError:
        # None is autograd's way to say zero.
        sums = {name: squares(got[name] if name in got else torch.zeros_like(each), each) for name, each in due.items()}
        if lost := [name for name, (error, _) in sums.items() if math.isinf(error)]:
            if given_too_much:
                return OwnError("not_judged", reason="what it is given does not fit in fp16")
            too_large = largest(due[lost[0]]) > self._working.largest
            if too_large and not self._mixed.run.first_not_finite:
                return OwnError("not_judged", reason="it overflows on fp32's values, though not in the real run")
            verdict: Verdict = "overflows" if too_large else "inaccurate"
            return OwnError(verdict, math.inf, math.inf, _describe(key, lost[0]), None, math.inf, math.inf)
        ratios = self._times_floor(key, sums, due)
        if not ratios[worst := max(ratios, key=ratios.__getitem__)] and self._flow.calls[key].children:
            return OwnError("sound")  # it only hands tensors on
        return OwnError(
            "inaccurate" if ratios[worst] > LIMIT else "sound",
            ratios[worst],
            relative([sums[worst]]),
            _describe(key, worst),
            forward_harm=sum(self._harm(name, tensor) for name, tensor in got.items() if name[0] == "output"),
            backward_harm=min(1.0, relative(each for name, each in sums.items() if name[0] == "gradient")) ** 2,
        )

    def _times_floor(
        self, key: Key, sums: dict[Name, tuple[float, float]], due: dict[Name, Tensor]
    ) -> dict[Name, float]:
        stored = {name: one_rounding(due[name], norm, self._working) for name, (_, norm) in sums.items()}
        missed, draws = dict.fromkeys(sums, 0.0), 0

        def ratios() -> dict[Name, float]:
            # Until a draw says more, rounding the operands is taken to cost as much as rounding the result.
            floors = {name: each + max(each, missed[name] / max(draws, 1)) for name, each in stored.items()}
            return {name: min(1e30, math.sqrt(error / (floors[name] or 1e-300))) for name, (error, _) in sums.items()}

        for bar, count in _DRAWS_ABOVE:
            for _ in range(count if max(ratios().values()) > bar else 0):
                with contextlib.suppress(Exception):  # its rounding may have changed the module's course
                    drawn = self._draw(key)
                    misses = {name: squares(drawn[name], due[name])[0] for name in missed}
                    missed = {name: missed[name] + (miss if miss < math.inf else 0) for name, miss in misses.items()}
                    draws += 1
        return ratios()

    def _draw(self, key: Key) -> dict[Name, Tensor]:
        """In fp32, with each operand's elements off by a rounding."""
        roundoffs = rounding_as_jitter(self._working)
        shaken = replace(self._exact, operand=lambda tensor: shake(tensor.float(), roundoffs, self._generator))
        return self._replay(key, shaken).run()

    def _replay(self, key: Key, manner: Manner) -> Replay:
        return Replay(self._baseline, self._flow, key, manner, self._scale)

    def _harm(self, name: Name, got: Tensor) -> float:
        """Against the fp32 run itself, so that rounding the operands and the weights counts too."""
        assert isinstance(name[1], tuple)
        due, gradient = self._baseline.value_at(*name[1]), self._baseline.upstream.get(name[1])
        if gradient is None:
            return 0.0 if self._baseline.upstream else min(1.0, relative([squares(got, due)])) ** 2
        scale = self._mixed.run.loss_scale / self._scale
        harm = (got.float() - due).mul_(gradient).nan_to_num_(0, 0, 0)
        return squares(harm, torch.zeros_like(harm))[0] / scale**2


def _describe(key: Key, name: Name) -> str:
    kind, place = name
    if isinstance(place, str):
        return f"{place}.grad"
    assert isinstance(place, tuple)
    whose, (side, *path) = place
    path = path[1:] if side == "in" else path  # past "args" or "kwargs"
    index = "".join(f"[{part!r}]" for part in path)
    if whose == key:
        noun = f"input{index}" if side == "in" else "loss" if key.name == LOSS else f"output{index}"
    else:
        noun = f"{whose.name.removeprefix(f'{key.name}.')}'s {'input' if side == 'in' else 'output'}{index}"
    return noun if kind == "output" else f"{noun}.grad"
