"""Importing users' kernels and ops."""

import functools
import hashlib
import importlib
import importlib.util
import os
import sys
import traceback
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any

import torch

from conformance import cases
from conformance.deriving.example import Plain
from conformance.deriving.kernelbench import is_problem, shrunk_problem
from conformance.deriving.op import Derivation, with_long_sizes
from conformance.errors import UsageError, suggestion
from conformance.oracle.runs import CannotJudgeError
from conformance.spec.cell import Source
from conformance.spec.op import Op
from conformance.torch_state import borrowed_state, pin, seed_generators

_PLUMBING = (
    *(f"{folder}{os.sep}" for folder in (Path(__file__).parent, cases.FOLDER)),
    importlib.__file__,
    torch.nn.modules.module.__file__,
    "<frozen",
)


@functools.cache
def load_op(source: Source) -> Op:
    with borrowed_state([]):
        seed_generators(0)  # an example may be drawn as its file is imported
        module = import_source(source)
        if isinstance(op := getattr(module, "OP", None), Op):
            return with_long_sizes(op)
        try:
            seed_generators(0)
            return Derivation(_plain_in(module)).op()
        except (ValueError, CannotJudgeError) as error:
            raise UsageError(f"{source.place}: {source.module}: {error}") from None


@functools.cache
def load_op_for(source: Source, kernel: Source | None, device: str) -> Op:
    op = load_op(source)

    def load() -> Any:
        target = load_kernel(kernel, op)
        pin()
        seed_generators(0)
        return target

    with borrowed_state([]):
        try:
            return op.for_kernel(load, device)
        except (ValueError, CannotJudgeError) as error:
            raise UsageError(f"{source.place}: {source.module}: {error}") from None


def _plain_in(module: ModuleType) -> Plain:
    if is_problem(module):
        return shrunk_problem(module)
    if not (hasattr(module, "reference") and hasattr(module, "example")):
        raise ValueError(
            "it must define reference and example, or OP = conformance.Op(...), or be a KernelBench problem"
        )
    settings = {
        name: getattr(module, name)
        for name in ("kwargs", "floor", "fixed", "in_place", "choices", "bench_sizes")
        if hasattr(module, name)
    }
    dtypes = (
        given if isinstance(given := getattr(module, "dtype", None), dict) else {}
    )  # a single one is for its own use
    return Plain(module.reference, module.example, dtypes=dtypes, **settings)


def load_kernel(source: Source | None, op: Op) -> Any:
    """The function or class at `source`; without one, the op's stock kernel."""
    source = source or Source(str(op.stock), ".", "stock kernel")
    found = load_target(source)
    if not callable(found):
        problem = f"is not callable: it is of type {type(found).__name__}"
    elif isinstance(found, type) and issubclass(found, torch.autograd.Function):
        problem = "is an autograd.Function; name a function that calls its .apply"
    elif isinstance(found, torch.nn.Module) and op.call_function is None:
        problem = "is a module instance; name its class"
    else:
        return found
    raise UsageError(f"{source.place}: {source.target} {problem}")


def load_target(source: Source) -> Any:
    found: Any = import_source(source)
    for name in source.target.rpartition(":")[2].split("."):
        if not hasattr(found, name):
            hint = suggestion(name, [each for each in dir(found) if not each.startswith("__")])
            raise UsageError(f"{source.place}: {source.module} has no {name!r}{hint}")
        found = getattr(found, name)
    return found


def users_frames(error: BaseException) -> list[traceback.FrameSummary]:
    frames = traceback.extract_tb(error.__traceback__)
    return [frame for frame in frames if is_users(frame.filename)]


def is_users(filename: str) -> bool:
    return not filename.startswith(_PLUMBING)


def is_installed(filename: str | Path) -> bool:
    return not {"site-packages", "dist-packages"}.isdisjoint(Path(filename).parts)


def package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", "")).partition(".")[0]


def import_source(source: Source) -> ModuleType:
    try:
        if source.module.endswith(".py"):
            return _import_file(Path(source.folder, source.module).resolve())
        if not source.module.startswith("conformance."):
            _search_first(Path.cwd())
            _search_first(Path(source.folder))
        return importlib.import_module(source.module)
    except (Exception, SystemExit) as error:
        frames = users_frames(error)
        where = f" (at {frames[-1].filename}:{frames[-1].lineno})" if frames else ""
        raise UsageError(
            f"{source.place}: importing {source.module} raised {type(error).__name__}: {error}{where}"
        ) from None


def _import_file(path: Path) -> ModuleType:
    """Import `path` as its own project would, so that sibling and relative imports work."""
    root, parts = path.parent, [] if path.stem == "__init__" else [path.stem]
    while (root / "__init__.py").exists() and root.name.isidentifier():
        root, parts = root.parent, [root.name, *parts]
    _search_first(Path.cwd())
    _search_first(root)
    if parts and all(part.isidentifier() for part in parts):
        top = importlib.util.find_spec(parts[0])
        if top and top.origin and Path(top.origin).resolve() in (path, root / parts[0] / "__init__.py"):
            return importlib.import_module(".".join(parts))
    # Its name is taken by another module, or is not one that Python can import.
    name = f"_conformance_{hashlib.sha256(bytes(path)).hexdigest()[:12]}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec is not None
        assert spec.loader is not None
        sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])
    return sys.modules[name]


def _search_first(folder: Path) -> None:
    if sys.path[0] != str(folder):
        sys.path[:] = [str(folder), *(entry for entry in sys.path if entry != str(folder))]
