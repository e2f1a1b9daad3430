"""Saving a failing input of an assertion, with a script that calls the kernel on it."""

import contextlib
import io
import pickle
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from conformance.api.judgement import Behind, Setting
from conformance.checking.checks.autograd_modes import Frozen, NoGrad, SecondBackward
from conformance.checking.checks.loss_scale import Scaled
from conformance.checking.checks.nan_and_inf import Poisoned
from conformance.checking.checks.strided import Strided
from conformance.checking.search.calls import Called
from conformance.checking.variant import Variant
from conformance.errors import UsageError
from conformance.oracle.expected import Expected
from conformance.oracle.place import NeedsHostError
from conformance.repro import replay
from conformance.repro.files import heading
from conformance.results.failure import Failure
from conformance.results.files import write_atomically

# The failures that one call shows, in a way that its tensors alone describe.
_CALLS = (Called, Frozen, NoGrad, Poisoned, Scaled, SecondBackward, Strided)
_KINDS = (
    *("raised", "wrong_shape", "wrong_dtype", "wrong_values", "not_finite"),
    *("no_gradient", "overwritten", "stray_write", "swallowed"),
)
_LARGEST = 2**24  # elements


def save_repro(script: Path, setting: Setting, failures: Sequence[Failure], test: str, assertion: int) -> bool:
    """Of the first of them that can be saved. The input lies beside the script."""
    for failure in (each for each in failures if each.kind in _KINDS):
        if failure.variant and not isinstance(Variant.from_code(failure.variant), _CALLS):
            continue
        # The diagnosis matters more than its script.
        unsaved = (pickle.PicklingError, AttributeError, TypeError, UsageError, NeedsHostError, torch.OutOfMemoryError)
        with contextlib.suppress(*unsaved), setting.behind(failure) as behind:
            if behind.problem.elements <= _LARGEST:
                torch.save(_case(behind, behind.failure_like(failure)), saved := io.BytesIO())
                write_atomically(script.with_suffix(".pt"), saved.getvalue())
                source = Path(replay.__file__).read_text(encoding="utf-8")
                ending = f"\n\nsys.exit(main({test!r}, assertion={assertion}))\n"
                write_atomically(script, f"{heading(setting.cell.title, failure.message)}\n{source}{ending}")
                return True
    return False


def _case(behind: Behind, failure: Failure) -> dict[str, Any]:
    problem, variant, expected = behind.problem, behind.variant, Expected(behind.problem)
    roots = {name: each for name, each in expected.summary.outlines.items() if each.has_gradient}
    roots.pop(problem.profile.settings.get("unused_output", ""), None)
    key = ("gradient" if failure.phase == "backward" else "output", str(failure.tensor))
    autocast = problem.allowance.precision.autocast
    return {
        **dict(zip(("args", "kwargs", "state"), behind.call(), strict=True)),
        "tensors": behind.tensors,
        "paths": {name: path for path, name in behind.operands.state.kernel.lent.items()},
        "upstream": _as_given(
            variant, {n: problem.upstream(n, t.shape).to(behind.operands.device, t.dtype) for n, t in roots.items()}
        ),
        "autocast": (behind.operands.device.type, autocast and autocast.dtype, bool(autocast)),
        "no_grad": isinstance(variant, NoGrad) or getattr(variant, "no_grad", False),
        "fills_empty_tensors": "empty" in getattr(variant, "memory", ()),
        "backward_passes": 2 if isinstance(variant, SecondBackward) or getattr(variant, "twice", False) else 1,
        "failure": failure.model_dump(include={"kind", "tensor", "phase", "got", "due"}),
        "bound": failure.bound and vars(failure.bound),
        "expected": expected.screen[key].truth if failure.bound else None,
    }


def _as_given(variant: Variant, upstream: dict[str, Tensor]) -> dict[str, Tensor]:
    """With the strides and the values that this variant gives them."""
    given, roots = (
        dict[str, Tensor](),
        [torch.zeros_like(each, requires_grad=True).clone() for each in upstream.values()],
    )
    for name, root in zip(upstream, roots, strict=True):
        root.register_hook(lambda gradient, name=name: given.update({name: gradient}))
    if roots:
        variant.backward(roots, [each.clone() for each in upstream.values()], {})
    return given
