"""Having a user's module hold the suite's tensors, and leaving it as it was."""

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from conformance.borrowing import borrowed
from conformance.deriving.example import BadExampleError
from conformance.torch_compat import forbid_own_tensors

# One module is lent at a time, since the kernel's and the reference's may contain each other.
_loan = contextlib.ExitStack()
_terms_of_loan: list[object] = []


def module_of(function: Any) -> nn.Module | None:
    """The module that `function` is, or is a method of."""
    return next((each for each in (function, getattr(function, "__self__", None)) if isinstance(each, nn.Module)), None)


def state_of(module: nn.Module) -> dict[str, Tensor]:
    """The parameters and buffers that it holds now."""
    every = dict([*module.named_parameters(), *module.named_buffers()])
    for name, tensor in every.items():
        if nn.parameter.is_lazy(tensor) or tensor.is_meta:
            raise BadExampleError(f"{name} has no values yet; load the weights, or call a lazy module once, first")
    return every


def is_plain(tensor: Tensor) -> bool:
    """Whether its elements are all there is to it."""
    return type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided and not tensor.is_quantized


def needs_state_of(module: nn.Module, call: Callable[[], object]) -> bool:
    """Whether a function looks the module's tensors up. If not, it cannot follow when they are changed."""
    with contextlib.suppress(Exception), borrowed(module, lambda own: own, lambda own: own), torch.no_grad():
        for each in module.modules():
            forbid_own_tensors(each)
        call()
        return False
    return True


def end_loan() -> None:
    _loan.close()
    _terms_of_loan.clear()


@dataclass(frozen=True)
class Holder:
    """How one side's module takes part in a call. It keeps a copy of each tensor for which it is lent no operand."""

    module: nn.Module | None = None
    lent: Mapping[str, str] = field(default_factory=dict)  # the operand for each path in the module
    views: Mapping[str, Callable[[Tensor], Tensor]] = field(default_factory=dict)  # where that is only a part of one
    cast_like: Mapping[str, str] = field(default_factory=dict)  # for a tensor of its own, the operand with its dtype
    paths: Mapping[str, str] = field(default_factory=dict)  # by operand, where to look for its new value

    def hold(self, tensors: Mapping[str, Tensor], device: torch.device, *, afresh: bool) -> None:
        """They stay after the call, since a backward pass may look them up again.

        With `afresh` it forgets what an earlier call did to it, even if the tensors are the same.
        """
        terms = [self.module, *(tensors[name] for name in (*self.lent.values(), *self.cast_like.values()))]
        if self.module is None or (not afresh and list(map(id, terms)) == list(map(id, _terms_of_loan))):
            return
        end_loan()
        paths = {id(each): path for path, each in state_of(self.module).items()}

        def stand_in(own: Tensor) -> Tensor:
            path = paths[id(own)]
            if path not in self.lent:
                return _kept(own, device, tensors[self.cast_like[path]].dtype if path in self.cast_like else own.dtype)
            tensor = tensors[self.lent[path]]
            return self.views[path](tensor).contiguous() if path in self.views else tensor

        _loan.enter_context(borrowed(self.module, stand_in, stand_in))
        _terms_of_loan.extend(() if afresh else terms)


def _kept(own: Tensor, device: torch.device, dtype: torch.dtype) -> Tensor:
    if not is_plain(own):  # a copy may lack what it needs
        with torch.enable_grad():  # the call may come from a checkpoint
            return own if (own.device, own.dtype) == (device, dtype) else own.to(device, dtype)
    copy = with_strides(own.detach().to(device, dtype, copy=True), own.stride())
    if isinstance(own, nn.Parameter) and type(copy) is Tensor:
        copy = nn.Parameter(copy, requires_grad=False)
    vars(copy).update(vars(own))
    return copy


def with_strides(tensor: Tensor, strides: tuple[int, ...]) -> Tensor:
    """A copy keeps only the order of the strides, and not their gaps. An expanded tensor stays a full one."""
    if tensor.stride() == strides or 0 in strides or type(tensor) not in (Tensor, nn.Parameter):
        return tensor
    room = sum((length - 1) * step for length, step in zip(tensor.shape, strides, strict=True)) + 1
    return tensor.new_zeros(room).as_strided(tensor.shape, strides).copy_(tensor.detach())
