"""The same random numbers in every run and replay, whatever the dtype."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from conformance.oracle.problem import derive_seed
from conformance.torch_state import seed_generators

_DROPOUTS = {"dropout", "dropout1d", "dropout2d", "dropout3d"}
_DRAWS = {"rand", "randn", "rand_like", "randn_like", "normal", "bernoulli", "gumbel_softmax", "alpha_dropout"}
_FILLS = {"normal_", "uniform_", "bernoulli_", "exponential_"}


def reseed(devices: Iterable[torch.device], *place: object) -> None:
    """Each stretch of a module's own code has its own seed, so that it can be replayed alone."""
    seed_generators(derive_seed(*place), devices)


def without_fused_dropout(model: nn.Module, device: torch.device) -> None:
    """These kernels draw their masks in an order that depends on the dtype."""
    for module in model.modules():
        if isinstance(module, nn.RNNBase) or (isinstance(module, nn.MultiheadAttention) and device.type != "cpu"):
            module.dropout = 0.0


def is_random(function: object) -> bool:
    return getattr(function, "__name__", "") in (_DRAWS | _FILLS) - {"bernoulli", "bernoulli_"}


def call_repeatably(function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Call a torch function, with its random numbers drawn in fp32, in one layout and from torch's own generator."""
    kwargs = {key: value for key, value in kwargs.items() if not isinstance(value, torch.Generator)}
    name, first = getattr(function, "__name__", ""), next(iter([*args, *kwargs.values()]), None)
    floating = isinstance(first, Tensor) and first.is_floating_point()
    if name in _DROPOUTS and floating and args:
        with torch.autocast(args[0].device.type, enabled=False):
            factor = function(torch.ones(args[0].shape, device=args[0].device), *args[1:], **kwargs)
        dropped = (args[0] * factor).to(args[0].dtype)
        return args[0].copy_(dropped) if kwargs.get("inplace") else dropped
    if name in _FILLS and floating and args:
        return args[0].copy_(function(torch.empty(args[0].shape, device=args[0].device), *args[1:], **kwargs))
    dtype = (kwargs.get("dtype") or getattr(first, "dtype", None)) if name in _DRAWS else None
    if dtype and dtype.is_floating_point:
        wide = [each.float().contiguous() if isinstance(each, Tensor) else each for each in args]
        return function(*wide, **{key: value for key, value in kwargs.items() if key != "dtype"}).to(dtype)
    if name == "scaled_dot_product_attention" and isinstance(first, Tensor) and first.device.type != "cpu":
        if len(args) > 4:
            return function(*args[:4], 0.0, *args[5:], **kwargs)
        return function(*args, **{**kwargs, "dropout_p": 0.0})
    return function(*args, **kwargs)
