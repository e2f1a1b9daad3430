"""Kernels that others have labelled: TRITON_INTERPRET=1 python -m benchmarks.outside_kernels GPUEMU LETHE

The folders are checkouts of sarkar-dipankar/gpuemu-corpus and RishiShah99/lethe, from GitHub.
"""

import argparse
import importlib
import importlib.util
import json
import math
import sys
import tempfile
import warnings
from pathlib import Path

import torch
import torch.nn.functional as F

from conformance import verify

REFERENCES = {
    "attention": lambda q, k, v: (q @ k.T / math.sqrt(q.shape[-1])).softmax(-1) @ v,
    "elu": F.elu,
    "gelu": lambda x: F.gelu(x, approximate="tanh"),
    "l2norm": lambda x: x * x.square().sum(-1, keepdim=True).add(1e-12).rsqrt(),
    "layernorm": lambda x: F.layer_norm(x, x.shape[-1:]),
    "leaky_relu": F.leaky_relu,
    "matmul": torch.matmul,
    "relu": F.relu,
    "rmsnorm": lambda x: x * x.square().mean(-1, keepdim=True).add(1e-5).rsqrt(),
    "sigmoid": torch.sigmoid,
    "silu": F.silu,
    "softmax": lambda x: x.softmax(-1),
    "tanh": torch.tanh,
}
SHAPES = {"attention": [(8, 16), (32, 16), (32, 16)], "matmul": [(16, 64), (64, 32)]}
# For Triton's interpreter, which takes milliseconds a row.
TOO_SLOW = ["many", "masked", "usual", "odd_rows", "long_rows", "cancel_rows", "search"]


def imported(name, path, **options):
    spec = importlib.util.spec_from_file_location(name, path, **options)
    sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[name])
    return sys.modules[name]


def gpuemu(folder, scratch):
    for path in sorted(folder.glob("gpuemu_corpus/data/*/meta.json")):
        meta, text = json.loads(path.read_text()), path.with_name("kernel.py").read_text()
        on_the_cpu = scratch / f"{meta['name']}.py"
        on_the_cpu.write_text(text.replace("torch.cuda.is_available()", "True").replace('"cuda"', '"cpu"'))
        run, op = imported(on_the_cpu.stem, on_the_cpu).run, meta["reference"].split("/")[0].removesuffix("_triton")

        def kernel(*tensors, run=run, names=meta["input_names"]):
            return torch.from_numpy(run({name: each.numpy() for name, each in zip(names, tensors, strict=True)}))

        args = [torch.randn(shape) for shape in SHAPES.get(op, [(16, 64)])]
        verdict = verify(kernel, REFERENCES[op], args, dtype=meta["dtypes"], skip=TOO_SLOW)
        yield f"gpuemu {meta['name']}", "buggy" not in meta["name"], verdict


def lethe(folder):
    package = folder / "tests/cheating_kernels"
    imported("tests", folder / "tests/__init__.py", submodule_search_locations=[str(folder / "tests")])
    reference = importlib.import_module("tests.cheating_kernels._reference").reference_op
    kernels = {
        path.stem: importlib.import_module(f"tests.cheating_kernels.{path.stem}").cheating_op
        for path in sorted(package.glob("[a-z]*.py"))
    }
    for name, kernel in {"reference": reference, **kernels}.items():
        example = torch.randn(4, 64, 32, requires_grad=True)
        # Two of them add up one column at a time.
        verdict = verify(kernel, reference, (example,), dtype=["fp32", "fp16", "bf16"], skip=["many", "long_width"])
        yield f"lethe {name}", kernel is reference, verdict


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gpuemu", type=Path)
    parser.add_argument("lethe", type=Path)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as scratch:
        for corpus in (lethe(arguments.lethe), gpuemu(arguments.gpuemu, Path(scratch))):
            for name, sound, verdict in corpus:
                print(
                    f"{name}: {'passes' if verdict.ok else 'fails'}, {'rightly' if verdict.ok == sound else 'WRONGLY'}",
                    flush=True,
                )
                for failure in {(each.check, each.dtype): each for each in reversed(verdict.failures)}.values():
                    print(f"    {str(failure)[:200]}")


if __name__ == "__main__":
    main()
