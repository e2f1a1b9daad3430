"""Faults from public bug reports, each beside its fixed twin. Model-written and model-labelled; see docs/scores.md.

A file has the kernels `bad` and `ok`, the report's `cell`, and `trigger`, which shows the fault in plain code. It names
a built-in `op`, or else is an op file itself, with a `reference` and an `example`.
"""

import runpy
from pathlib import Path

import torch

FOLDER = Path(__file__).parent


def reports(batch="*"):
    return sorted(FOLDER.glob(f"{batch}/*.py"))


def judge(lab, path, kernel):
    report = runpy.run_path(str(path))
    name = kernel.title() if report.get("op") == "batch_norm" else kernel
    return lab.cell(report.get("op", str(path)), f"{path}:{name}", **report["cell"])


def as_batch_norm(function):
    """The op takes a class."""

    class BatchNorm(torch.nn.BatchNorm1d):
        def forward(self, x):
            tensors, training = (self.running_mean, self.running_var, self.weight, self.bias), self.training
            return function(x, *tensors, training or self.running_mean is None, self.momentum, self.eps)

    return BatchNorm
