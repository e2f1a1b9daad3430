"""Calls the kernel on the input that lies beside this script. It runs the test only to get hold of the kernel."""

import itertools
import sys
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import pytest
import torch
from torch import Tensor


def run(kernel: Any, case: dict[str, Any]) -> dict[str, Any]:
    """Its results, its arguments and their gradients, by name."""
    tensors, leaves = dict(case["tensors"]), {}
    module: Any = kernel if isinstance(kernel, torch.nn.Module) else getattr(kernel, "__self__", None)
    if case["state"]:
        module.load_state_dict(case["state"], strict=False, assign=True)
    for name, tensor in tensors.items():
        leaves[name] = (
            module.state_dict(keep_vars=True).get(case["paths"][name], tensor) if name in case["paths"] else tensor
        )
        if tensor.requires_grad and name not in case["paths"] and 0 not in tensor.stride():
            leaves[name] = tensor.detach().clone().requires_grad_()
            tensor.requires_grad_(False).copy_(leaves[name])  # it is no leaf now, so the kernel may work in place
    torch.use_deterministic_algorithms(case["fills_empty_tensors"], warn_only=True)
    with torch.autocast(*case["autocast"]), torch.set_grad_enabled(not case["no_grad"]):
        output = kernel(*case["args"], **case["kwargs"])
    found = tensors | {name: leaves[name] for name in case["paths"]}
    for name in filter(None, [*case["upstream"], case["failure"]["tensor"]]):
        if name not in found and not name.endswith(".grad"):
            found[name] = eval(name, {"output": output})  # as in output[0]
    roots = {name: each for name, each in case["upstream"].items() if found[name].requires_grad}
    for left in reversed(range(case["backward_passes"] if roots else 0)):
        for leaf in leaves.values():
            leaf.grad = None
        upstream = [each.clone() if left else each for each in roots.values()]
        torch.autograd.backward([found[name] for name in roots], upstream, retain_graph=bool(left))
    gradients = {name: torch.zeros_like(leaf) if leaf.grad is None else leaf.grad for name, leaf in leaves.items()}
    return found | {f"{name}.grad": each for name, each in (gradients | case["upstream"]).items()}


def is_within(got: Tensor, expected: Tensor, bound: dict[str, Any]) -> bool:
    got, expected = (
        each.to_dense().cpu().double().flatten()[slice(*bound["elements"] or [None])] for each in (got, expected)
    )
    overflows = got.isinf() & (got.sign() * expected >= (bound["overflows_at"] or torch.inf))
    errors = (got - expected).masked_fill(overflows | expected.isnan() | (got == expected), 0)
    means = {"shift": errors.mean(), "outward": (errors * expected.sign().nan_to_num()).mean()}
    error, worst = means.get(bound["part"], errors.square().mean().sqrt()).abs(), errors.abs().argmax()
    print(f"got {got[worst]:.7g}, expected {expected[worst]:.7g} at its worst")
    print(f"error {error:.3g}; rounding allows {bound['limit']:.3g}")
    return bool(error <= bound["limit"])


def is_mended(kernel: Any) -> bool:
    case, before = (torch.load(Path(__file__).with_suffix(".pt"), weights_only=False) for _ in range(2))
    found, (kind, name, phase) = run(kernel, case), map(case["failure"].get, ("kind", "tensor", "phase"))
    if kind in ("overwritten", "stray_write"):
        was = (before["tensors"] | {f"{n}.grad": each for n, each in before["upstream"].items()})[name].detach()
        was = was.copy_(found[name].detach()) if kind == "stray_write" else was
        memories = (
            torch.tensor([], device=was.device, dtype=torch.uint8).set_(t.untyped_storage()) for t in (was, found[name])
        )
        print(changed := int(torch.ne(*memories).sum()), "bytes in the memory of", name, "have wrongly changed")
        return not changed
    if kind == "raised":
        return True
    got = found[f"{name}.grad" if phase == "backward" else name].detach()
    if case["bound"]:
        return is_within(got, case["expected"], case["bound"])
    print(name, "has", got.dtype, list(got.shape), "and", int((~got.float().isfinite()).sum()), "infs or NaNs")
    dtype = (
        str(got.dtype)
        .removeprefix("torch.")
        .replace("bfloat", "bf")
        .replace("float16", "fp16")
        .replace("float32", "fp32")
    )
    if kind == "swallowed":
        return not got.float().isfinite().all()
    return (dtype if kind == "wrong_dtype" else str(list(got.shape))) in case["failure"]["due"].split(" or ")


def main(test: str, assertion: int) -> int:
    numbers, verdicts = itertools.count(1), list[bool]()

    def assert_conforms(kernel: Any, *args: Any, **kwargs: Any) -> None:
        if next(numbers) == assertion:
            verdicts.append(is_mended(kernel))
            pytest.exit("it is mended" if verdicts[0] else "the fault is still there")

    stand_in = SimpleNamespace(assert_conforms=assert_conforms, verify=None, Judge=None, audit=None)
    sys.modules["conformance"], sys.path[0] = stand_in, ""  # type: ignore[assignment]
    torch.set_num_threads(1)
    pytest.main([test, "-qs", "--tb=short", "-o", "addopts=", "-p", "no:cacheprovider"])
    return 0 if verdicts == [True] else 1
