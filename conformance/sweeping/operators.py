"""A worker's part of the sweep: one of PyTorch's operators, on its own samples and on long sums made from them."""

import functools
import itertools
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor

from conformance.checking.engine import check_profiles
from conformance.checking.raised import raised
from conformance.checking.task import Task
from conformance.checking.verdict import CheckConfig, ProfileReport
from conformance.deriving.derived_op import DerivedOp
from conformance.deriving.example import BadExampleError, Plain
from conformance.deriving.op import Derivation
from conformance.devices import device_named
from conformance.isolation.worker import Worker
from conformance.oracle.runs import CannotJudgeError
from conformance.report.sweep import MIXED_POLICY, POLICIES
from conformance.results.model import Verdict
from conformance.spec.dtype_rule import Policy
from conformance.spec.formats import NumberFormat
from conformance.spec.op import DerivedProfile
from conformance.torch_compat import op_infos, tree_leaves, tree_map_only
from conformance.torch_state import pin, seed_generators

_MOST_SAMPLES, _MOST_LOOKED_AT, _MOST_ELEMENTS = 4, 64, 100_000
_SAMPLES_ONLY = (
    *("_[!_]*", "native_*", "torch.ops.*"),  # they trust their caller with the shapes, and would write out of bounds
    *("*embedding_bag", "*lu_solve", "lu_unpack"),  # their offsets and pivots cannot be drawn anew
    "*.chunked*",  # with its samples' chunks of a few rows, a long sum takes thousands of steps
    *("*prod", "matrix_exp"),  # a long product overflows every dtype
)
_NO_TRUTH = {
    "*empty*": "its result is uninitialised memory",
    "resize*": "its result is uninitialised memory",
    "*sparse*": "it works on sparse tensors",
    "linalg.eig": "its vectors are defined only up to a phase",
    "nextafter": "its result is defined by the dtype",
}


@dataclass(frozen=True)
class Sample:
    function: Any
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]

    @property
    def elements(self) -> int:
        """Of its largest floating-point tensor. With an empty one there is little to judge, so that counts as 0."""
        counts = [each.numel() for each in _tensors((self.args, self.kwargs)) if each.is_floating_point()]
        return max(counts, default=0) * all(counts)

    @property
    def names_a_dtype(self) -> bool:
        """Its result then has that dtype, whatever autocast does."""
        return any(isinstance(each, torch.dtype) for each in tree_leaves((self.args, self.kwargs)))

    def result(self, dtype: torch.dtype, autocast: NumberFormat | None = None) -> torch.dtype | Exception | None:
        """The dtype of its first tensor, if it returns one."""
        found = self._results(dtype, autocast)
        return found if isinstance(found, Exception) else next((each.dtype for each in found), None)

    @property
    def tells_nothing(self) -> bool:
        """As a product does that has a zero in every row."""
        found = self._results(torch.float32)
        return not isinstance(found, Exception) and not any(each.to_dense().nan_to_num(0, 0, 0).any() for each in found)

    def _results(self, dtype: torch.dtype, autocast: NumberFormat | None = None) -> list[Tensor] | Exception:
        def cast(tensor: Tensor) -> Tensor:
            return tensor.detach().to(dtype if tensor.is_floating_point() else tensor.dtype, copy=True)

        args, kwargs = tree_map_only(Tensor, cast, (self.args, self.kwargs))
        Worker.current.enter("forward")
        try:
            with torch.autocast("cpu", autocast.dtype if autocast else None, enabled=autocast is not None):
                return _tensors(self.function(*args, **kwargs))
        except Exception as error:
            return error
        finally:
            Worker.current.enter(None)


def operator_names() -> list[str]:
    return sorted(op_infos())


def judge(name: str, config: CheckConfig) -> Iterator[Verdict | ProfileReport]:
    """First what is known without a reference, and then a report for each profile, if that is still `not_run`."""
    warnings.simplefilter("ignore")
    half, autocast = config.precision.inputs.dtype, config.precision.autocast
    try:
        samples = _samples(name)
        results = [sample.result(half, autocast) for sample in samples]
        errors = [each for each in results if isinstance(each, Exception)]
        if len(errors) == len(samples):
            refusal = raised(errors[0])
            yield Verdict(status="unsupported", reason=f"forward raised {refusal}", refusal=refusal)
            return
        in_fp32 = autocast is not None and _policy(samples[0], autocast) == "fp32"
        ops = _ops_of(name, long_sums=not in_fp32 and not any(fnmatchcase(name, each) for each in _SAMPLES_ONLY))
    except CannotJudgeError as error:
        yield Verdict(status="not_run", reason=str(error))
        return
    yield _under_autocast(name, autocast) if autocast else Verdict(status="not_run")
    for op in ops:
        yield from check_profiles(op_infos()[name].op, Task(op, config), device_named("cpu"), Worker.current)


@functools.lru_cache(maxsize=1)
def _usable_samples(name: str) -> list[Sample]:
    """The largest first."""
    info = op_infos()[name]
    for pattern, reason in _NO_TRUTH.items():
        if fnmatchcase(name, pattern):
            raise CannotJudgeError(reason)
    if not info.supports_dtype(torch.float32, "cpu"):
        raise CannotJudgeError("it takes no floating-point tensor on the CPU")
    pin()
    seed_generators(0)
    made = info.sample_inputs("cpu", torch.float32, requires_grad=info.supports_autograd)
    given = (Sample(info.op, (each.input, *each.args), each.kwargs) for each in made)
    first = itertools.islice((each for each in given if 0 < each.elements <= _MOST_ELEMENTS), _MOST_LOOKED_AT)
    usable = sorted(first, key=lambda each: -each.elements)
    if not usable:
        raise CannotJudgeError("none of its samples has a floating-point tensor")
    if isinstance(in_fp32 := usable[0].result(torch.float32), Exception):
        raise CannotJudgeError(f"in fp32 it raised {raised(in_fp32)}")
    if in_fp32 is None:
        raise CannotJudgeError("it returns no tensor")
    return usable


@functools.lru_cache(maxsize=1)
def _samples(name: str) -> list[Sample]:
    """A spread of those with the most elements, the largest first."""
    usable = _usable_samples(name)
    usable = [each for each in usable if not each.tells_nothing] or usable
    larger = usable[: max(_MOST_SAMPLES, len(usable) // 2)]
    return larger[:: max(1, len(larger) // _MOST_SAMPLES)][:_MOST_SAMPLES]


def _tensors(value: object) -> list[Tensor]:
    return [each for each in tree_leaves(value) if isinstance(each, Tensor)]


@functools.lru_cache(maxsize=2)
def _ops_of(name: str, *, long_sums: bool) -> list[DerivedOp]:
    """Each sample as an op, which is its own reference under the unmarked floor. The first has the long sums."""
    ops, obstacle = list[DerivedOp](), "it is random"
    for sample in _samples(name):
        plain = Plain(sample.function, sample.args, sample.kwargs, stress=long_sums and not ops, only_long_sums=True)
        try:
            op = Derivation(plain).op()
        except (CannotJudgeError, BadExampleError) as error:
            obstacle = str(error)
            continue
        if not op.random:
            # As a derived one, it is left out where its true results do not fit the dtype.
            as_given = DerivedProfile(f"sample_{len(ops) + 1}")
            ops.append(replace(op, profiles=[as_given, *op.profiles[1:]], dropped={}, notes=()))
    if not ops:
        raise CannotJudgeError(obstacle)
    return ops


def _under_autocast(name: str, half: NumberFormat) -> Verdict:
    """An operator may call another kernel for each rank of input or each option, and autocast has a rule for each."""
    dimensions: dict[Policy, set[int]] = {}
    samples = _usable_samples(name)
    for sample in [each for each in samples if not each.names_a_dtype] or samples:
        if policy := _policy(sample, half):
            dimensions.setdefault(policy, set()).add(_tensors((sample.args, sample.kwargs))[0].dim())
    if len(dimensions) < 2:
        return Verdict(status="not_run", policy=next(iter(dimensions), None))
    if sum(map(len, dimensions.values())) > len(set().union(*dimensions.values())):
        words = " or ".join(POLICIES[policy] for policy in sorted(dimensions)) + ", by its arguments"
    else:
        spelled = {policy: ", ".join(f"{each}-D" for each in sorted(own)) for policy, own in sorted(dimensions.items())}
        words = "; ".join(f"{POLICIES[policy]} for {own} inputs" for policy, own in spelled.items())
    return Verdict(status="not_run", leads={MIXED_POLICY: words})


def _policy(sample: Sample, half: NumberFormat) -> Policy | None:
    """From the dtype that autocast makes of fp32 inputs, and of half ones."""
    if sample.result(torch.float32, half) == half.dtype != sample.result(torch.float32):
        return "lower"
    if not isinstance(under_autocast := sample.result(half.dtype, half), torch.dtype):
        return None
    return "input" if under_autocast == sample.result(half.dtype) else "fp32"
