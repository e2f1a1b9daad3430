"""A model with its inputs and its loss, as one module."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from conformance.auditing.nested import rebuild, tensors_in
from conformance.oracle.totals import MASKED
from conformance.results.audit import LOSS


class BadModelError(ValueError):
    """What was given cannot be audited."""


class Loss(nn.Module):
    def __init__(self, loss_fn: Callable[[Any], Tensor]) -> None:
        super().__init__()
        self.loss_fn = loss_fn

    def forward(self, output: Any) -> Any:
        return self.loss_fn(output)


class Step(nn.Module):
    def __init__(
        self, model: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any], loss_fn: Callable[[Any], Tensor] | None
    ) -> None:
        super().__init__()
        self.model, self.loss = model, loss_fn and Loss(loss_fn)
        self.arguments = (tuple(args), dict(kwargs))
        self.names = {module: name for name, module in model.named_modules()}
        if self.loss:
            self.names[self.loss] = LOSS

    @cached_property
    def devices(self) -> set[torch.device]:
        tensors = [*self.parameters(), *self.buffers(), *tensors_in(self.arguments).values()]
        return {tensor.device for tensor in tensors} or {torch.device("cpu")}

    @cached_property
    def device(self) -> torch.device:
        return min(self.devices, key=lambda device: (device.type == "cpu", str(device)))

    def stored(self) -> dict[str, Tensor]:
        """The floating-point parameters and buffers that the model holds now."""
        state = (*self.model.named_parameters(), *self.model.named_buffers())
        return {name: tensor for name, tensor in state if tensor.is_floating_point()}

    def module_named(self, name: str) -> nn.Module:
        return self._modules_by_name[name]

    def type_of(self, name: str) -> str:
        return "loss_fn" if name == LOSS else type(self.module_named(name)).__name__

    def fresh_arguments(self, dtype: Callable[[torch.dtype], torch.dtype]) -> Any:
        def fresh(_: object, tensor: Tensor) -> Tensor:
            if id(tensor) not in copies:
                wanted = dtype(tensor.dtype) if tensor.is_floating_point() else tensor.dtype
                copies[id(tensor)] = tensor.detach().to(wanted, copy=True).requires_grad_(tensor.requires_grad)
            return copies[id(tensor)]

        copies: dict[int, Tensor] = {}
        return rebuild(self.arguments, fresh, fresh)

    def forward(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[dict[Any, Tensor], Tensor, str]:
        """The model's outputs, the loss, and where that came from."""
        output = self.model(*args, **kwargs)
        outputs = {path: tensor.detach().clone() for path, tensor in tensors_in(output).items()}
        if self.loss is None:
            return outputs, *self._default_loss(output)
        loss = self.loss(output)
        if not (isinstance(loss, Tensor) and loss.is_floating_point() and loss.numel() == 1):
            got = f"a {loss.dtype} tensor of shape {list(loss.shape)}" if isinstance(loss, Tensor) else repr(type(loss))
            raise BadModelError(f"loss_fn must return one floating-point number as a tensor, and returned {got}")
        return outputs, loss, "loss_fn's"

    @cached_property
    def _modules_by_name(self) -> dict[str, nn.Module]:
        return {name: module for module, name in self.names.items()}

    def _default_loss(self, output: Any) -> tuple[Tensor, str]:
        tensors = tensors_in(output)
        if not tensors:
            raise BadModelError("the model returned no floating-point tensor, so there is no error to measure")
        own = tensors.get(("loss",), tensors.get(()))
        if own is not None and own.numel() == 1:
            return own, "the model's own"
        return sum(_projections(list(tensors.values())), torch.zeros(())), "a random projection of the outputs"


def checked_step(model: object, args: Any, kwargs: Any, loss_fn: Any) -> Step:
    """`args` that is no tuple or list is the only argument."""
    if not isinstance(model, nn.Module):
        raise BadModelError(f"the model must be an nn.Module, and is a {type(model).__name__}")
    if not (kwargs is None or isinstance(kwargs, Mapping)):
        raise BadModelError(f"kwargs must be a dict or None, and is a {type(kwargs).__name__}")
    if not (loss_fn is None or callable(loss_fn)):
        raise BadModelError(f"loss_fn must be a function of the model's output, and is a {type(loss_fn).__name__}")
    if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
        raise BadModelError(f"audit the model inside this {type(model).__name__}: pass model.module")
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if nn.parameter.is_lazy(tensor) or tensor.is_meta:
            raise BadModelError(f"{name} has no values yet; load the weights, or call a lazy model once, first")
    positional = args if type(args) in (tuple, list) else () if args is None else (args,)
    return Step(model, positional, kwargs or {}, loss_fn)


def refuse_batch_as_argument(step: Step) -> None:
    """For a step that does not run. Some models do take a dict, so this cannot be asked beforehand."""
    args, names = step.arguments[0], list(inspect.signature(step.model.forward).parameters)
    batch = args[0] if len(args) == 1 and isinstance(args[0], Mapping) else {}
    if (keys := [name for name in names if name in batch]) and (keys[0] == names[0] or len(keys) == len(batch)):
        raise BadModelError(
            f"args is a dict with {', '.join(keys)}, which the model takes as keywords, and it raises when given"
            " the whole dict; pass () as args and the dict as kwargs"
        )


def _projections(outputs: Sequence[Tensor]) -> Iterator[Tensor]:
    """A plain sum would have no gradient through a norm or a softmax."""
    generator = torch.Generator().manual_seed(0)
    for output in (output for output in outputs if output.numel()):
        direction = torch.randn(output.shape, generator=generator).to(output.device)
        yield (output.float().clamp(-3e38, 3e38) * direction.masked_fill(output <= MASKED, 0)).mean().cpu()
