"""Running an op's reference, forward and backward."""

import contextlib
import inspect
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from conformance.oracle.marks import Draw, Exact
from conformance.oracle.problem import DIFFERENTIABLE, Problem
from conformance.oracle.rounding import takes_any_dtype
from conformance.oracle.spelled_out import flex_attention
from conformance.oracle.widening import Wide, Widening, narrow
from conformance.spec.op import Op, Profile, named
from conformance.spec.precision import Precision
from conformance.torch_compat import autocast_rules_of, autocast_switched, cudnn_switched_off, flex_attention_as
from conformance.torch_state import eagerly, present_devices, seed_generators

Key = tuple[str, str]  # ("output" or "gradient", name)
_E2M1_AS_E4M3 = [sign | bits for sign in (0, 0x80) for bits in (0, 0x30, 0x38, 0x3C, 0x40, 0x44, 0x48, 0x4C)]


@dataclass(frozen=True)
class Outline:
    """What a kernel's output must look like."""

    shape: torch.Size
    dtype: torch.dtype  # that the reference gives it
    has_gradient: bool
    is_computed: bool = True  # or else it follows from the operands' extremes alone, as a quantiser's scale does


@dataclass
class Evaluation:
    values: dict[Key, Tensor]
    outlines: dict[str, Outline]


def takes_store(op: Op, operands: Mapping[str, object]) -> bool:
    parameters = list(inspect.signature(op.reference).parameters.values())
    if any(each.kind == each.VAR_POSITIONAL for each in parameters):
        return True
    leading = [each for each in parameters if each.kind != each.VAR_KEYWORD and each.kind != each.KEYWORD_ONLY]
    return (
        len(leading) > 1
        and leading[1].name not in operands
        and (leading[1].name == "store" or leading[1].default is leading[1].empty)
    )


def call_reference(op: Op, profile: Profile, store: Exact, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    returned = op.reference(profile, *[store] * takes_store(op, tensors), **tensors)
    return {name: comparable(each) for name, each in named(returned).items()}


def comparable(result: Any) -> Any:
    """A tensor as a dense and real one. The real and the imaginary part lie along a further dimension.

    So does each pair of float4, as the same numbers in float8.
    """
    if not isinstance(result, Tensor):
        return result
    if result.dtype == torch.float4_e2m1fn_x2:
        codes = torch.stack([(bits := result.view(torch.uint8)) & 15, bits >> 4], -1).long()
        return torch.tensor(_E2M1_AS_E4M3, dtype=torch.uint8, device=bits.device)[codes].view(torch.float8_e4m3fn)
    result = result if result.layout == torch.strided else result.to_dense()
    return torch.view_as_real(result.resolve_conj()) if result.is_complex() else result


def is_from_the_reference(error: Exception) -> bool:
    running = (call_reference.__code__, _backward.__code__)
    return any(frame.f_code in running for frame, _ in traceback.walk_tb(error.__traceback__))


def evaluate(problem: Problem, dtype: torch.dtype, store: Exact) -> Evaluation:
    """With every tensor in `dtype`."""
    leaves = {name: _fresh(problem.tensors[name], dtype).requires_grad_() for name in problem.differentiable}
    with problem.place.or_the_host():
        outputs = _forward(problem, dtype, store, leaves)
        upstream = {name: store.jitter(problem.upstream(name, output.shape)) for name, output in outputs.items()}
        return _backward(problem, leaves, outputs, lambda name: upstream[name].to(outputs[name].dtype))


def evaluate_in_batch(problem: Problem, count: int, generator: torch.Generator) -> list[dict[Key, Tensor]]:
    """So many draws in one pass, since a small problem's time goes on dispatch rather than arithmetic."""

    def one_draw(leaves: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        return _forward(problem, torch.float32, Draw(problem, generator), leaves)

    leaves = {
        name: torch.stack([problem.tensors[name].float()] * count).requires_grad_() for name in problem.differentiable
    }
    outputs = torch.vmap(one_draw, randomness="different")(leaves)
    jitter = Draw(problem, generator).jitter
    upstream = {name: jitter(problem.upstream(name, each.shape[1:]).expand_as(each)) for name, each in outputs.items()}
    results = _backward(problem, leaves, outputs, lambda name: upstream[name].to(outputs[name].dtype)).values
    return [{key: value[index] for key, value in results.items()} for index in range(count)]


def evaluate_widened(
    problem: Problem, mode: Widening, nominal: Precision | None, before: Callable[[str, Tensor], None] | None = None
) -> Evaluation:
    """The operands show the dtype of `nominal`'s inputs, or without it their own.

    `before` gets each of them, and each upstream gradient as `NAME.grad`.
    """
    dtype, precision = (nominal.inputs.dtype, nominal) if nominal else (None, problem.allowance.precision)
    operands, mode.home = {}, problem.place.device
    for name, tensor in problem.tensors.items():
        operands[name] = mode.widen(
            tensor, dtype if takes_any_dtype(tensor) else None, live=name in problem.differentiable
        )
        if before:
            before(name, operands[name])
    leaves = {name: operands[name].requires_grad_() for name in problem.differentiable}
    if not problem.op.recover:  # it is to draw what the kernel draws
        is_present = mode.device != "cpu" and any(each.type == mode.device for each in present_devices())
        seed_generators(problem.seed + problem.seed_offset, [torch.device(mode.device)] * is_present)
    with problem.place.or_the_host(), plain_operators(), mode:
        operands |= {name: leaves[name].clone() for name in problem.writable if name in leaves}
        with _autocasting(precision, problem.allowance.device):
            outputs = call_reference(problem.op, problem.profile, Exact(), operands)
        mode.in_backward = True

        def upstream(name: str) -> Tensor:
            with mode.paused():
                drawn, own = problem.upstream(name, outputs[name].shape), outputs[name].dtype
                if own.itemsize == 2 and own not in problem.upstream_recipe.dtypes:  # the kernel gets it rounded
                    drawn = drawn.to(own).float()
                gradient = mode.widen(drawn, own)
                if before:
                    before(f"{name}.grad", gradient)
                return gradient

        found = _backward(problem, leaves, outputs, upstream)
    return Evaluation({key: narrow(value) for key, value in found.values.items()}, found.outlines)


@contextlib.contextmanager
def _autocasting(precision: Precision, device: str) -> Iterator[None]:
    """By the device's rules, though the tensors are on the CPU. The reference may switch it under either name."""

    # The device's own autocast turns itself off for a call that has integers there, so its switch is followed instead.
    is_on, switch = dict.fromkeys(("cpu", device), precision.autocast is not None), torch.set_autocast_enabled

    def switched(*args: Any) -> None:
        is_on[args[0] if len(args) > 1 else "cuda"] = args[-1]
        switch(*args)

    def states() -> list[torch.dtype | None]:
        return [torch.get_autocast_dtype(each) if is_on[each] else None for each in ("cpu", device)]

    with contextlib.ExitStack() as undo:
        undo.enter_context(precision.autocasting("cpu"))
        if device != "cpu":
            own = precision.autocast.dtype if precision.autocast else None
            undo.enter_context(autocast_switched(device, own))
            undo.enter_context(mock.patch.object(torch, "set_autocast_enabled", switched))
            undo.enter_context(autocast_rules_of(device, lambda: next((each for each in states() if each != own), own)))
        yield


@contextlib.contextmanager
def plain_operators() -> Iterator[None]:
    """The fused ones have no fp64, and hide the products within them."""
    plain_convolutions = torch.backends.mkldnn.flags(enabled=False, allow_tf32=None)
    with (
        mock.patch.object(torch, "ctc_loss", _ctc_loss),
        plain_convolutions,
        cudnn_switched_off(),
        flex_attention_as(flex_attention),
        sdpa_kernel(SDPBackend.MATH),
        eagerly(),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore")  # they would be about inputs that the user never gave
        yield


def _ctc_loss(log_probs: Tensor, targets: Tensor, *args: Any, _stock: Any = torch.ctc_loss, **kwargs: Any) -> Any:
    """Given its lengths as lists, it writes them through a pointer, which a widened tensor lacks."""
    return _stock(log_probs, targets, *map(torch.as_tensor, args[:2]), *args[2:], **kwargs)


def outlines_of(problem: Problem) -> dict[str, Outline]:
    """Of an op with a dtype rule of its own."""
    return evaluate(problem, torch.float32, Exact()).outlines


def _forward(problem: Problem, dtype: torch.dtype, store: Exact, leaves: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
    tensors = {name: leaves[name] if name in leaves else _fresh(each, dtype) for name, each in problem.tensors.items()}
    tensors |= {name: store.operand(name, tensors[name]) for name in problem.named(*DIFFERENTIABLE)}
    with contextlib.nullcontext() if problem.place.is_host else problem.place.device:
        return call_reference(problem.op, problem.profile, store, tensors)


def _backward(
    problem: Problem, leaves: Mapping[str, Tensor], outputs: Mapping[str, Tensor], upstream: Callable[[str], Any]
) -> Evaluation:
    roots = [name for name, output in outputs.items() if output.requires_grad and name not in problem.operands]
    results = {("output", name): output.detach() for name, output in outputs.items()}
    if roots and leaves:
        given = [upstream(name) for name in roots]
        captured = problem.op.captured
        wanted = [(name, each) for name, leaf in leaves.items() for each in (leaf, *captured.get(name, ()))]
        found = torch.autograd.grad(
            [outputs[name] for name in roots], [each for _, each in wanted], given, materialize_grads=True
        )
        for (name, _), gradient in zip(wanted, found, strict=True):
            results["gradient", name] = (
                results["gradient", name] + gradient if ("gradient", name) in results else gradient
            )
    outlines = {
        name: Outline(t.shape, t.dtype, name in roots and bool(leaves), not isinstance(t, Wide) or t.origin.computed)
        for name, t in outputs.items()
    }
    return Evaluation(results, outlines)


def _fresh(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.to(dtype if takes_any_dtype(tensor) else tensor.dtype, copy=True)
