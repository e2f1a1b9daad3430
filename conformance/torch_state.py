"""The one place that saves, pins and restores torch's global state, and the random generators."""

import contextlib
import random
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any

import numpy
import torch

from conformance import torch_compat
from conformance.torch_compat import fp32_precision, set_fp32_precision

THREADS = 1  # the count changes rounding
_backends: Any = torch.backends
_guards: list[object] = []


@dataclass(frozen=True)
class Setting:
    read: Callable[[], Any]
    write: Callable[[Any], object]
    pinned: Any

    def put(self, value: Any) -> None:
        if self.read() != value:
            self.write(value)


def _attribute(owner: object, name: str, pinned: object) -> Setting:
    return Setting(partial(getattr, owner, name), partial(setattr, owner, name), pinned)


def _reduction(half: str) -> Setting:
    """Setting it to one boolean would also turn split-K back on, where torch has a switch for that."""
    matmul, name = _backends.cuda.matmul, f"allow_{half}_reduced_precision_reduction"
    return Setting(
        lambda: (getattr(matmul, name), getattr(matmul, f"{name}_split_k", True)),
        lambda pair: setattr(matmul, name, pair[0] if pair[1] else pair),
        (True, True),
    )


@dataclass(frozen=True)
class Fp32Products:
    """Torch's two older switches for TF32, and the newer ones, which inherit from each other."""

    matmul: str
    cudnn: bool
    switches: Mapping[tuple[str, str], str]  # by library and operation, each before those that inherit from it

    @classmethod
    def read(cls) -> "Fp32Products":
        """An older switch raises when it disagrees with the newer ones, so those are cleared meanwhile."""
        effective = {each: it for each in _SWITCHES if (it := fp32_precision(each)) != "none"}
        own = dict.fromkeys(_SWITCHES, "none")
        for each in effective:
            own[each] = effective[each] if fp32_precision(each) == effective[each] else "none"
            set_fp32_precision(each, "none")
        try:
            cudnn = _backends.cudnn.allow_tf32
        except RuntimeError:
            cudnn = True
        found = cls(torch.get_float32_matmul_precision(), cudnn, own)
        if effective:
            found.write()
        return found

    def write(self) -> None:
        torch.set_float32_matmul_precision(self.matmul)
        torch_compat.allow_tf32_in_cudnn(self.cudnn)
        for each in _SWITCHES:
            set_fp32_precision(each, self.switches.get(each, "none"))


def _autocast_depth() -> int:
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting()


def _set_autocast_depth(depth: int) -> None:
    """A block that was never left keeps the weight cache from ever being emptied."""
    while (now := _autocast_depth()) != depth:
        (torch.autocast_increment_nesting if now < depth else torch.autocast_decrement_nesting)()
    torch.clear_autocast_cache()


_AUTOCAST_DTYPES = dict.fromkeys(["cpu", "xla"], torch.bfloat16) | dict.fromkeys(["cuda", "xpu", "mps"], torch.float16)
# What a `with` block or a decorator around the caller may have set.
BLOCKS = [
    Setting(torch.is_grad_enabled, torch.set_grad_enabled, True),
    Setting(_autocast_depth, _set_autocast_depth, 0),
    Setting(torch.is_autocast_cache_enabled, torch.set_autocast_cache_enabled, True),
    *(
        Setting(partial(read, kind), partial(write, kind), pinned)
        for kind, dtype in _AUTOCAST_DTYPES.items()
        for read, write, pinned in (
            (torch.is_autocast_enabled, torch.set_autocast_enabled, False),
            (torch.get_autocast_dtype, torch.set_autocast_dtype, dtype),
        )
    ),
]
_SWITCHES = [("generic", "all"), *product(("cuda", "mkldnn"), ("all", "matmul", "conv", "rnn"))]
TF32 = Setting(Fp32Products.read, Fp32Products.write, Fp32Products("highest", False, dict.fromkeys(_SWITCHES, "none")))
allow_tf32 = Fp32Products("high", True, {("cuda", each): "tf32" for each in ("matmul", "conv", "rnn")}).write
# Which of PyTorch's kernels run.
BACK_ENDS = [
    _attribute(_backends.mkldnn, "enabled", True),
    _attribute(_backends.cudnn, "enabled", True),
    _attribute(_backends.cudnn, "benchmark", False),
    _attribute(_backends.cudnn, "deterministic", False),
    _attribute(_backends.mkldnn, "deterministic", False),
    _attribute(_backends.cuda.matmul, "allow_fp16_accumulation", False),
    _reduction("fp16"),
    _reduction("bf16"),
    Setting(_backends.mha.get_fastpath_enabled, _backends.mha.set_fastpath_enabled, True),
    Setting(
        _backends.cuda.fp16_bf16_reduction_math_sdp_allowed, _backends.cuda.allow_fp16_bf16_reduction_math_sdp, False
    ),
    *(
        Setting(getattr(_backends.cuda, f"{name}_sdp_enabled"), getattr(_backends.cuda, f"enable_{name}_sdp"), True)
        for name in ("math", "flash", "mem_efficient", "cudnn")
    ),
    Setting(
        lambda: (torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()),
        lambda mode: torch.use_deterministic_algorithms(mode[0], warn_only=mode[1]),
        (False, False),
    ),
]
MODES = Setting(torch_compat.active_modes, torch_compat.set_active_modes, ([], [], None))
# What a caller sets for the kernel's own sake.
SURROUNDINGS = [MODES, Setting(torch.get_default_dtype, torch.set_default_dtype, torch.float32), *BACK_ENDS]
EVERYTHING = [
    *SURROUNDINGS,
    Setting(torch.get_num_threads, torch.set_num_threads, THREADS),
    Setting(
        lambda: (torch.is_anomaly_enabled(), torch.is_anomaly_check_nan_enabled()),
        lambda mode: torch.set_anomaly_enabled(*mode),
        (False, True),
    ),
    Setting(lambda: sys.float_info.min / 2 == 0, torch.set_flush_denormal, False),
    *BLOCKS,
    TF32,
]


def pin(settings: Sequence[Setting] = EVERYTHING) -> None:
    """Undo whatever a kernel has changed that would alter the next result."""
    if torch.is_inference_mode_enabled():
        # Only the guard that turned it on can be left, and the kernel holds that one.
        guard = torch.inference_mode(False)
        guard.__enter__()
        _guards.append(guard)
    for setting in settings:
        setting.put(setting.pinned)


def save(settings: Sequence[Setting]) -> Callable[[], None]:
    """Returns what puts the settings back as they are now."""
    saved = [(setting, setting.read()) for setting in settings]

    def restore() -> None:
        for setting, value in saved:
            setting.put(value)

    return restore


def present_devices() -> list[torch.device]:
    """The accelerators that this process has begun to use. Asking others for their generators would start them."""
    found = [torch.device(sys.modules["torch_xla"].device())] if "torch_xla" in sys.modules else []
    kind = torch.accelerator.current_accelerator()
    if (
        kind
        and kind.type != "xla"
        and getattr(torch.get_device_module(kind), "is_initialized", torch.accelerator.is_available)()
    ):
        found += [torch.device(kind.type, index) for index in range(torch.accelerator.device_count())]
    return found


@contextlib.contextmanager
def borrowed_state(devices: Iterable[torch.device], pinned: Sequence[Setting] = EVERYTHING) -> Iterator[None]:
    """Inside, `pinned` is pinned. Afterwards every setting and generator is as the caller had it."""
    with contextlib.ExitStack() as undo:
        undo.callback(random.setstate, random.getstate())
        undo.callback(numpy.random.set_state, numpy.random.get_state())
        undo.callback(torch.set_rng_state, torch.get_rng_state())
        for device in (device for device in devices if device.type != "cpu"):
            is_xla = device.type == "xla"
            kind = sys.modules["torch_xla.core.xla_model"] if is_xla else torch.get_device_module(device)
            undo.callback(kind.set_rng_state, kind.get_rng_state(device), device)
            if not is_xla:
                undo.callback(torch.accelerator.set_device_index, torch.accelerator.current_device_index())
        undo.callback(save(EVERYTHING))
        undo.enter_context(torch.inference_mode(False))
        undo.callback(torch.clear_autocast_cache)
        pin(pinned)
        yield


def eagerly() -> contextlib.AbstractContextManager[object]:
    """Inside, torch.compile does nothing."""
    return (
        torch.compiler.set_stance("force_eager") if torch_compat.COMPILER in sys.modules else contextlib.nullcontext()
    )


def default_generator(device: torch.device) -> Any:
    if device.type == "cpu":
        return torch.default_generator
    module = torch.get_device_module(device)
    return module.default_generators[module.current_device() if device.index is None else device.index]


def seed_generators(seed: int, devices: Iterable[torch.device] = ()) -> None:
    """Python's, NumPy's, torch's on the CPU, and those of `devices`. torch.manual_seed would seed every device."""
    random.seed(seed)
    numpy.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    for device in (device for device in devices if device.type != "cpu"):
        if device.type == "xla":
            sys.modules["torch_xla"].manual_seed(seed)
        else:
            with torch.accelerator.device_index(device.index):
                torch.get_device_module(device).manual_seed(seed)
