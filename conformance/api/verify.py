"""Judging a live kernel against a plain reference, as users call it."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import product
from typing import Any, get_args

import torch

from conformance.api.judgement import Call, Judgement, Setting, budget_used
from conformance.checking import checks
from conformance.checking.engine import check_kernel, input_behind
from conformance.checking.task import Task
from conformance.checking.variant import Variant
from conformance.checking.verdict import Terms
from conformance.deriving.example import Plain
from conformance.deriving.op import Derivation
from conformance.deriving.operands import Operands
from conformance.deriving.profiles import KINDS, kind_of
from conformance.devices import device_named
from conformance.devices.base import Device
from conformance.errors import one_of, unknown
from conformance.oracle.cache import Cache
from conformance.oracle.expected import Expected
from conformance.oracle.problem import Problem, derive_seed
from conformance.oracle.runs import CannotJudgeError
from conformance.results.failure import Failure
from conformance.results.model import CellResult, Verdict
from conformance.spec import axes
from conformance.spec.cell import Cell, Seat
from conformance.spec.formats import FORMATS, dtype_name
from conformance.spec.op import Floor, Op
from conformance.spec.precision import Precision
from conformance.spec.profiles import PROMISES, Limits
from conformance.spec.space import SEARCH
from conformance.torch_compat import compiling_afresh, load_lazy_parts
from conformance.torch_state import SURROUNDINGS, TF32, borrowed_state, pin, present_devices, save, seed_generators

Names = Collection[int | str] | int | str
Session = Callable[[], contextlib.AbstractContextManager[object]]
load_lazy_parts()


def assert_conforms(
    kernel: Callable[..., Any],
    reference: Callable[..., Any],
    args: Any,
    kwargs: Mapping[str, Any] | None = None,
    *,
    dtype: Any = None,
    autocast: Any = None,
    floor: Floor = "stepwise",
    products: str | None = None,
    stress: bool = True,
    fixed: Names = (),
    in_place: Names = (),
    skip: Collection[str] = (),
    seed: int = 0,
    promises: Collection[str] = (),
    effort: float = 1.0,
    choices: Mapping[str, Sequence[Any]] | None = None,
) -> None:
    """Raise AssertionError, with a diagnosis, unless `kernel` computes what `reference` does, forward and backward.

    Both are functions or modules, and are called as `f(*args, **kwargs)`. `args` is a tuple of examples, or a function
    whose integer keyword defaults are the sizes of the tuple that it returns. No tolerance is needed: each error is
    held against what rounding alone would cause.

    dtype, autocast: one or a list, such as ["fp16", "bf16+fp32"]. By default, the tensors' own and the caller's.
        dtype may also be a dict, such as {"q": "bf16", "state": "fp32"}. The arguments that it leaves out keep theirs.
    floor: "stepwise" asks for the accuracy of the reference as written, and "fused" for that of a good fused kernel.
    products: "tf32", "fp8", "mxfp8", "mxfp4" or "nvfp4", if the operands of its matrix products are rounded to that.
    stress: also try other sizes and values than the example's.
    fixed: the positions or names of the arguments whose values stress must leave alone.
    in_place: those of the arguments that the kernel updates on purpose.
    skip: the names of checks and derived profiles to leave out.
    promises: further checks: "repeatable", "batch_invariant" or "past_int32".
    effort: scales the search, and below 1 also the longest sizes. Try 0.01 under Triton's interpreter.
    choices: the values to try for an option or a dimension, such as {"block_size": [64, 4096]}. One holds it still.

    Tensors, modules, generators and torch's settings are left as they were. docs/kernels.md says more.
    """
    __tracebackhide__ = True
    settings: dict[str, Any] = {"floor": floor, "products": products, "stress": stress, "fixed": fixed, "skip": skip}
    settings |= {"in_place": in_place, "seed": seed, "promises": promises, "effort": effort, "choices": choices}
    judgement = verify(kernel, reference, args, kwargs, dtype=dtype, autocast=autocast, **settings)
    if not judgement.ok:
        raise AssertionError(str(judgement))


def verify(
    kernel: Callable[..., Any],
    reference: Callable[..., Any],
    args: Any,
    kwargs: Mapping[str, Any] | None = None,
    *,
    dtype: Any = None,
    autocast: Any = None,
    floor: Floor = "stepwise",
    products: str | None = None,
    stress: bool = True,
    fixed: Names = (),
    in_place: Names = (),
    skip: Collection[str] = (),
    seed: int = 0,
    promises: Collection[str] = (),
    effort: float = 1.0,
    choices: Mapping[str, Sequence[Any]] | None = None,
) -> Judgement:
    """As `assert_conforms`, but return the verdict: `ok`, `failures`, and a readable `str`."""
    _require_callable("kernel", kernel)
    _require_callable("reference", reference)
    if not isinstance(kwargs, Mapping | None):
        raise TypeError(f"kwargs must be a dict; got a {type(kwargs).__name__}")
    if not isinstance(seed, int):
        raise TypeError(f"seed must be a whole number; got {seed!r}")
    if not isinstance(choices, Mapping | None):
        raise TypeError(f"choices must be a dict; got a {type(choices).__name__}")
    by_argument, dtype = (dtype, None) if isinstance(dtype, Mapping) else ({}, dtype)
    precision = Precision(products=None if products is None else axes.products(products))
    dtypes, modes, skipped = (
        _each("dtype", dtype, axes.dtype),
        _each("autocast", autocast, axes.autocast),
        _listed(skip),
    )
    promised = [one_of("promise", PROMISES, each) for each in _listed(promises)]
    surround, present = save([*SURROUNDINGS, *[TF32] * (precision.products == "tf32")]), present_devices()
    own_modes = {each.type: _autocast_on(each.type) for each in [torch.device("cpu"), *present]}
    plain = Plain(
        reference,
        args,
        kwargs or {},
        one_of("floor", get_args(Floor), floor),  # type: ignore[arg-type]
        stress,
        _listed(fixed),
        _listed(in_place),
        choices or {},
        by_argument,
        as_given=dtype is None,
        surrounding=functools.partial(_surrounded, surround),
    )
    cores, derivations = torch.get_num_threads(), list[Derivation]()

    @contextlib.contextmanager
    def session() -> Iterator[None]:
        with borrowed_state(present), compiling_afresh():
            try:
                yield
            finally:
                for each in derivations:
                    each.calls.close()

    with session():
        seed_generators(derive_seed(seed), present)
        derivations.append(derivation := Derivation(plain, kernel))
        operands, where = derivation.operands, derivation.operands.device
        if dtypes and not operands.weights and (pair := next((each for each in dtypes if "+" in each), None)):
            raise ValueError(f"dtype {pair}: no argument is a weight; make one an nn.Parameter, or use {pair[:4]}")
        settings = product(dtypes or [_dtype_as_given(operands)], modes or [own_modes.get(where.type, "off")])
        cells = [Cell(_name(reference), _name(kernel), *each, where.type, 1) for each in settings]
        try:
            op = derivation.op(where.type)
        except CannotJudgeError as error:
            return Judgement([Setting(CellResult.of(cells[0], Verdict(status="error", reason=str(error))))])
        limits = replace(_limits(op, skipped), promises=promised)
        terms = Terms(precision, limits, seed=seed, effort=axes.effort(effort), reports_figures=False)
        task = Task(op, terms, stock=reference, surround=surround, cores=cores)
        device = device_named(where.type, Seat(local_rank=where.index or 0))
        return Judgement([_judge(kernel, task, cell, device, session, operands) for cell in cells])


def _judge(kernel: Any, task: Task, cell: Cell, device: Device, session: Session, operands: Operands) -> Setting:
    task = replace(
        task, terms=replace(task.terms, precision=replace(cell.precision, products=task.terms.precision.products))
    )
    cache = Cache()

    def oracle(problem: Problem) -> Expected:
        """Only the checks that call the kernel again pose a problem twice."""
        return cache.expected(problem) if problem.profile.rerun else Expected(problem)

    verdict = check_kernel(kernel, replace(task, oracle=oracle), device)
    measured = [name for name in verdict.profiles if budget_used(verdict, name) < float("inf")]
    worst = sorted(measured, key=lambda name: -budget_used(verdict, name))[: verdict.failing]
    shown = {*worst, *(name for name in list(verdict.profiles)[:1] if name in measured)}

    def call_behind(failure: Failure) -> Call:
        with session(), torch.enable_grad():
            return _as_a_call(*input_behind(failure, kernel, task, device), operands)

    def by_floor() -> dict[str, Verdict]:
        if not (verdict.ran and shown):
            return {}
        other = replace(task.op, floor="fused" if task.op.floor == "stepwise" else "stepwise", few_rows={})  # type: ignore[call-arg]
        terms = replace(
            task.terms.after(verdict),
            only_profiles=(*shown,),
            only_checks=("forward", "backward"),
            reports_figures=True,
        )
        with session():
            second = check_kernel(kernel, replace(task, op=other, terms=terms, stock=None), device, advise=False)
        return {task.op.floor: verdict, other.floor: second}

    setting = Setting(CellResult.of(cell, verdict), by_floor)
    return replace(setting.settled(), call_behind=call_behind) if verdict.failing else setting


def _as_a_call(problem: Problem, variant: Variant, operands: Operands) -> Call:
    tensors = {}
    for name, value in problem.tensors.items():
        laid = variant.lay_out(name, value.to("cpu" if name in operands.on_host else operands.device)).detach()
        tensors[name] = laid.requires_grad_(name in problem.differentiable and variant.expects_gradient(name))
    args, kwargs = operands.example.call(lambda *a, **k: (a, k), operands.arguments_at(problem.profile, tensors))
    return args, kwargs, {path: tensors[name].detach() for path, name in operands.state.kernel.lent.items()}


def _limits(op: Op, skip: Collection[str]) -> Limits:
    names, check_names = (
        [*(each.name for each in op.profiles[1:]), SEARCH],
        [name for name in checks.BUILT_IN if name != "runs"],
    )
    for name in skip:
        # Which profiles can be derived depends on the example, so a name need only be of a known kind.
        if name not in (*check_names, *names, *op.dropped, *KINDS) and (
            op.profiles[1:] or kind_of(str(name)) not in KINDS
        ):
            raise ValueError(
                f"skip: {unknown('check or profile', name, dict.fromkeys([*check_names, *KINDS, *names]))}"
            )
    return Limits(
        skip_profiles=[name for name in names if name in skip or kind_of(name) in skip],
        skip_checks=[name for name in check_names if name in skip and name != "backward"],
        backward="backward" not in skip,
    )


def _dtype_as_given(operands: Operands) -> str:
    """The first tensor's, with the narrowest other one that is not merely a wide constant."""
    floats = [each for name, each in operands.given.items() if each.is_floating_point() and name not in operands.uncast]
    first, *others = dict.fromkeys(dtype_name(each.dtype) for each in floats or [torch.zeros(0)])
    if first not in axes.DTYPES:
        raise ValueError(
            f'the example is in {first}, and only fp32, fp16 and bf16 are judged; pass dtype="fp32" or another'
        )
    return "+".join([first, *sorted(set(others) & set(axes.DTYPES), key=lambda name: FORMATS[name].digits)[:1]])


def _require_callable(role: str, given: object) -> None:
    if isinstance(given, type):
        wanted = "its .apply" if issubclass(given, torch.autograd.Function) else "an instance"
        raise TypeError(f"the {role} is the class {given.__name__}; pass {wanted}")
    if not callable(given):
        raise TypeError(f"the {role} must be a function or a module, not its result; got a {type(given).__name__}")


def _listed(given: Any) -> list[Any]:
    return (
        [] if given is None else list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    )


def _each(argument: str, given: object, parse: Callable[[object], str]) -> list[str]:
    if given is not None and not _listed(given):
        raise ValueError(f"{argument} is empty, so nothing would be judged")
    return list(dict.fromkeys(map(parse, _listed(given))))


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
