"""A margin after each tensor that a kernel makes, where a store without a mask does no harm and leaves a trace."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from conformance.oracle.operators import traits_of
from conformance.spec.formats import dtype_name
from conformance.torch_compat import TorchDispatchMode, call_its_kernel, is_an_operator, storage_id, tree_leaves

_FACTORIES = (
    "empty",
    "empty_like",
    "empty_strided",
    "new_empty",
    "new_empty_strided",
    "zeros",
    "zeros_like",
    "new_zeros",
)
_MARK = 0xA5
_MARGIN = 2**16  # bytes, enough for a block of a row
_MOST_TENSORS, _MOST_BYTES = 256, 2**28  # they stay alive until the call's end


class Made(NamedTuple):
    shape: torch.Size
    dtype: torch.dtype
    margin: Tensor


class Margins(TorchDispatchMode):
    """For one forward and backward pass."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._bytes = 0
        self._made: dict[int, Made] = {}  # by their memory

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if types or not is_an_operator(operator):
            return operator(*args, **kwargs)
        traits = traits_of(operator)
        if traits.is_custom and any(isinstance(each, Tensor) for each in tree_leaves((args, kwargs))):
            with self:
                return call_its_kernel(operator, args, kwargs)
        written = traits.written_among(args, kwargs)
        targets = [(storage_id(each), each, each.numel()) for each in written if _is_plain(each)]
        self.before_writing(memory for memory, *_ in targets)
        result = operator(*args, **kwargs)
        for memory, target, size in targets:
            if target.numel() > size:  # it was resized, and may now reach into its margin
                self._made.pop(memory, None)
        if traits.name in _FACTORIES and self._has_room_for(result):
            self.extend(result)
        return result

    def before_writing(self, memories: Iterable[int]) -> None:
        """One of PyTorch's own operators is about to write to these."""

    def extend(self, tensor: Tensor) -> None:
        end = (storage := tensor.untyped_storage()).nbytes()
        storage.resize_(end + _MARGIN)
        self._made[storage_id(tensor)] = Made(tensor.shape, tensor.dtype, _bytes_of(tensor)[end:].fill_(_MARK))
        self._bytes += end

    def overrun(self) -> str | None:
        """The first tensor past whose end the kernel has written, in words."""
        made = next((each for each in self._made.values() if (each.margin != _MARK).any()), None)
        return made and f"its own {dtype_name(made.dtype)} tensor of shape {list(made.shape)}"

    def _has_room_for(self, tensor: Tensor) -> bool:
        if not (_is_plain(tensor) and tensor.numel() and tensor.untyped_storage().resizable()):
            return False
        return len(self._made) < _MOST_TENSORS and self._bytes + tensor.nbytes <= _MOST_BYTES


class RawStores(Margins):
    """Finds out whether anything fills a tensor other than PyTorch's own operators, which keep in bounds."""

    def __init__(self) -> None:
        super().__init__()
        self._were_seen = False
        self._zeroed: dict[int, Tensor] = {}  # the memory that no operator has written to yet

    def before_writing(self, memories: Iterable[int]) -> None:
        for memory in self._zeroed.keys() & memories:
            self._were_seen |= bool(self._zeroed.pop(memory).any())

    def extend(self, tensor: Tensor) -> None:
        self._zeroed[storage_id(tensor)] = _bytes_of(tensor).zero_()
        super().extend(tensor)

    def were_seen(self) -> bool:
        return self._were_seen or any(each.any() for each in self._zeroed.values())


def _is_plain(value: Any) -> bool:
    return type(value) is Tensor and value.layout == torch.strided and not value.is_meta


def _bytes_of(tensor: Tensor) -> Tensor:
    return tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())
