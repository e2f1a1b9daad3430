"""A worker's part of the sweep: one of PyTorch's operators, on its own samples and on long sums made from them."""

import contextlib
import functools
import itertools
import warnings
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from conformance.checking.engine import Task, check_profiles
from conformance.checking.verdict import ProfileReport, Terms
from conformance.deriving.example import BadExampleError, Plain
from conformance.deriving.op import Derivation
from conformance.devices import device_named
from conformance.isolation.worker import Worker
from conformance.oracle.floor import CannotJudgeError
from conformance.spec.op import DerivedOp, Profile
from conformance.spec.precision import Precision
from conformance.torch_compat import op_infos, tree_leaves, tree_map_only
from conformance.torch_state import pin, seed_generators

_MOST_SAMPLES, _MOST_LOOKED_AT = 4, 64
_LONG_SUMS = ("long", "repeated")


def operator_names() -> list[str]:
    return sorted(op_infos())


def judge(name: str, terms: Terms) -> Iterator[ProfileReport | dict[str, str | None]]:
    """First its autocast policy, or why it cannot be judged, and then a report for each profile."""
    warnings.simplefilter("ignore")
    try:
        ops = _ops_of(name)
    except CannotJudgeError as error:
        yield {"obstacle": str(error)}
        return
    function, device = op_infos()[name].op, device_named("cpu")
    yield {"policy": _policy(function, _samples(name), terms.precision)}
    for op in ops:
        yield from check_profiles(function, Task(op, terms), device, Worker.current)


@functools.lru_cache(maxsize=1)
def _samples(name: str) -> list[tuple[tuple[Any, ...], dict[str, Any]]]:
    """A spread of those with the most elements, the largest first."""
    info = op_infos()[name]
    if not info.supports_dtype(torch.float32, "cpu"):
        raise CannotJudgeError("it takes no floating-point tensor on the CPU")
    if "empty" in name or name.startswith("resize"):
        raise CannotJudgeError("its result is uninitialised memory")
    pin()
    seed_generators(0)
    made = info.sample_inputs("cpu", torch.float32, requires_grad=info.supports_autograd)
    given = [((each.input, *each.args), each.kwargs) for each in itertools.islice(made, _MOST_LOOKED_AT)]
    usable = sorted((each for each in given if _elements(each)), key=_elements, reverse=True)
    larger = usable[: max(_MOST_SAMPLES, len(usable) // 2)]
    return larger[:: max(1, len(larger) // _MOST_SAMPLES)][:_MOST_SAMPLES]


def _elements(sample: object) -> int:
    return max((each.numel() for each in _floats(sample)), default=0)


def _floats(value: object) -> list[Tensor]:
    return [each for each in tree_leaves(value) if isinstance(each, Tensor) and each.is_floating_point()]


@functools.lru_cache(maxsize=1)
def _ops_of(name: str) -> list[DerivedOp]:
    """Each sample as an op, which is its own reference under the unmarked floor. The first also has long sums."""
    ops: list[DerivedOp] = []
    obstacle = "none of its samples has a floating-point tensor"
    for args, kwargs in _samples(name):
        plain = Plain(op_infos()[name].op, args, kwargs, stress=not ops, kinds=_LONG_SUMS)
        try:
            op = Derivation(plain).op()
        except (CannotJudgeError, BadExampleError) as error:
            obstacle = str(error)
            continue
        if op.random:
            obstacle = "it is random"
            continue
        ops.append(replace(op, profiles=[Profile(f"sample_{len(ops) + 1}"), *op.profiles[1:]], dropped={}, notes=()))
    if not ops:
        raise CannotJudgeError(obstacle)
    return ops


def _policy(function: Any, samples: list[Any], precision: Precision) -> str | None:
    """From the dtype that autocast makes of fp32 inputs, and of half ones."""
    if (half := precision.autocast) is None:
        return None

    def result(dtype: torch.dtype, autocast: bool) -> torch.dtype | None:
        def cast(tensor: Tensor) -> Tensor:
            return tensor.detach().to(dtype if tensor.is_floating_point() else tensor.dtype, copy=True)

        args, kwargs = tree_map_only(Tensor, cast, samples[0])
        with contextlib.suppress(Exception), torch.autocast("cpu", half.dtype, enabled=autocast):
            results = [each for each in tree_leaves(function(*args, **kwargs)) if isinstance(each, Tensor)]
            return results[0].dtype.to_real()
        return None

    Worker.current.enter("forward")
    plain, lowered, wide = result(half.dtype, False), result(torch.float32, True), result(half.dtype, True)
    Worker.current.enter(None)
    if lowered == half.dtype != result(torch.float32, False):
        return "lower"
    return "fp32" if wide not in (None, plain) else "input"
