"""A device in pure Python that stands in for a GPU. It cannot be removed from a process, so tests start another.

Its tensors are real ones of another device type, whose memory is the host's. Like a GPU it refuses to mix them with
CPU tensors, and an index that is out of range breaks it for good. It counts the bytes that cross to the host.
"""

import functools
import weakref

import torch
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend

from conformance.oracle.widening import _map  # torch's own leaves cycles behind, which would hold the memory

aten = torch.ops.aten
_CPU_KERNELS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_AUTOCAST = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastPrivateUse1)
_SET = aten.set_.source_Storage_storage_offset
_ON_METADATA = ["as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex", "is_set_to"]
_TAKE_HOST_INDICES = ("aten::index", "aten::index_put_", "aten::_index_put_impl_", "aten::_ctc_loss")
# PyTorch has a version of these for any device, which is made for other kinds of back end.
_CONVOLUTIONS = ("convolution", "convolution_backward")


class State:
    to_host = held = 0  # bytes
    capacity = float("inf")
    has_fp64 = True
    is_broken = False
    generator = torch.Generator()


class _Module(_DummyBackendModule):
    def manual_seed(self, seed):
        State.generator.manual_seed(seed)

    manual_seed_all = manual_seed

    def get_rng_state(self, device=None):
        return State.generator.get_state()

    def set_rng_state(self, state, device=None):
        State.generator.set_state(state)

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    def _lazy_init(self):
        pass


_setup_privateuseone_for_python_backend("standin", _Module())
DEVICE = torch.device("standin", 0)


def _synchronize(device=None):
    if State.is_broken:
        raise RuntimeError("device-side assert triggered")


torch.accelerator.synchronize = _synchronize  # a device guard in Python cannot offer it


def _release(count):
    State.held -= count


def _storage_for(host):
    in_backward = torch._C._current_graph_task_id() >= 0  # an error there aborts the process, in the device guard
    if State.held + host.nbytes() > State.capacity and not in_backward:
        raise torch.OutOfMemoryError("the stand-in is full")
    storage = torch._C._construct_storage_from_data_pointer(host.data_ptr(), DEVICE, host.nbytes())
    storage.host = host
    State.held += host.nbytes()
    weakref.finalize(storage, _release, host.nbytes())
    return storage


def _cloned(storage, on_the_host=torch.UntypedStorage.clone):
    return _storage_for(storage.host.clone()) if storage.device == DEVICE else on_the_host(storage)


torch.UntypedStorage.clone = _cloned  # for deepcopy, since it has no allocator


def _point(tensor, storage, like):
    layout = like.storage_offset(), like.shape, like.stride()
    return _SET.redispatch(_CPU_KERNELS, tensor, storage, *layout)


def _host(tensor):
    memory = tensor.untyped_storage().host
    return torch.empty(0, dtype=tensor.dtype).set_(memory, tensor.storage_offset(), tensor.shape, tensor.stride())


def _run(operator, *args, **kwargs):
    name, given = operator._schema.name, {}
    tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
    _synchronize()
    if name == "aten::copy_":
        State.to_host += args[1].nbytes * args[0].is_cpu
    elif name in ("aten::_local_scalar_dense", "aten::equal"):
        State.to_host += tensors[0].itemsize
    elif any(
        each.is_cpu and each.dim() and not (name in _TAKE_HOST_INDICES and _is_index(each, args)) for each in tensors
    ):
        raise RuntimeError(f"{name} expected all tensors to be on the same device")

    def to_host(value):
        if isinstance(value, torch.Tensor):
            host = value if value.is_cpu else _host(value)
            given[id(host)] = value, host
            return host
        return torch.device("cpu") if isinstance(value, torch.device) else value

    def to_device(value):
        if not isinstance(value, torch.Tensor):
            return value
        if value.dtype == torch.float64 and not State.has_fp64:
            raise TypeError("the stand-in has no float64")
        made = given[id(value)][0] if id(value) in given else torch._C._acc.create_empty_tensor((0,), value.dtype)
        is_same = id(value) in given and (
            made.is_cpu or (made.shape, made.data_ptr()) == (value.shape, value.data_ptr())
        )
        return made if is_same else _point(made, _storage_for(value.untyped_storage()), value)

    args, kwargs = _map(to_host, (args, kwargs))
    if "out" in kwargs:  # a number that stood for a tensor has come as a number again
        wanted = (str(each.type) == "Tensor" for each in operator._schema.arguments)
        args = [
            torch.as_tensor(each, dtype=torch.float64 if type(each) is float else None) if is_tensor else each
            for each, is_tensor in zip(args, wanted, strict=False)
        ]
    is_random, outer = torch.Tag.nondeterministic_seeded in operator.tags, None
    if is_random:
        outer = torch.get_rng_state()
        torch.set_rng_state(State.generator.get_state())
    try:
        with torch.autocast("cpu", enabled=False):
            return _map(to_device, operator(*args, **kwargs))
    except (IndexError, RuntimeError) as error:
        State.is_broken = any(
            words in str(error) for words in ("out of bounds", "index out of range", "between 0 and 1")
        )
        raise
    finally:
        if is_random:
            State.generator.set_state(torch.get_rng_state())
            torch.set_rng_state(outer)


def _is_index(tensor, args):
    return tensor is not args[0] and not tensor.is_floating_point()


_everything, _aten = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
_everything.fallback(_run, "PrivateUse1")
_everything.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
for _name in _ON_METADATA:
    _aten.impl(_name, functools.partial(getattr(aten, _name).default.redispatch, _CPU_KERNELS), "PrivateUse1")
_aten.impl(_SET, functools.partial(_SET.redispatch, _CPU_KERNELS), "PrivateUse1")
for _name in ("copy_", *_CONVOLUTIONS):
    _aten.impl(_name, functools.partial(_run, getattr(aten, _name).default), "PrivateUse1")


def _lowered(operator, *args, **kwargs):
    dtype = torch.get_autocast_dtype(DEVICE.type)
    with torch._C._ExcludeDispatchKeyGuard(_AUTOCAST):
        cast = tree_map_only(torch.Tensor, lambda t: t.to(dtype) if t.is_floating_point() and not t.is_cpu else t, args)
        return operator(*cast, **kwargs)


_ATTENTION = aten.scaled_dot_product_attention.default
_aten.impl("scaled_dot_product_attention", functools.partial(_lowered, _ATTENTION), "AutocastPrivateUse1")
