"""The dtype in which backward returned each gradient, before autograd cast it to its operand's."""

import functools
import inspect
import traceback
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from conformance.checking.checks.rerun import new_faults
from conformance.checking.trial import ProfileTrial, Records, RunFailedError
from conformance.checking.variant import Tensors, Variant
from conformance.spec.formats import dtype_name
from conformance.torch_compat import CAST, TorchDispatchMode

# The backward of a cast that the kernel's author wrote, so not a silent one.
_EXPLICIT_CASTS = ("ToCopyBackward0", "torch::autograd::CopyBackwards", "torch::autograd::CopySlices")


class CastWatcher(TorchDispatchMode):
    """Remembers the casts that the autograd engine makes itself, as opposed to a Python backward."""

    casts: list[tuple[Tensor, torch.dtype]]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func is CAST and result.dtype != args[0].dtype:
            files = [frame.f_code.co_filename for frame, _ in traceback.walk_stack(inspect.currentframe())]
            self.casts += [(result, args[0].dtype)] * (torch.autograd.function.__file__ not in files)
        return result


@dataclass
class WatchedBackward(Variant):
    def describe(self) -> str:
        return "under a dispatch mode"

    def backward(self, roots: Sequence[Tensor], upstream: Sequence[Tensor], leaves: Tensors) -> None:
        def record(edges: Sequence[Any], gradients: Sequence[Tensor | None], _: object) -> None:
            for (to, _), gradient in zip(edges, gradients, strict=False):
                self.cast_from += [(_operand(to, leaves), dtype) for cast, dtype in watcher.casts if cast is gradient]
            watcher.casts.clear()

        self.cast_from: list[tuple[str | None, torch.dtype]] = []
        pending, hooks = [root.grad_fn for root in roots], {}
        while pending:
            if (node := pending.pop()) is not None and node not in hooks:
                pending += [to for to, _ in node.next_functions]
                hooks[node] = node.register_hook(
                    functools.partial(record, () if node.name() in _EXPLICIT_CASTS else node.next_functions)
                )
        with CastWatcher() as watcher:  # type: ignore[no-untyped-call]
            watcher.casts = []
            torch.autograd.backward(roots, upstream)
        for hook in hooks.values():  # or the graph would keep itself alive
            hook.remove()


def judge(trial: ProfileTrial) -> Records | None:
    # There a mode sees only the tensors inside functionalization's wrappers, and can crash torch_xla's scan.
    if trial.caller.device.kind == "xla":
        trial.skip("autograd's casts cannot be watched on xla")
        return None
    watched = WatchedBackward()
    try:
        seen = trial.run_variant(watched)
    except RunFailedError:  # the first run finished, so it is the watching that the kernel cannot bear
        trial.skip("backward does not run under a dispatch mode")
        return None
    records = new_faults(trial, seen, watched, "it keeps state between calls")
    for name, gradient in seen.gradients.items():
        cast_from = {dtype for operand, dtype in getattr(watched, "cast_from", ()) if operand == name}
        sources = sorted(cast_from or {gradient.dtype}, key=lambda each: -torch.finfo(each).eps)
        wrong = [each for each in sources if each not in trial.problem.allowance.gradient_dtypes(gradient.dtype)]
        trial.dtypes.gradients[name] = dtype_name((wrong or sources)[0])
        if wrong:
            got, expected = dtype_name(wrong[0]), dtype_name(gradient.dtype)
            likely = f"the gradient is stored in {got}; return it in {expected} or wider"
            records.append(trial.failure("silent_cast", watched, tensor=name, got=got, due=expected, likely=likely))
    return records


def _operand(node: Any, leaves: Tensors) -> str | None:
    """The one whose gradient `node` receives, looking through views, copies and other one-input steps."""
    while node is not None and len(inputs := [to for to, _ in node.next_functions if to is not None]) == 1:
        node = inputs[0]
    return next((name for name, leaf in leaves.items() if leaf is getattr(node, "variable", None)), None)
