"""Collecting the facts behind a failing cell, without running its kernel."""

import contextlib
import inspect
import sys
import textwrap
from pathlib import Path

import torch

from conformance import cases
from conformance.advice.facts import Facts
from conformance.judging.loading import import_source, load_kernel, load_op
from conformance.judging.profiles import fit_profile
from conformance.judging.subject import Subject, is_module
from conformance.matrix.cell import Source
from conformance.oracle.floor import output_shapes
from conformance.oracle.precision import Precision
from conformance.oracle.problem import RANK_STRIDE, Problem, upstream_offset
from conformance.workers.messages import JudgeCell


def describe_failure(job: JudgeCell, profile_name: str | None) -> Facts:
    op = load_op(job.op)
    kernel, precision = load_kernel(job.kernel.source, op), Precision.of(job.cell, op.dtypes)
    declared = next((profile for profile in op.profiles if profile.name == profile_name), op.profiles[0])
    profile, _ = fit_profile(op, declared, job.kernel.supports)
    problem = Problem.draw(op, profile, precision, job.seed, rank=0)
    floats = {name: tensor for name, tensor in problem.tensors.items() if tensor.is_floating_point()}
    clamped = any((tensor.float().abs() == precision.largest_operand).any() for tensor in floats.values())
    return Facts(
        case_file=str(import_source(job.op).__file__),
        store_name=list(inspect.signature(op.reference).parameters)[1],
        kernel_import=_import_lines(job.kernel.source or Source(str(op.stock), job.op.folder, "")),
        stock=op.stock,
        is_module=is_module(kernel, op),
        is_loss=op.dtypes.loss,
        settings={**profile.settings, "rerun": profile.rerun},
        seed=problem.seed,
        rank_stride=RANK_STRIDE,
        dtypes={name: str(tensor.dtype) for name, tensor in floats.items()},
        roles={name: operand.role for name, operand in problem.operands.items()},
        held_as=_held_as(kernel, problem),
        module_dtype=str(precision.b),
        autocast=str(precision.autocast) if precision.autocast else None,
        working=[str(dtype) for dtype in precision.working if dtype != torch.float32],
        clamp=precision.largest_operand if clamped else None,
        upstream_offsets={name: upstream_offset(name) for name in output_shapes(problem)},
        upstream_mean=profile.upstream_mean,
        upstream_scale=profile.upstream_scale,
    )


def _held_as(kernel: object, problem: Problem) -> dict[str, str]:
    paths = {name: name for name in problem.named("parameter", "buffer")}
    with contextlib.suppress(Exception):  # building the module may be the very thing that fails
        subject = Subject(kernel, problem, torch.device("cpu"))
        if subject.module is not None:
            known = {id(tensor): path for path, tensor in subject.module.state_dict(keep_vars=True).items()}
            paths = {name: known[id(tensor)] for name, tensor in subject.held.items()}
    return paths


def _import_lines(source: Source) -> str:
    module, attribute = import_source(source), source.target.rpartition(":")[2]
    file = Path(module.__file__ or "")
    if file.parent == cases.FOLDER / "kernels":  # a built-in wrapper is copied in, so that the suite is not needed
        body = textwrap.indent(f"{file.read_text(encoding='utf-8')}\nreturn {attribute}", "    ")
        return f"\n\ndef wrapper():\n{body}\n\n\nkernel = wrapper()"
    if module.__name__.startswith("_conformance_"):
        first, dot, rest = attribute.partition(".")
        root, lines = file.parent, ["import runpy", f"kernel = runpy.run_path({str(file)!r})[{first!r}]{dot}{rest}"]
    else:
        top = sys.modules[module.__name__.partition(".")[0]]
        root = Path(next(iter(top.__path__)) if hasattr(top, "__path__") else file).parent
        lines = [f"from {module.__name__} import {attribute} as kernel"]
        if "." in attribute:
            lines = [f"import {module.__name__}", f"kernel = {module.__name__}.{attribute}"]
    installed = root.name in ("site-packages", "dist-packages")
    return "\n".join(lines if installed else [f"sys.path.insert(0, {str(root)!r})", *lines])
