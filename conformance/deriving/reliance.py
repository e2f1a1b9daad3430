"""What the kernel counts on in its example, found by calling it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from conformance.deriving.modules import module_of
from conformance.deriving.operands import Operands
from conformance.deriving.trees import tensors_in
from conformance.torch_state import seed_generators

_NOISE = 0.01  # such as that of atomic sums, against the norm of a result
_ROUNDING = 0.05  # likewise, between a kernel and its reference


def read_by_the_kernel(operands: Operands, ignored: Sequence[str]) -> list[str]:
    """Of the arguments that the reference ignores. These restate others, as saved statistics do.

    A kernel that is no function is taken to read the integers alone.
    """
    kernel, given = operands.kernel_as_a_function, operands.example.tensors
    if kernel is None or not ignored:
        return [name for name in ignored if operands.is_whole(name)]
    before = _results(operands, kernel, given)

    def is_read(name: str) -> bool:
        other = torch.zeros_like(given[name]) if operands.is_whole(name) else 2 * given[name].detach().float() + 1
        other = other.to(given[name].dtype).requires_grad_(given[name].requires_grad)
        after = _results(operands, kernel, {**given, name: other})
        return not (before and after and len(before) == len(after) and all(map(_are_alike, before, after)))

    return list(filter(is_read, ignored))


def takes_any_mask(operands: Operands, reference: Callable[..., Any], name: str) -> bool:
    """Whether it reads each element of a mask that pads on one side, and does not merely count them."""
    kernel, given = operands.kernel_as_a_function, operands.example.tensors
    if kernel is None or module_of(reference) or name not in given:
        return operands.given[name].is_floating_point()
    got, expected = (_results(operands, each, {**given, name: given[name].flip(-1)}) for each in (kernel, reference))
    if not (got and expected and len(got) == len(expected)):
        return False
    return any(each.isnan().any() for each in got) or all(
        _are_alike(*it, _ROUNDING) for it in zip(expected, got, strict=True)
    )


def _results(operands: Operands, kernel: Callable[..., Any], given: Mapping[str, Tensor]) -> list[Tensor] | None:
    """With the gradients, and what it writes to. None if it raises."""
    example = operands.example
    leaves = {name: each.detach().requires_grad_(each.requires_grad) for name, each in given.items()}
    seed_generators(0, [operands.device])
    try:
        with torch.enable_grad():
            tensors = {name: each.clone() for name, each in leaves.items()}
            results = [*tensors_in(example.call(kernel, example.arguments_with(tensors, {})), "").values()]
            roots, wanted = ([each for each in it if each.requires_grad] for it in (results, leaves.values()))
            upstream = [torch.randn_like(each) for each in roots]
            gradients = torch.autograd.grad(roots, wanted, upstream, materialize_grads=True) if roots and wanted else ()
    except Exception:
        return None
    return [each.detach() for each in (*results, *gradients, *(tensors[name] for name in operands.in_place))]


def _are_alike(one: Tensor, other: Tensor, share: float = _NOISE) -> bool:
    one, other = (each.float().nan_to_num(0, 0, 0) for each in (one, other))
    return one.shape == other.shape and bool((one - other).norm() <= share * one.norm())
