"""Made-up results, for the code that only reads them."""

from conformance.results.model import CellResult, CheckResult, Environment, Failure, Measurement, Results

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
        failures=[Failure(message=message, **place)],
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


def results_of(*cells, seed=0):
    return Results(format=1, suite_version="0.1.0", seed=seed, complete=True, environment=ENVIRONMENT, cells=cells)
