"""The dtype in which backward returned each gradient, before autograd cast it to its operand's."""

import functools
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node
from torch.utils._python_dispatch import TorchDispatchMode

from conformance.judging.trial import Finding, ProfileTrial, RunFailedError
from conformance.judging.variant import Variant
from conformance.oracle.precision import dtype_name

# The backward of a cast that the kernel's author wrote, so not a silent one.
_EXPLICIT_CASTS = ("ToCopyBackward0", "torch::autograd::CopyBackwards", "torch::autograd::CopySlices")


class CastWatcher(TorchDispatchMode):
    """Remembers the casts that the autograd engine makes itself, as opposed to a Python backward."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.casts: list[tuple[Tensor, torch.dtype]] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func is torch.ops.aten._to_copy.default and result.dtype != args[0].dtype and not _in_python_backward():
            self.casts.append((result, args[0].dtype))
        return result

    def dtype_before_cast(self, gradient: Tensor) -> torch.dtype:
        return next((source for result, source in self.casts if result is gradient), gradient.dtype)


class WatchedBackward(Variant):
    description = "under a dispatch mode"

    def __init__(self) -> None:
        self.watcher = CastWatcher()
        self.silently_cast: dict[str, set[torch.dtype]] = {}

    def backward(self, roots: Sequence[Tensor], upstream: Sequence[Tensor], leaves: Mapping[str, Tensor]) -> None:
        names = {id(leaf): name for name, leaf in leaves.items()}
        for node in _graph(roots):
            edges = () if node.name() in _EXPLICIT_CASTS else node.next_functions
            node.register_hook(functools.partial(self._record, [_leaf(to, names) for to, _ in edges]))
        with self.watcher:
            super().backward(roots, upstream, leaves)

    def _record(self, names: list[str | None], gradients: Sequence[Tensor | None], _: object) -> None:
        for name, gradient in zip(names, gradients, strict=False):
            if name and gradient is not None and (source := self.watcher.dtype_before_cast(gradient)) != gradient.dtype:
                self.silently_cast.setdefault(name, set()).add(source)
        self.watcher.casts.clear()


def judge(trial: ProfileTrial) -> list[Finding] | None:
    watched = WatchedBackward()
    try:
        seen = trial.run_variant(watched)
    except RunFailedError:  # the first run finished, so it is the watching that the kernel cannot bear
        trial.skipped.append("check grad_dtype (backward does not run under a dispatch mode)")
        return None
    findings: list[Finding] = []
    for name, gradient in seen.gradients.items():
        sources = sorted(watched.silently_cast.get(name, {gradient.dtype}), key=lambda each: -torch.finfo(each).eps)
        allowed = trial.problem.precision.gradient_dtypes(gradient.dtype)
        wrong = [each for each in sources if each not in allowed]
        trial.dtypes.gradients[name] = dtype_name((wrong or sources)[0])
        if wrong:
            got, due = dtype_name(wrong[0]), dtype_name(gradient.dtype)
            message = f"backward returns {name}.grad in {got}, which autograd silently casts to {due}"
            findings.append(
                trial.failure(
                    message,
                    name,
                    f"the gradient is stored in {got}; return it in {due} or wider",
                    look_at="grad_dtype",
                    allowed=sorted(map(str, allowed)),
                )
            )
    return findings


def _in_python_backward() -> bool:
    frame = sys._getframe()
    while frame.f_back and frame.f_code is not WatchedBackward.backward.__code__:
        frame = frame.f_back
        if frame.f_code.co_filename == torch.autograd.function.__file__:
            return True
    return False


def _graph(roots: Sequence[Tensor]) -> Iterator[Node]:
    pending, visited = [root.grad_fn for root in roots], set()
    while pending:
        if (node := pending.pop()) is not None and node not in visited:
            visited.add(node)
            pending += [to for to, _ in node.next_functions]
            yield node


def _leaf(node: Node | None, names: Mapping[int, str]) -> str | None:
    """The operand whose gradient `node` receives, looking through views, copies and other one-input steps."""
    while node is not None and not hasattr(node, "variable"):
        inputs = [to for to, _ in node.next_functions if to is not None]
        node = inputs[0] if len(inputs) == 1 else None
    return names.get(id(getattr(node, "variable", None)))
