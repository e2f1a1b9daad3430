"""Made-up results, for the code that only reads them."""

import itertools
import json
import tempfile
from pathlib import Path

from conformance.results.failure import Failure, Raised
from conformance.results.files import read_results, write_results
from conformance.results.model import CellResult, CheckResult, Environment, Measurement, Results, Timing

ENVIRONMENT = Environment(
    python="3.11.0",
    platform="Linux x86_64",
    packages={"torch": "2.10.0a0+git123"},
    cpu="Some CPU",
    cpu_capability="AVX2",
    native_fp16=False,
    native_bf16=False,
    threads=1,
)


def failing_cell(message="bias.grad is over the floor", **fields):
    place = {"profile": "tall", "tensor": "bias", "rank": 0}
    backward = CheckResult(
        status="fail",
        failures=[Failure(kind="wrong_values", phase="backward", message=message, **place)],
        measurements=[Measurement(whole=452, part=500, relative=0.9, max_abs=7936, **place)],
    )
    axes = {"op": "layer_norm", "kernel": "mine", "dtype": "bf16", "autocast": "off", "device": "cpu", "world_size": 1}
    axes |= {name: value for name, value in fields.items() if name in axes}
    profiles = {
        "tall": {
            "sizes": {"rows": 8192},
            "dtypes": {"outputs": {"output": "fp32"}, "stock_outputs": {"output": "bf16"}},
        }
    }
    defaults = {
        "id": "-".join(map(str, axes.values())),
        "status": "fail",
        "checks": {"backward": backward},
        "profiles": profiles,
    }
    return CellResult(**defaults | axes | fields)


def passing_cell(errors=None, elements=1000, **fields):
    """With the output's error on each profile."""
    errors = errors or dict.fromkeys(("typical", "odd", "wide", "tall"), 0.6)
    figures = {"tensor": "output", "rank": 0, "relative": 0.001, "max_abs": 0.01, "elements": elements}
    measurements = [Measurement(profile=name, whole=error, part=error, **figures) for name, error in errors.items()]
    checks = {"forward": CheckResult(status="pass", measurements=measurements), "backward": CheckResult(status="pass")}
    profiles = {name: {"sizes": {"rows": 8192}, "dtypes": {"outputs": {"output": "fp32"}}} for name in errors}
    return failing_cell(**{"status": "pass", "checks": checks, "profiles": profiles} | fields)


def idle_cell(status="not_run", **fields):
    return failing_cell(status=status, checks={}, profiles={}, **{"reason": "why not"} | fields)


def raising_cell(error, **fields):
    failure = Failure(
        kind="raised", phase="forward", raised=Raised(type="RuntimeError", text=error), profile="tall", rank=0
    )
    return failing_cell(checks={"runs": CheckResult(status="fail", failures=[failure])}, **fields)


def timing(speedup, size="typical", phase="forward+backward", noise=0.01, **fields):
    seconds = [0.001 / speedup * (1 + noise * step) for step in (-2, -1, 0, 1, 2)]
    memory = {"peak_bytes": 4_000_000, "saved_bytes": 1_000_000}
    figures = {"median": seconds[2], "iqr": seconds[3] - seconds[1], "seconds": seconds, "control_seconds": [0.001] * 5}
    defaults = {"sizes": {"rows": 1024}, "threads": 1, "control": "stock", "memory": memory, "control_memory": memory}
    return Timing(size=size, phase=phase, speedup=speedup, **figures | defaults | fields)


def results_of(*cells, torch=None, **fields):
    environment = ENVIRONMENT.model_copy(update={"packages": {"torch": torch}} if torch else {})
    defaults = {"format": 1, "suite_version": "0.1.0", "seed": 0, "complete": True, "environment": environment}
    return Results(**defaults | fields, cells=cells)


def reworded(results):
    """The same results through a file, in which no two of the suite's own sentences are alike any more."""

    def reword(fields):
        if "workaround" in fields:
            fields |= {"notes": [next(NONSENSE)]}
        return fields | {key: next(NONSENSE) for key in ("message", "reason", "remark", "likely") if fields.get(key)}

    with tempfile.TemporaryDirectory() as folder:
        write_results(results, path := Path(folder, "results.json"))
        path.write_text(json.dumps(json.loads(path.read_text(), object_hook=reword)))
        return read_results(path)


NONSENSE = (" ".join(words) for words in itertools.product(["profile", "raised", "check", "SIGSEGV"], repeat=12))
HOSTILE = '=cmd|"><img src=x onerror=alert(1)></noscript></script>[a](b) *{{7*7}}* `x` &amp;'
