"""The usual remedies, cheapest first. Each is the code of `safely(kernel, *args, **kwargs)`."""

import functools
import math
import textwrap
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from typing import Any

from conformance.checking.verdict import CheckConfig
from conformance.results.model import Verdict, Workaround
from conformance.spec import policy
from conformance.spec.precision import Precision

_CAST = """\
from torch.utils._pytree import tree_leaves, tree_map_only


def first_input(*values):
    return next(t for t in tree_leaves(values) if torch.is_tensor(t) and t.is_floating_point())


def cast(values, dtype):
    return tree_map_only(torch.Tensor, lambda t: t.to(dtype) if t.is_floating_point() else t, values)
"""
_LEAST_OF_TF32, _MOST_OF_TF32 = 1e-5, 0.02  # relative errors on the plainest profile
_TF32 = (
    "its matrix products run in TF32, and it passes when judged so; if that is meant, set products to tf32."
    " Triton's dot uses TF32 on NVIDIA's GPUs and on AMD's gfx942, unless input_precision or "
    "TRITON_F32_DEFAULT says ieee"
)
REMEDY_FILE = "<workaround>"  # in a traceback
_CALL = "return kernel(*args, **kwargs)"
MASTER_WEIGHTS = """\
weights = list(args[0])
masters = [weight.detach().float().clone() for weight in weights]
optimizer = kernel(masters, *args[1:], **kwargs)

def take_gradients(*_):
    for weight, master in zip(weights, masters):
        master.grad = None if weight.grad is None else weight.grad.float().contiguous()
        weight.grad = None  # zero_grad() only knows the masters

def give_values(*_):
    for weight, master in zip(weights, masters):
        weight.data.copy_(master)

optimizer.register_step_pre_hook(take_gradients)
optimizer.register_step_post_hook(give_values)
return optimizer"""
_CONTIGUOUS = """\
args, kwargs = tree_map_only(torch.Tensor, torch.Tensor.contiguous, (args, kwargs))
result = kernel(*args, **kwargs)
for output in tree_leaves(result):
    if torch.is_tensor(output) and output.requires_grad:
        output.register_hook(lambda gradient: None if gradient is None else gradient.contiguous())
return result"""
_CLONED = _CONTIGUOUS.replace("torch.Tensor.contiguous", "lambda t: t.contiguous().clone()").replace(
    "gradient.contiguous()", "gradient.contiguous().clone()"
)


@dataclass(frozen=True, kw_only=True)
class Symptoms:
    """What failed, and in which setting."""

    failed: Collection[str] = ()  # checks
    device: str | None  # None for that of the inputs, whichever it is
    autocast: bool = False
    half: bool = False
    mixed: bool = False
    is_module: bool
    may_be_module: bool = False  # it is a function, and people mostly call its op as a module
    is_loss: bool
    has_parameters: bool = False
    has_buffers: bool
    takes_only_indices: bool = False
    is_optimizer: bool = False

    @property
    def input(self) -> str:
        """The code of the tensor whose dtype and device the result follows."""
        return (
            "next(kernel.parameters())" if self.is_module and self.takes_only_indices else "first_input(args, kwargs)"
        )


def find_workaround(
    symptoms: Symptoms, failed: Verdict, config: CheckConfig, attempt: Callable[[CheckConfig], Verdict]
) -> Workaround | None:
    """The first remedy under which everything passes."""
    check, worst = failed.failure_to_show()
    # The profiles grow dearer, and an early one that is about as wrong rules out a remedy as well.
    least = math.inf if worst.fatal else failed.budget_used(check, worst) / policy.CLEARLY_WORSE
    alike = (each for each in failed.checks[check].failures if least <= failed.budget_used(check, each) < math.inf)
    first_profile = next(alike, worst).profile
    for remedy in remedies(symptoms):
        status = attempt(replace(config, remedy=remedy.code, first_profile=first_profile)).status
        if status == "pass":
            return remedy
        if status == "timeout":
            failed.notes.append(f"the search for a workaround stopped at {remedy.name}, which ran out of time")
            break
    return None


def cure_single_faults(
    symptoms: Symptoms, failed: Verdict, config: CheckConfig, attempt: Callable[[CheckConfig], Verdict]
) -> None:
    """Where no remedy cures the whole cell, one may still cure one of its faults."""
    if failed.workaround or failed.status != "fail" or len(faults := failed.faults()) < 2:
        return
    for failures in faults.values():
        checks = tuple({"forward", *(check for check, _ in failures)})
        profiles = tuple(dict.fromkeys(each.profile for _, each in failures if each.profile))
        narrowed = replace(config, only_profiles=profiles, only_checks=checks)
        cures = (each for each in remedies(symptoms) if attempt(replace(narrowed, remedy=each.code)).status == "pass")
        failures[0][1].workaround = next(cures, None) if profiles else None


def blame_tf32(failed: Verdict, config: CheckConfig, attempt: Callable[[CheckConfig], Verdict]) -> None:
    """Say so if a kernel is wrong in fp32 by no more than TF32 products are."""
    precision, failures = config.precision, [failure for _, failure in failed.failures()]
    errors = [
        each.relative
        for check in failed.checks.values()
        for each in check.measurements
        if each.profile == next(iter(failed.profiles))
    ]
    is_slight = _LEAST_OF_TF32 < max((each or 0 for each in errors), default=0) < _MOST_OF_TF32
    if precision != Precision() or not is_slight or any(each.kind != "wrong_values" for each in failures):
        return
    if attempt(replace(config, precision=Precision(products="tf32"))).status == "pass":
        for failure in failures:
            failure.likely = _TF32


@functools.cache
def compile_remedy(code: str) -> Any:
    """A workaround is run from the very text that is shown to the user."""
    namespace: dict[str, Any] = {}
    exec(compile(code, REMEDY_FILE, "exec"), namespace)
    return namespace["safely"]


def remedies(symptoms: Symptoms) -> Iterator[Workaround]:
    """Those that could bear on it."""
    failed, device = symptoms.failed, repr(symptoms.device)
    if symptoms.is_optimizer:
        yield in_fp32(symptoms)
        return
    if "strided" in failed:
        imports = "from torch.utils._pytree import tree_leaves, tree_map_only\n"
        yield _remedy("contiguous", "with contiguous inputs and upstream gradients", _CONTIGUOUS, imports)
    if "inputs_untouched" in failed:
        imports = "from torch.utils._pytree import tree_leaves, tree_map_only\n"
        yield _remedy("clone_inputs", "with copies of its inputs and upstream gradients", _CLONED, imports)
    if "dtype" in failed:
        yield cast_result(symptoms.input)
    if symptoms.autocast and symptoms.has_parameters and "backward" in failed:
        block = f"torch.autocast({device}, torch.get_autocast_dtype({device}), cache_enabled=False)"
        yield _remedy("cache_off", "with autocast's weight cache off", f"with {block}:\n    {_CALL}", "")
    if symptoms.mixed:
        body = f"{_call_in(f'{symptoms.input}.dtype', symptoms)}\nreturn result"
        yield _remedy("cast_parameters", "with its parameters cast to the input's dtype", body)
    *libraries, attention = other_back_ends(symptoms.device)
    yield from libraries
    if symptoms.autocast and "runs" in failed:
        body = f"{_call_in(f'torch.get_autocast_dtype({device})', symptoms)}\n{_cast_back(symptoms)}"
        yield _remedy("cast_in_and_out", "when cast to the autocast dtype and back", body)
    if symptoms.autocast or symptoms.half:
        yield in_fp32(symptoms)
    yield attention


def other_back_ends(device: str | None) -> Iterator[Workaround]:
    if backend := {"cpu": ("mkldnn", "oneDNN"), "cuda": ("cudnn", "cuDNN")}.get(device or ""):
        body = f"with torch.backends.{backend[0]}.flags(enabled=False, allow_tf32=None):\n    {_CALL}"
        yield _remedy("backend_off", f"with {backend[1]} off", body, "")
    body = f"with sdpa_kernel(SDPBackend.MATH):\n    {_CALL}"
    imports = "from torch.nn.attention import SDPBackend, sdpa_kernel\n"
    yield _remedy("math_backend", "with attention's math back end", body, imports)


def cast_result(like: str = "first_input(args, kwargs)") -> Workaround:
    body = f"return cast(kernel(*args, **kwargs), {like}.dtype)"
    return _remedy("cast_result", "with its result cast to the input's dtype", body)


def in_fp32(symptoms: Symptoms) -> Workaround:
    if symptoms.is_optimizer:
        return _remedy("master_weights", "on fp32 master weights, with contiguous gradients", MASTER_WEIGHTS, "")
    call = textwrap.indent(_call_in("torch.float32", symptoms), "    ")
    device = repr(symptoms.device) if symptoms.device else f"{symptoms.input}.device.type"
    body = f"with torch.autocast({device}, enabled=False):\n{call}\n{_cast_back(symptoms)}"
    return _remedy("fp32", "when run in fp32 with autocast disabled", body)


def _cast_back(symptoms: Symptoms) -> str:
    return "return result" if symptoms.is_loss else f"return cast(result, {symptoms.input}.dtype)"


def in_half(dtype: str, symptoms: Symptoms) -> Workaround:
    """For a kernel that takes one half dtype and nothing else."""
    body = f"{_call_in(dtype, symptoms)}\nreturn cast(result, {symptoms.input}.dtype)"
    return _remedy("half", f"when cast to {dtype} and back", body)


def _call_in(dtype: str, symptoms: Symptoms) -> str:
    as_function = "result = kernel(*cast(args, dtype), **cast(kwargs, dtype))"
    as_module = [
        # Not state_dict(), which makes FSDP2 shard the parameters again.
        "state = cast(dict([*kernel.named_parameters(), *kernel.named_buffers()]), dtype)",
        "result = torch.func.functional_call(kernel, state, cast(args, dtype), cast(kwargs, dtype))",
        *["for name, buffer in kernel.named_buffers():", "    buffer.data.copy_(state[name])"] * symptoms.has_buffers,
    ]
    lines = as_module if symptoms.is_module else [as_function]
    if symptoms.may_be_module and not symptoms.is_module:
        branch = (f"    {line}" for line in as_module)
        lines = ["if isinstance(kernel, torch.nn.Module):", *branch, "else:", f"    {as_function}"]
    return "\n".join([f"dtype = {dtype}", *lines])


def _remedy(name: str, description: str, body: str, preamble: str = _CAST) -> Workaround:
    code = f"import torch\n{preamble}\n\ndef safely(kernel, *args, **kwargs):\n{textwrap.indent(body, '    ')}\n"
    return Workaround(name=name, description=description, code=code)
