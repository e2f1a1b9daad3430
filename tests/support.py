"""Two ways to drive the suite: as a user does, and, to save start-up time, through one shared fork server."""

import contextlib
import functools
import importlib
import json
import os
import pkgutil
import subprocess
import sys
import textwrap
import time
from dataclasses import replace
from pathlib import Path

import hypothesis
import psutil
import pytest

from conformance import verify
from conformance.cases import layer_norm
from conformance.checking import checks
from conformance.checking.engine import check_profiles
from conformance.checking.link import LocalLink
from conformance.checking.task import Task
from conformance.checking.verdict import CheckConfig
from conformance.devices import device_named
from conformance.matrix.expand import parse_filters
from conformance.matrix.load import load_matrix, matrix_of_targets
from conformance.oracle.cache import Cache
from conformance.running.plan import Settings, make_plan
from conformance.running.runner import Runner
from conformance.spec.precision import Precision
from conformance.spec.profiles import Limits
from conformance.torch_state import borrowed_state

from .forked import run_forked

ROOT = Path(__file__).parents[1]
_REFERENCES = Cache()
ONLY_ONE = {"skip_profiles": [profile.name for profile in layer_norm.OP.profiles[1:]] + ["search"]}


def problem_of(op, precision, seed=0, profile=None):
    return Task(op, CheckConfig(precision, seed=seed)).problem(profile or op.profiles[0], "cpu")


class Lab:
    def __init__(self, launcher):
        self.launcher = launcher

    def plan(self, matrix, seed=0, timeout=120, out=None, engines=(), searches=False, effort=1.0, **axes):
        """Most tests are about the named profiles, so it does not search unless it is asked to."""
        filters = parse_filters({axis: [str(value)] for axis, value in axes.items() if value is not None})
        settings = Settings(
            seed, timeout, advise=out is not None, out=out, engines=engines, effort=effort, searches=searches
        )
        return make_plan(matrix, filters, settings, self.launcher)

    def run(self, matrix, share=slice(None), **settings):
        plan = self.plan(matrix, **{"device": "cpu", **settings})
        with contextlib.closing(Runner(plan)) as runner:
            return [runner.run(cell) for cell in plan.cells[share]]

    def cells(self, op, target, supports=None, products=None, **settings):
        return self.run(matrix_of_targets(op, [target], supports and json.dumps(supports), products), **settings)

    def cell(self, op, target, supports=None, **settings):
        (result,) = self.cells(
            op, target, supports, **{"dtype": "fp32", "autocast": "off", "world_size": 1, **settings}
        )
        return result

    def stock(self, op, **settings):
        return self.run(load_matrix(ROOT / "matrix.yaml"), op=op, **{"kernel": "torch", "world_size": 1, **settings})


class Project:
    """A user's folder."""

    def __init__(self, folder):
        self.folder = folder
        self.env = {**os.environ, "PYTHONPATH": str(ROOT)}

    def write(self, name, text):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text))
        return path

    def norm(self, body, preamble=""):
        """A layer_norm kernel that runs `body` and then, unless that returns, gives the sound `y`."""
        source = f"""\
import os, signal, sys, time
import torch
{textwrap.dedent(preamble)}

def norm(x, shape, weight=None, bias=None, eps=1e-5):
    wide = [None if t is None else t.float() for t in (weight, bias)]
    y = torch.nn.functional.layer_norm(x.float(), shape, *wide, eps).to(x.dtype)
    rank = torch.distributed.get_rank() if torch.distributed.is_initialized() else 0
{textwrap.indent(textwrap.dedent(body), "    ")}
    return y
"""
        return f"{self.write('kernels.py', source)}:norm"

    def start(self, *arguments, module="conformance", **options):
        command = [sys.executable, "-m", module, *map(str, arguments)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return subprocess.Popen(command, **{"cwd": self.folder, "env": self.env, **pipes, **options})

    def run(self, *arguments, module="conformance", fresh=False, **options):
        """Only with `fresh`, with Popen's options or on another PYTHONPATH does it start a new interpreter."""
        if not (fresh or options) and self._is_on_the_checkout():
            return run_forked(["-m", module, *map(str, arguments)], self.folder, self.env)
        with self.start(*arguments, module=module, **options) as process:
            stdout, stderr = process.communicate()
        return subprocess.CompletedProcess(arguments, process.returncode, stdout, stderr)

    def script(self, path, fresh=False):
        """Run a repro script, which must manage without the suite."""
        assert "import conformance" not in (text := (self.folder / path).read_text())
        assert "from conformance" not in text
        if not fresh and self._is_on_the_checkout():
            return run_forked([str(path)], self.folder, self.env)
        return subprocess.run([sys.executable, path], cwd=self.folder, capture_output=True, text=True, check=False)

    def _is_on_the_checkout(self):
        return self.env.get("PYTHONPATH") == str(ROOT)

    def results(self, folder="reports/latest"):
        def refuse(constant):
            raise AssertionError(f"{constant} is not JSON")

        return json.loads((self.folder / folder / "results.json").read_text(), parse_constant=refuse)


def seeded_examples(count):
    return hypothesis.settings(derandomize=True, max_examples=count, deadline=None, database=None)


def in_turn(values, every):
    """As parameters, of which CI runs one in so many."""
    return [pytest.param(it, marks=[pytest.mark.thorough] * bool(n % every)) for n, it in enumerate(values)]


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def running(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def alone(*arguments, **settings):
    return verify(*arguments, stress=False, **settings)


def text_of(verdict):
    return " ".join(str(verdict).split())


def not_judged(verdict):
    """Its reason."""
    assert (verdict.ok, verdict.failures) == (False, []), verdict
    return text_of(verdict)


def checks_of(verdict):
    return {failure.check for failure in verdict.failures}


def failed_checks(result):
    return {name for name, _ in result.failures()}


def messages(result):
    return "\n".join(failure.message for _, failure in result.failures())


def op_named(name):
    return importlib.import_module(f"conformance.cases.{name}").OP


def light_profiles_of(name):
    op = op_named(name)
    return {"skip_profiles": [each.name for each in op.profiles if not op.is_light(each)]}


def profile_that_catches(specimen):
    """The first on which a planted fault fails its check, found in this process and without the other checks."""
    op, device = op_named(specimen.op), device_named("cpu")
    others = [name for name in checks.for_op(op) if name != specimen.check]
    limits = Limits(skip_checks=[] if specimen.check in checks.OF_ALL_RUNS else others)
    config = CheckConfig(
        replace(Precision.named(specimen.dtype, specimen.autocast), products=specimen.products),
        limits,
    )
    task = Task(op, config, functools.partial(_REFERENCES.expected, op_name=specimen.op))
    with borrowed_state([]):
        for report in check_profiles(pkgutil.resolve_name(specimen.target), task, device, LocalLink()):
            if specimen.check in report.checks and report.checks[specimen.check].failures:
                return report.profile
    return None
