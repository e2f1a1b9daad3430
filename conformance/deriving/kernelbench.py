"""A KernelBench problem: shrunk to sizes from which profiles can be derived, and at its real size."""

import ast
import contextlib
import copy
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from conformance import memory
from conformance.borrowing import borrowed
from conformance.deriving.example import BadExampleError, Plain
from conformance.deriving.work import Counting
from conformance.oracle.reference import plain_operators
from conformance.oracle.runs import CannotJudgeError
from conformance.oracle.widening import Widening
from conformance.torch_state import seed_generators

_KEPT = 8  # a number up to this is a stride, a window or an axis
_MOST_ELEMENTS = 150_000  # in the inputs and parameters
_MOST_WORK = 600_000
_BYTES_PER_ELEMENT = 64  # that the oracle needs, for each that the forward pass takes or makes
Shrink = Callable[[str, int], int]


def is_problem(module: ModuleType) -> bool:
    return all(hasattr(module, name) for name in ("Model", "get_inputs", "get_init_inputs"))


def shrunk_problem(module: ModuleType) -> Plain:
    """The mildest shrinking under which the model runs within the budget."""
    tree, failure = ast.parse(Path(str(module.__file__)).read_bytes()), "it stays too large"
    for shrink in _ways_to_shrink():
        try:
            namespace, changes = _executed(tree, module, shrink)
            with torch.device("meta"):
                operands = [
                    *namespace["get_inputs"](),
                    *namespace["Model"](*namespace["get_init_inputs"]()).parameters(),
                ]
            if sum(each.numel() for each in operands if torch.is_tensor(each)) > _MOST_ELEMENTS:
                continue
            plain = _built(namespace)
            if _work(plain.reference, plain.args) <= _MOST_WORK:
                notes = [f"its sizes are shrunk: {', '.join(dict.fromkeys(changes))}"]
                return replace(plain, notes=notes, real_size=lambda: _at_real_size(module)) if changes else plain
        except Exception as error:
            failure = f"{type(error).__name__}: {error}"
    raise BadExampleError(f"Model runs at none of the smaller sizes that were tried: {failure}")


def _built(namespace: Mapping[str, Any]) -> Plain:
    build_with = namespace["get_init_inputs"]()
    seed_generators(0)  # as for the solution
    return Plain(namespace["Model"](*build_with), tuple(namespace["get_inputs"]()), build_with=build_with)


def _at_real_size(module: ModuleType) -> Plain:
    with torch.device("meta"):
        plain = _built(vars(module))
        elements = sum(each.numel() for each in (*plain.args, *plain.reference.parameters()) if torch.is_tensor(each))
        # A model that looks at its values stops early here, and has made at least so much.
        with contextlib.suppress(RuntimeError), torch.no_grad(), plain_operators(), (counting := Counting()):  # type: ignore[no-untyped-call]
            plain.reference(*plain.args)
    needed, room = _BYTES_PER_ELEMENT * (elements + counting.elements), memory.total() / 2
    if needed > room:
        raise CannotJudgeError(
            f"judging it takes about {needed / 1e9:,.0f} GB, and half the memory is {room / 1e9:,.0f} GB"
        )
    return replace(_built(vars(module)), stress=False)


def _ways_to_shrink() -> Iterator[Shrink]:
    """Powers of two keep what is equal equal, and what divides dividing."""

    def compressed(power: float, least: int, most: float) -> Shrink:
        def shrink(name: str, value: int) -> int:
            if "batch" in name.lower():
                return min(value, 4)
            if value <= least:
                return value
            return int(min(most, value, least * 2 ** round(power * math.log2(value / least))))

        return shrink

    yield lambda name, value: value
    yield from (compressed(power, _KEPT, math.inf) for power in (1, 0.7, 0.5, 0.4, 0.3, 0.2, 0.1))
    yield from (compressed(1, _KEPT, most) for most in (64, 32, 16))
    yield from (compressed(power, _KEPT // 2, math.inf) for power in (0.5, 0.3, 0))


def _executed(tree: ast.Module, module: ModuleType, shrink: Shrink) -> tuple[dict[str, Any], list[str]]:
    """The file's names, with each size that it states shrunk before any other is worked out from it."""
    namespace: dict[str, Any] = {name: vars(module).get(name) for name in ("__name__", "__file__", "__package__")}
    changes = []
    for statement in copy.deepcopy(tree.body):
        if isinstance(statement, ast.FunctionDef) and statement.name == "get_inputs":
            for node in ast.walk(statement):
                if isinstance(node, ast.Constant) and type(old := node.value) is int and shrink("", old) != old:
                    node.value = shrink("", old)
                    changes.append(f"{old} → {node.value} in get_inputs")
        exec(compile(ast.Module([statement], []), str(module.__file__), "exec"), namespace)
        names = [node for node in ast.walk(statement) if isinstance(node, ast.Name)]
        if isinstance(statement, ast.Assign) and all(isinstance(node.ctx, ast.Store) for node in names):
            for name in (node.id for node in names):
                old = namespace[name]
                if type(old) is int:
                    namespace[name] = shrink(name, old)
                elif isinstance(old, tuple | list):
                    namespace[name] = type(old)(shrink(name, each) if type(each) is int else each for each in old)
                changes += [f"{name} {old} → {namespace[name]}"] if namespace[name] != old else []
    return namespace, changes


def _work(model: torch.nn.Module, args: tuple[Any, ...]) -> int:
    with (
        borrowed(model, lambda own: own, torch.clone),
        torch.no_grad(),
        plain_operators(),
        Widening(torch.float32) as mode,
    ):
        model(*args)
    return int(mode.work)
