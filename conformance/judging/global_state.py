"""Undoing whatever a kernel has changed that would alter the next result."""

import torch

THREADS = 1
_AUTOCAST_DTYPES = {kind: torch.get_autocast_dtype(kind) for kind in ("cpu", "cuda", "xla", "xpu", "mps")}
_guards: list[object] = []


def pin_global_state() -> None:
    torch.set_default_device(None)
    _leave_modes()
    _leave_autocast()
    torch.set_num_threads(THREADS)  # the count changes rounding
    torch.set_default_dtype(torch.float32)
    torch.set_grad_enabled(True)
    torch.set_anomaly_enabled(False)
    torch.set_float32_matmul_precision("highest")
    torch.set_flush_denormal(False)
    if torch.are_deterministic_algorithms_enabled():
        torch.use_deterministic_algorithms(False)
    torch.backends.mkldnn.enabled = True  # type: ignore[assignment]
    torch.backends.cudnn.enabled = True
    torch.backends.cudnn.benchmark = False
    torch.backends.cudnn.allow_tf32 = False
    torch.backends.cuda.enable_math_sdp(True)
    torch.backends.cuda.enable_flash_sdp(True)
    torch.backends.cuda.enable_mem_efficient_sdp(True)
    torch.backends.cuda.enable_cudnn_sdp(True)


def _leave_autocast() -> None:
    # A block that was never left keeps the weight cache from ever being emptied.
    for _ in range(torch.autocast_increment_nesting()):
        torch.autocast_decrement_nesting()
    torch.clear_autocast_cache()
    torch.set_autocast_cache_enabled(True)
    for kind, dtype in _AUTOCAST_DTYPES.items():
        torch.set_autocast_enabled(kind, False)
        torch.set_autocast_dtype(kind, dtype)


def _leave_modes() -> None:
    for _ in range(torch._C._len_torch_function_stack()):
        torch._C._pop_torch_function_stack()
    for _ in range(torch._C._len_torch_dispatch_stack()):
        torch._C._pop_torch_dispatch_stack(None)
    if torch.is_inference_mode_enabled():
        # Only the guard that turned it on can be left, and the kernel holds that one.
        guard = torch.inference_mode(False)
        guard.__enter__()
        _guards.append(guard)
