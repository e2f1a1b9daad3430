"""The factors that change how the kernel is called and not its results: layouts, autograd's mode, memory and dtypes.

A searched input is first called plainly, and then once more in that way, so that the two share their truth.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from conformance.checking.checks.autograd_modes import NoGrad, SecondBackward, is_a_clean_refusal
from conformance.checking.checks.rerun import new_faults
from conformance.checking.checks.strided import LAYOUTS
from conformance.checking.observation import Observation, equal
from conformance.checking.trial import ProfileTrial, Records, RunFailedError
from conformance.checking.variant import Forward, Tensors, Variant
from conformance.oracle.problem import Problem
from conformance.oracle.unread import with_garbage
from conformance.spec import policy
from conformance.spec.formats import PACKED_BITS, dtype_name
from conformance.spec.op import Profile
from conformance.spec.space import EARLIER, Factor, Level, bundled
from conformance.torch_compat import filling_empty_tensors

UNREAD_MEMORY, OTHER_DTYPES = "unread_memory", "other_dtypes"
_OTHER_DTYPE = {
    torch.float16: torch.float32,
    torch.bfloat16: torch.float32,
    torch.int32: torch.int64,
    torch.int64: torch.int32,
}
_MISREAD = "it reads that tensor as the dtype that it usually gets; have it convert the tensor, or assert its dtype"
_MARGIN = 1024  # elements, beyond the length of one row
_level = functools.partial(Level, is_of_the_call=True)
_MEMORY = {
    "margins": {"nan": "the memory after each tensor holds NaN"},
    "empty": {"nan": "torch.empty returns NaN"},
    "unread": {
        "large": "the elements that the reference does not read are large",
        "nan": "the elements that the reference does not read are NaN",
    },
}


def factors(first: Problem, dims_of_outputs: int, garbage: Collection[str]) -> Iterator[Factor]:
    """`garbage` is what the elements that the reference does not read may hold."""
    dims = {name: first.tensors[name].dim() for name in first.named("input", "constant")}
    for label, names in bundled(name for name in dims if dims[name]):
        yield _layouts(label, label, [f"{name}.layout" for name in names], min(dims[name] for name in names))
    modes = [_level("grad", "off", "it runs under no_grad", {"no_grad": True}, like=["no_grad"])]
    for label, names in bundled(first.differentiable if len(first.differentiable) > 1 else ()):
        settings = {f"{name}.frozen": True for name in names}
        modes.append(_level("grad", f"not {label}", f"{label} needs no gradient", settings, like=["frozen"]))
    for label, names in bundled(first.differentiable if len(first.differentiable) > 2 else ()):
        settings = {f"{name}.frozen": True for name in first.differentiable if name not in names}
        modes.append(_level("grad", f"only {label}", f"only {label} needs a gradient", settings, like=["frozen"]))
    if first.differentiable:
        modes.append(_level("grad", "twice", "backward runs twice", {"twice": True}, like=["second_backward"]))
    yield Factor("grad", "mode", modes)
    words, like = "an earlier call of the same shapes had NaN", ["between_calls", "nan_and_inf"]
    yield Factor(EARLIER, "mode", [_level(EARLIER, "nan", words, {EARLIER: "nan"}, like=like)])
    if first.differentiable:
        yield _layouts("upstream", "the upstream gradient", ["upstream.layout"], dims_of_outputs)
    for part, levels in _MEMORY.items():
        name, fills = f"memory.{part}", [fill for fill in levels if part != "unread" or fill in garbage]
        yield Factor(name, "memory", [_level(name, it, levels[it], {name: it}, like=[UNREAD_MEMORY]) for it in fills])
    if first.op.plain is not None and not first.op.random:
        yield Factor("recast", "dtype", list(_recast(first)))


def _recast(first: Problem) -> Iterator[Level]:
    """Each tensor, and those that a kernel may demand one dtype of. Their values stay the same."""
    given = {name: first.tensors[name] for name in first.named("input", "constant")}
    given = {name: each for name, each in given.items() if each.dtype in _OTHER_DTYPE and each.numel()}
    floats = [name for name, each in given.items() if each.is_floating_point()]
    whole = [n for n, t in given.items() if n not in floats and max(abs(int(it)) for it in t.aminmax()) <= PACKED_BITS]
    groups = [*(names for _, names in bundled([*floats, *whole], most=6)), floats[1:], floats, whole]
    for names in dict.fromkeys(tuple(each) for each in groups if each):
        dtypes = " or ".join(dict.fromkeys(dtype_name(_OTHER_DTYPE[given[name].dtype]) for name in names))
        words = f"{' and '.join(names)} {'are' if names[1:] else 'is'} given in {dtypes}"
        yield _level("recast", "+".join(names), words, {f"{name}.recast": True for name in names}, like=[OTHER_DTYPES])


def _layouts(label: str, words: str, settings: Sequence[str], dims: int) -> Factor:
    factor = f"{label}.layout"
    levels = [
        _level(factor, name, f"{words} {layout.words}", dict.fromkeys(settings, name), layout.group, like=["strided"])
        for name, layout in LAYOUTS.items()
        if dims >= layout.fewest_dims and layout.is_searched
    ]
    return Factor(factor, "layout", levels)


@dataclass
class Called(Variant):
    layouts: dict[str, str]  # by tensor, or "upstream"
    frozen: list[str]
    no_grad: bool
    memory: dict[str, str]
    recast: Sequence[str] = ()
    twice: bool = False  # backward runs
    _rooms: dict[str, tuple[Tensor, Tensor, Tensor]] = field(default_factory=dict, repr=False)

    @classmethod
    def of(cls, profile: Profile) -> "Called":
        def ending(suffix: str) -> dict[str, Any]:
            return {key.removesuffix(suffix): it for key, it in profile.settings.items() if key.endswith(suffix)}

        memory = {part: fill for part in _MEMORY if (fill := profile.settings.get(f"memory.{part}"))}
        no_grad, twice = (profile.settings.get(each, False) for each in ("no_grad", "twice"))
        return cls(ending(".layout"), [*ending(".frozen")], no_grad, memory, [*ending(".recast")], twice)

    @property
    def check(self) -> str | None:
        """The one that a failure of this call belongs to. None if it is the plain call."""
        uses = {UNREAD_MEMORY: self.memory, "strided": self.layouts, "no_grad": self.no_grad, "frozen": self.frozen}
        uses |= {"second_backward": self.twice, OTHER_DTYPES: self.recast}
        return next((name for name, is_used in uses.items() if is_used), None)

    def pose(self, problem: Problem) -> Problem:
        return with_garbage(problem, nan=self.memory["unread"] == "nan") if "unread" in self.memory else problem

    def requires_grad(self, name: str) -> bool:
        return name not in self.frozen

    def expects_gradient(self, name: str) -> bool:
        return not self.no_grad and name not in self.frozen

    def lay_out(self, name: str, tensor: Tensor) -> Tensor:
        relaid = tensor.to(_OTHER_DTYPE[tensor.dtype]) if name in self.recast else tensor.clone()
        if tensor.numel() and (name in self.layouts or "margins" in self.memory):
            relaid.data = self._in_a_room(name, relaid.data)  # behind autograd's back, so that it keeps its gradient
        return relaid

    def prepare(self, model: nn.Module, inputs: Tensors, leaves: Tensors) -> Forward:
        forward = NoGrad().prepare(model, inputs, leaves) if self.no_grad else model
        return functools.partial(self._within, forward)

    def backward(self, roots: Sequence[Tensor], upstream: Sequence[Tensor], leaves: Tensors) -> None:
        for gradient in (each for each in upstream if each.dim() and "upstream" in self.layouts):
            gradient.data = LAYOUTS[self.layouts["upstream"]].apply(gradient.data)
        self._within((SecondBackward() if self.twice else Variant()).backward, roots, upstream, leaves)

    def stray_writes(self) -> Iterator[str]:
        """The tensors beside or between whose elements the kernel has written."""
        for name, (view, room, before) in self._rooms.items():
            place = view.shape, view.stride(), view.storage_offset()
            before.as_strided(*place).copy_(view)
            if not equal(room.view(torch.uint8), before.view(torch.uint8)):
                yield name

    def _within(self, function: Callable[..., Any], *args: Any) -> Any:
        with filling_empty_tensors() if "empty" in self.memory else contextlib.nullcontext():
            return function(*args)

    def _in_a_room(self, name: str, tensor: Tensor) -> Tensor:
        """Around integers lie others of their own, so that a stray read of one does no further harm."""
        laid = LAYOUTS[self.layouts[name]].apply(tensor) if name in self.layouts else tensor
        last = laid.storage_offset() + sum((n - 1) * step for n, step in zip(laid.shape, laid.stride(), strict=True))
        room = tensor.new_empty(last + 1 + ("margins" in self.memory) * (_MARGIN + math.prod(tensor.shape[-1:])))
        if tensor.is_floating_point() and "margins" in self.memory:
            _fill_with_nan(room, mark=1 + len(self._rooms) % 32)
        else:
            room.fill_(_a_value_of(tensor))
        before = room.clone()
        view = room.as_strided(laid.shape, laid.stride(), laid.storage_offset()).copy_(tensor)
        self._rooms[name] = view, room, before
        return view


def _fill_with_nan(room: Tensor, mark: int) -> None:
    """A kernel that runs past its ends stores NaN too. Arithmetic changes these bits, and no two tensors share them."""
    if bits := {2: torch.int16, 4: torch.int32}.get(room.itemsize):
        room.fill_(math.inf).view(bits).add_(mark)
    else:
        room.fill_(math.nan)


def _a_value_of(tensor: Tensor) -> Any:
    """Never 0, which is what a stray write mostly stores."""
    return 1 if tensor.is_floating_point() or tensor.is_complex() else tensor.max().item() or 1


def _changed(before: Problem, after: Problem) -> dict[str, Tensor]:
    return {name: each for name, each in after.tensors.items() if each is not before.tensors[name]}


def judge_other_dtypes(trial: ProfileTrial) -> Records | None:
    """A kernel owes no other dtype, so it may break on one. It may not misread it."""
    called = Called.of(trial.profile)

    def faults(seen: Observation) -> Records:
        if stopped := seen.stopped:
            is_out_of_bounds = stopped.failure.raised and stopped.failure.raised.type == IndexError.__name__
            return [stopped.failure.model_copy(update={"likely": _MISREAD})] if is_out_of_bounds else []
        found = new_faults(trial, seen, called, _MISREAD, margin=policy.CLEARLY_WORSE * policy.OTHER_VALUES)
        return [each for each in found if getattr(each, "kind", None) != "wrong_dtype"]

    seen = trial.caller.observe(trial.problem, trial.outlines, called)
    # The reference may then mean something else too, as with the eps of a dtype.
    if (found := faults(seen)) and (control := trial.run_the_reference(called)).complete and not faults(control):
        return found
    trial.refusal = seen.stopped.failure.raised if seen.stopped else None
    return [] if seen.complete and not found else None


def judge(trial: ProfileTrial) -> Records | None:
    called = Called.of(trial.profile)
    problem = trial.problem
    if trial.expected and (fill := called.memory.get("unread")):
        values = trial.expected.fact(("garbage", fill), lambda: _changed(trial.problem, called.pose(trial.problem)))
        problem = problem.with_values(values) if values else problem
    try:
        seen = trial.run_variant(called, problem)
    except RunFailedError as error:
        trial.refusal = trial.refusal_in(error.seen, problem, called)
        if called.twice and error.seen.stopped and is_a_clean_refusal(error.seen):
            trial.refusal = error.seen.stopped.failure.raised
        if trial.refusal:
            return None
        raise
    strays = [trial.failure("stray_write", called, tensor=name) for name in called.stray_writes()]
    faults = new_faults(trial, seen, called, margin=trial.profile.times_budget)
    if problem is not trial.problem and any(getattr(each, "kind", None) == "wrong_values" for each in faults):
        # An element whose effect cancels is read after all, and a large one magnifies the rounding of what cancels.
        problem = with_garbage(trial.problem, nan=False)
        faults = new_faults(
            trial, trial.run_variant(called, problem), called, None, problem, margin=trial.profile.times_budget
        )
    return [*strays, *faults]
