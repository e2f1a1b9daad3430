"""Judging live kernels against one plain reference."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, fields, replace
from itertools import product
from typing import Any

import torch

from conformance.api.judgement import Behind, Judgement, Setting, budget_used
from conformance.api.options import Options, require_callable
from conformance.api.progress import Progress
from conformance.checking.engine import check_kernel, failure_on_its_input, input_behind, is_interpreted
from conformance.checking.task import Task
from conformance.checking.triton_kernels import INTERPRETED_EFFORT
from conformance.checking.verdict import CheckConfig
from conformance.deriving.example import Plain, signature_of
from conformance.deriving.modules import module_of
from conformance.deriving.op import Derivation
from conformance.deriving.operands import Operands
from conformance.devices import device_named
from conformance.devices.base import Device
from conformance.errors import unknown
from conformance.oracle.expected import Expected
from conformance.oracle.kept import Kept
from conformance.oracle.problem import derive_seed
from conformance.oracle.runs import CannotJudgeError
from conformance.results.failure import Failure
from conformance.results.model import CellResult, Verdict
from conformance.spec import axes
from conformance.spec.cell import Cell, Seat
from conformance.spec.formats import FORMATS, dtype_name
from conformance.spec.op import Op
from conformance.torch_compat import compiling_afresh, load_lazy_parts
from conformance.torch_state import SURROUNDINGS, TF32, borrowed_state, pin, present_devices, save, seed_generators

load_lazy_parts()
_FOR_MANY_KERNELS, _FOR_ONE = 2**30, 2**27  # bytes of inputs and of what is expected


@dataclass(frozen=True)
class Occasion:
    """What one call of a judge gets from its caller."""

    progress: Callable[[str], Progress] = Progress
    effort: float = 1.0  # a further factor
    before: Callable[[Cell, CheckConfig], CheckConfig] = lambda cell, config: config


class Judge:
    """Takes `verify`'s options, and judges kernel after kernel. It keeps up to 1 GiB of the reference's work."""

    def __init__(
        self, reference: Callable[..., Any], args: Any, kwargs: Mapping[str, Any] | None = None, **options: Any
    ) -> None:
        require_callable("reference", reference)
        if not isinstance(kwargs, Mapping | None):
            raise TypeError(f"kwargs must be a dict; got a {type(kwargs).__name__}")
        for name in options.keys() - (known := [each.name for each in fields(Options)]):
            raise TypeError(f"{unknown('option', name, known)}; the kernel's own keywords go into kwargs")
        self._options = given = Options(**options)
        self._surround = save([*SURROUNDINGS, *[TF32] * (given.products == "tf32")])
        self._modes = {each.type: _autocast_on(each.type) for each in [torch.device("cpu"), *present_devices()]}
        self._plain = Plain(
            *(reference, args, kwargs or {}, given.floor, given.stress, given.fixed, given.in_place),
            choices=given.choices or {},
            dtypes=given.by_argument,
            as_given=not given.dtype,
            surrounding=functools.partial(_surrounded, self._surround),
        )
        self._derived: dict[object, tuple[Derivation, Op | CannotJudgeError]] = {}
        self._kept = Kept(_FOR_MANY_KERNELS)

    def __call__(self, kernel: Callable[..., Any], *, first: bool = False) -> Judgement:
        """The verdict that `verify` would give. With `first`, it stops at the first failure, and gives no advice."""
        return self._judgement(kernel, self._kept, Occasion(), stops_early=first)

    def once(self, kernel: Callable[..., Any], occasion: Occasion | None = None) -> Judgement:
        """For a judge that will see no other kernel."""
        return self._judgement(kernel, Kept(_FOR_ONE, only_rerun=True), occasion or Occasion())

    def assert_result(self, actual: Any, expected: object = None) -> None:
        """Judge what a kernel returned on the example, as a tuner's hook must. The tuner's `expected` is not used."""
        only = {"only_checks": ("dtype", "forward"), "searches": False, "stops_early": True}
        verdict = self._judgement(lambda *args, **kwargs: actual, self._kept, Occasion(), has_only_results=True, **only)
        if not verdict.ok:
            raise AssertionError(verdict.diagnosis())

    def _judgement(
        self, kernel: Any, kept: Kept, occasion: Occasion, *, has_only_results: bool = False, **config: Any
    ) -> Judgement:
        require_callable("kernel", kernel)
        options, reference, cores = self._options, self._plain.reference, torch.get_num_threads()
        derivation, op = self._derive(kernel)
        operands, where = derivation.operands, derivation.operands.device
        if not operands.weights and (pair := next((each for each in options.dtype if "+" in each), None)):
            raise ValueError(f"dtype {pair}: no argument is a weight; make one an nn.Parameter, or use {pair[:4]}")
        dtypes = options.dtype or [_dtype_as_given(operands)]
        settings = product(dtypes, options.autocast or [self._modes.get(where.type, "off")])
        cells = [Cell(_name(reference), _name(kernel), *each, where.type, 1) for each in settings]
        if isinstance(op, CannotJudgeError):
            return Judgement([Setting(CellResult.of(cells[0], Verdict(status="error", reason=str(op))))])
        limits, stock = options.limits(op), reference
        if has_only_results:
            if op.writable({}) or len(cells) > 1 or options.dtype:
                raise ValueError(
                    "a result alone is judged in the example's own dtypes, for a kernel that writes nothing"
                )
            limits, stock, config["only_profiles"] = replace(limits, backward=False), None, (op.profiles[0].name,)
        task = Task(
            op, CheckConfig(limits=limits, seed=options.seed, reports_figures=False, **config), kept.expected, stock
        )
        task = replace(
            task,
            surround=self._surround,
            cores=cores,
            kept=kept if _is_shared(kernel, reference) and derivation.suits_other_kernels else None,
        )
        device, found = device_named(where.type, Seat(local_rank=where.index or 0)), list[Setting]()
        with self._session(derivation), occasion.progress(_name(kernel)) as progress:
            for cell in cells:
                own = replace(task.config, precision=replace(cell.precision, products=options.products))
                usual = options.effort or (
                    INTERPRETED_EFFORT if is_interpreted(kernel, replace(task, config=own), device) else 1
                )
                own = occasion.before(cell, replace(own, effort=usual * occasion.effort))
                found.append(self._setting(kernel, replace(task, config=own), cell, device, derivation, progress))
                if found[-1].cell.status == "crash" or (task.config.stops_early and found[-1].cell.failing):
                    break
        return Judgement(found)

    def _derive(self, kernel: Any) -> tuple[Derivation, Op | CannotJudgeError]:
        is_shared = _is_shared(kernel, self._plain.reference)
        key = [(each.name, each.kind, each.default) for each in signature_of(kernel).values()]
        if is_shared and (found := self._derived.get(repr(key))):
            return found
        with self._session(None):
            seed_generators(derive_seed(self._options.seed), present_devices())
            derivation = Derivation(self._plain, kernel)
        with self._session(derivation):
            seed_generators(derive_seed(self._options.seed), present_devices())
            try:
                found = derivation, derivation.op(derivation.operands.device.type)
            except CannotJudgeError as error:
                found = derivation, error
        if is_shared and derivation.suits_other_kernels:
            self._derived[repr(key)] = found
        return found

    @contextlib.contextmanager
    def _session(self, derivation: Derivation | None) -> Iterator[None]:
        with borrowed_state(present_devices()), compiling_afresh():
            try:
                yield
            finally:
                if derivation:
                    derivation.calls.close()

    def _setting(
        self, kernel: Any, task: Task, cell: Cell, device: Device, derivation: Derivation, progress: Progress
    ) -> Setting:
        verdict = check_kernel(kernel, task, device, advise=not task.config.stops_early, link=progress)
        if verdict.status == "crash":
            return Setting(CellResult.of(cell, verdict))
        measured = [name for name in verdict.profiles if budget_used(verdict, name) < float("inf")]
        worst = sorted(measured, key=lambda name: -budget_used(verdict, name))[: verdict.failing]
        reported = {*worst, *(name for name in list(verdict.profiles)[:1] if name in measured)}
        task = replace(task, kept=None, oracle=Expected)

        @contextlib.contextmanager
        def behind(failure: Failure) -> Iterator[Behind]:
            again = replace(task, config=task.config.after(verdict))
            alike = functools.partial(failure_on_its_input, kernel, again, device)
            with self._session(derivation), torch.enable_grad():
                yield Behind(*input_behind(failure, kernel, task, device), derivation.operands, alike)

        def by_floor() -> dict[str, Verdict]:
            if not (verdict.ran and reported) or task.config.stops_early:
                return {}
            other = replace(task.op, floor="fused" if task.op.floor == "stepwise" else "stepwise", few_rows={})  # type: ignore[call-arg]
            only: dict[str, Any] = {"only_profiles": (*reported,), "only_checks": ("forward", "backward")}
            config = replace(task.config.after(verdict), reports_figures=True, **only)
            with self._session(derivation):
                second = check_kernel(kernel, replace(task, op=other, config=config, stock=None), device, advise=False)
            return {task.op.floor: verdict, other.floor: second}

        setting = Setting(CellResult.of(cell, verdict), by_floor)
        return replace(setting.settled(), behind=behind) if verdict.failing else setting


def _is_shared(kernel: Any, reference: Any) -> bool:
    """Functions with one signature share an op and its inputs. A module has state of its own."""
    return module_of(kernel) is None and module_of(reference) is None


def _dtype_as_given(operands: Operands) -> str:
    """The first tensor's, with the narrowest other one that is not merely a wide constant."""
    floats = [each for name, each in operands.given.items() if each.is_floating_point() and name not in operands.uncast]
    first, *others = dict.fromkeys(dtype_name(each.dtype) for each in floats or [torch.zeros(0)])
    if first not in axes.DTYPES:
        raise ValueError(
            f'the example is in {first}, and only fp32, fp16 and bf16 are judged; pass dtype="fp32" or another'
        )
    return "+".join([first, *sorted(set(others) & set(axes.DTYPES), key=lambda name: FORMATS[name].digits)[:1]])


def _autocast_on(device: str) -> str:
    return axes.autocast(torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else "off"


@contextlib.contextmanager
def _surrounded(surround: Callable[[], None]) -> Iterator[None]:
    """The caller's default device and dtype hold for the arguments that it makes."""
    surround()
    try:
        yield
    finally:
        pin()


def _name(function: Any) -> str:
    function = function.func if isinstance(function, functools.partial) else function
    owner = getattr(function, "__self__", None)
    if inspect.isclass(owner):  # the apply of an autograd.Function
        return owner.__name__
    return str(getattr(function, "__name__", type(function).__name__))
