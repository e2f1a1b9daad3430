"""The verdicts on KernelBench's problems: python -m benchmarks.kernelbench FOLDER [--dtype bf16] [--share I/N]

FOLDER holds `level1` and `level2` of https://github.com/ScalingIntelligence/KernelBench.
"""

import argparse
import copy
import time
import warnings
from collections import Counter
from pathlib import Path

import torch
from tabulate import tabulate
from torch import nn

from conformance.checking.engine import check_kernel
from conformance.checking.task import Task
from conformance.checking.verdict import CheckConfig
from conformance.deriving.profiles import REAL_SIZE
from conformance.devices import device_named
from conformance.errors import UsageError
from conformance.loading import load_op
from conformance.oracle.cache import Cache
from conformance.spec.cell import Source
from conformance.spec.precision import Precision
from conformance.spec.profiles import Limits
from conformance.torch_compat import TorchDispatchMode, tree_leaves, tree_map_only, written_arguments
from tests.plain_kernels import RoundingOnce


class IdealOps(TorchDispatchMode):
    """Each operator works in fp32, and rounds its results."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        given = (args, kwargs or {})
        halves = [each for each in tree_leaves(given) if torch.is_tensor(each) and each.dtype.itemsize == 2]
        plain = operator.is_view or torch.Tag.nondeterministic_seeded in operator.tags or "dtype" in given[1]
        if plain or not halves or torch.Tag.inplace_view in operator.tags:
            return operator(*given[0], **given[1])
        wide = {id(each): each.float() for each in halves}
        wide_args, wide_kwargs = tree_map_only(torch.Tensor, lambda each: wide.get(id(each), each), given)
        result, half = operator(*wide_args, **wide_kwargs), halves[0].dtype
        updated = args[3:5] if operator is torch.ops.aten.native_batch_norm.default else ()
        for each in (*updated, *(args[at] for at, _ in written_arguments(operator))):
            if id(each) in wide:
                each.data.copy_(wide[id(each)])
        if written_arguments(operator):
            return args[0]
        if "norm" in str(operator) and isinstance(result, tuple) and "backward" not in str(operator):
            return result[0].to(half), *result[1:]  # the statistics for backward stay in fp32
        return tree_map_only(torch.Tensor, lambda each: each.to(half) if each.is_floating_point() else each, result)


class UnderIdealOps(torch.autograd.Function):
    @staticmethod
    def forward(ctx, model, count, *tensors):
        inputs = [each.detach().requires_grad_(each.requires_grad) for each in tensors[:count]]
        with torch.enable_grad(), IdealOps(), nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
            ctx.result, ctx.leaves = model(*inputs), [*inputs, *tensors[count:]]
        return ctx.result.detach()

    @staticmethod
    def backward(ctx, upstream):
        wanted = [each for each in ctx.leaves if each.requires_grad]
        with IdealOps():
            found = iter(torch.autograd.grad(ctx.result, wanted, upstream, retain_graph=True, allow_unused=True))
        return None, None, *(next(found) if each.requires_grad else None for each in ctx.leaves)


class RoundingEachOp(RoundingOnce):
    def forward(self, *args):
        numbers = {index: each for index, each in enumerate(args) if not torch.is_tensor(each)}
        tensors = [each for each in args if torch.is_tensor(each)]

        def call(*inputs):
            given = iter(inputs)
            return self.inner(*(numbers[index] if index in numbers else next(given) for index in range(len(args))))

        return UnderIdealOps.apply(call, len(tensors), *tensors, *self.parameters())


class Zeros(RoundingOnce):
    def forward(self, *args):
        return super().forward(*args) * 0


CANDIDATES = {
    "fp32, rounded once": RoundingOnce,
    "rounded after each ideal op": RoundingEachOp,
    "zeros": Zeros,
    "stock eager": copy.deepcopy,
}


def verdicts(path, precision):
    op, oracle = load_op(Source(str(path), ".", "problem")), Cache(memory=2**32).expected

    def judge(make, *only):
        kernel, config = (
            make(op.control()),
            CheckConfig(precision, Limits(skip_profiles=[REAL_SIZE]), only_profiles=only, searches=False),
        )
        return check_kernel(
            kernel, Task(op.for_kernel(kernel, "cpu"), config, oracle), device_named("cpu"), advise=False
        )

    for name, make in CANDIDATES.items():
        is_settled = make is Zeros and (first := judge(make, op.profiles[0].name)).failing
        yield name, first if is_settled else judge(make)
    load_op.cache_clear()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--dtype", default="bf16")
    parser.add_argument("--share", default="1/1", help="every Nth problem, from the Ith")
    parser.add_argument("--only", default="*", help="a pattern for the files' names")
    arguments = parser.parse_args()
    first, step = map(int, arguments.share.split("/"))
    warnings.simplefilter("ignore")
    counts = {name: Counter() for name in CANDIDATES}
    for path in sorted(arguments.folder.glob(f"level[12]/{arguments.only}.py"))[first - 1 :: step]:
        started, label = time.perf_counter(), f"{path.parent.name}/{path.stem}"
        try:
            found = dict(verdicts(path, Precision.named(arguments.dtype)))
        except UsageError as error:
            print(f"{label}: not judged: {error}", flush=True)
            continue
        print(f"{label}: {', '.join(each.status for each in found.values())} in {time.perf_counter() - started:.0f} s")
        for name, verdict in found.items():
            counts[name][verdict.status] += 1
            if name != "zeros" and verdict.status != "pass":
                places = dict.fromkeys(f"{check} {each.profile}" for check, each in verdict.failures())
                told = verdict.reason or verdict.failure_to_show()[1].message
                print(f"    {name}: {told} [{', '.join(places)}]", flush=True)
    print(tabulate([{"Candidate": name, **count} for name, count in counts.items()], "keys", "github"))


if __name__ == "__main__":
    main()
