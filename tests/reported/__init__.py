"""Faults from public bug reports, each beside its fixed twin. Model-written and model-labelled; see docs/scores.md.

A file has the kernels `bad` and `ok`, and `trigger`, which shows the fault in plain code. It names a built-in `op`, or
else has a `reference` and an `example`. It is judged in the report's `cell` if it has one, and else as by `verify`.
"""

import runpy
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from conformance import Judge
from conformance.api.judge import Occasion
from conformance.spec.space import is_searched

from ..support import messages

FOLDER = Path(__file__).parent
FOUND = FOLDER / "found.json"  # by report, the input on which the suite has caught it


def reports(batch="*"):
    return sorted(FOLDER.glob(f"{batch}/*.py"))


@dataclass
class Outcome:
    status: str
    why: str
    input: str | None = None


class Report:
    def __init__(self, lab, path, stress=True):
        self._lab, self._path, self.names = lab, path, runpy.run_path(str(path))
        if "cell" not in self.names:
            torch.manual_seed(0)
            given = self.names["reference"], self.names["example"](), self.names.get("kwargs")
            self._judge = Judge(*given, in_place=self.names.get("in_place", ()), stress=stress)

    def judged(self, kernel, effort=1.0, only=None):
        """With `only`, on the example and on that input, or in a cell on its short profiles."""
        if "cell" in self.names:
            op, name = self.names.get("op", str(self._path)), kernel
            target = f"{self._path}:{name.title() if op == 'batch_norm' else name}"
            cell = self._lab.cell(op, target, searches=not only, effort=0.05 if only else effort, **self.names["cell"])
            return Outcome("fail" if cell.failing else cell.status, cell.reason or messages(cell))

        def narrowed(cell, config):
            inputs = {"only_profiles": ("example", only), "found": (only,) * is_searched(only)} if only else {}
            return replace(config, stops_early=True, **inputs)

        verdict = self._judge.once(self.names[kernel], Occasion(effort=effort, before=narrowed))
        (cell,) = (each.cell for each in verdict.settings)
        found = next((each.input or each.profile for _, each in cell.failures()), None)
        return Outcome(cell.status, cell.reason or messages(cell), found)


def as_batch_norm(function):
    """The op takes a class."""

    class BatchNorm(torch.nn.BatchNorm1d):
        def forward(self, x):
            tensors, training = (self.running_mean, self.running_var, self.weight, self.bias), self.training
            return function(x, *tensors, training or self.running_mean is None, self.momentum, self.eps)

    return BatchNorm
