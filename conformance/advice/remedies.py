"""The usual remedies, cheapest first. Each is the code of `safely(kernel, *args, **kwargs)`."""

import textwrap
from collections.abc import Iterator

from conformance.advice.facts import Facts
from conformance.results.model import CellResult, Workaround

_CAST = """\
from torch.utils._pytree import tree_map_only


def cast(values, dtype):
    return tree_map_only(torch.Tensor, lambda t: t.to(dtype) if t.is_floating_point() else t, values)
"""
_CALL = "return kernel(*args, **kwargs)"
_CONTIGUOUS = """\
args, kwargs = tree_map_only(torch.Tensor, torch.Tensor.contiguous, (args, kwargs))
result = kernel(*args, **kwargs)
for output in tree_leaves(result):
    if torch.is_tensor(output) and output.requires_grad:
        output.register_hook(lambda gradient: None if gradient is None else gradient.contiguous())
return result"""
_INPUT_DTYPE = "args[0].data.dtype"  # .data, since the input may be a PackedSequence


def remedies(cell: CellResult, facts: Facts) -> Iterator[Workaround]:
    """Those that could bear on how `cell` failed."""
    failed, device = {name for name, _ in cell.failures()}, repr(cell.device)
    if "strided" in failed:
        imports = "from torch.utils._pytree import tree_leaves, tree_map_only\n"
        yield _remedy("contiguous", "with contiguous inputs and upstream gradients", _CONTIGUOUS, imports)
    if "dtype" in failed:
        body = f"return cast(kernel(*args, **kwargs), {_INPUT_DTYPE})"
        yield _remedy("cast_result", "with its result cast to the input's dtype", body)
    if facts.autocast and facts.named("parameter") and "backward" in failed:
        block = f"torch.autocast({device}, torch.get_autocast_dtype({device}), cache_enabled=False)"
        yield _remedy("cache_off", "with autocast's weight cache off", f"with {block}:\n    {_CALL}")
    if "+" in cell.dtype:
        body = f"{_call_in(_INPUT_DTYPE, facts)}\nreturn result"
        yield _remedy("cast_parameters", "with its parameters cast to the input's dtype", body)
    if backend := {"cpu": ("mkldnn", "oneDNN"), "cuda": ("cudnn", "cuDNN")}.get(cell.device):
        body = f"with torch.backends.{backend[0]}.flags(enabled=False):\n    {_CALL}"
        yield _remedy("backend_off", f"with {backend[1]} off", body)
    cast_back = "return result" if facts.is_loss else f"return cast(result, {_INPUT_DTYPE})"
    if facts.autocast and "runs" in failed:
        body = f"{_call_in(f'torch.get_autocast_dtype({device})', facts)}\n{cast_back}"
        yield _remedy("cast_in_and_out", "when cast to the autocast dtype and back", body)
    if facts.autocast or cell.dtype != "fp32":
        call = textwrap.indent(_call_in("torch.float32", facts), "    ")
        body = f"with torch.autocast({device}, enabled=False):\n{call}\n{cast_back}"
        yield _remedy("fp32", "when run in fp32 with autocast disabled", body)
    if (facts.stock or "").endswith(":scaled_dot_product_attention"):
        body = f"with sdpa_kernel(SDPBackend.MATH):\n    {_CALL}"
        imports = "from torch.nn.attention import SDPBackend, sdpa_kernel\n"
        yield _remedy("math_backend", "with attention's math back end", body, imports)


def _call_in(dtype: str, facts: Facts) -> str:
    lines = [f"dtype = {dtype}"]
    if not facts.is_module:
        return "\n".join([*lines, "result = kernel(*cast(args, dtype), **cast(kwargs, dtype))"])
    lines += [
        # Not state_dict(), which makes FSDP2 shard the parameters again.
        "state = cast(dict([*kernel.named_parameters(), *kernel.named_buffers()]), dtype)",
        "result = torch.func.functional_call(kernel, state, cast(args, dtype), cast(kwargs, dtype))",
    ]
    if facts.named("buffer"):
        lines += ["for name, buffer in kernel.named_buffers():", "    buffer.data.copy_(state[name])"]
    return "\n".join(lines)


def _remedy(name: str, description: str, body: str, imports: str = "") -> Workaround:
    head = "import torch\n" + (_CAST if "cast(" in body.replace("autocast(", "") else imports)
    code = f"{head}\n\ndef safely(kernel, *args, **kwargs):\n{textwrap.indent(body, '    ')}\n"
    return Workaround(name=name, description=description, code=code)
