"""Faults from public bug reports, each beside its fixed twin. Model-written and model-labelled; see docs/scores.md.

A file has the kernels `bad` and `ok`, and `trigger`, which shows the fault in plain code. It names a built-in `op`, or
else has a `reference` and an `example`. It is judged in the report's `cell` if it has one, and else by `verify`.
"""

import runpy
from pathlib import Path

import torch

from conformance import Judge

from ..support import messages

FOLDER = Path(__file__).parent


def reports(batch="*"):
    return sorted(FOLDER.glob(f"{batch}/*.py"))


def judge(lab, path, kernel, effort=1.0, first=False):
    """Whether it passes, fails or neither, and the words for that."""
    report = runpy.run_path(str(path))
    if "cell" in report:
        name = kernel.title() if report.get("op") == "batch_norm" else kernel
        cell = lab.cell(
            report.get("op", str(path)), f"{path}:{name}", searches=effort >= 1, effort=effort, **report["cell"]
        )
        return "fail" if cell.failing else cell.status, cell.reason or messages(cell)
    torch.manual_seed(0)
    given = report["reference"], report["example"](), report.get("kwargs")
    verdict = Judge(*given, in_place=report.get("in_place", ()), effort=effort)(report[kernel], first=first)
    if verdict.ok:
        return "pass", ""
    return ("fail", str(verdict.failures[0])) if verdict.failures else ("not judged", str(verdict))


def as_batch_norm(function):
    """The op takes a class."""

    class BatchNorm(torch.nn.BatchNorm1d):
        def forward(self, x):
            tensors, training = (self.running_mean, self.running_var, self.weight, self.bias), self.training
            return function(x, *tensors, training or self.running_mean is None, self.momentum, self.eps)

    return BatchNorm
