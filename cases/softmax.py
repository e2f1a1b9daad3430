"""torch.nn.functional.softmax, or nn.Softmax."""

from torch import Tensor

from conformance import DtypeRule, Op, Profile

from ._softmax import BENCH_SIZES, DATA, OPTIONS, PROFILES, SIZE_RANGES, SIZES, scores


def reference(p: Profile, input: Tensor) -> Tensor:
    return input.softmax(p.dim)


OP = Op(
    stock="torch.nn.functional:softmax",
    inputs=scores,
    reference=reference,
    call_function=lambda kernel, p, input: kernel(input, dim=p.dim),
    build_module=lambda kernel, p: kernel(dim=p.dim),
    dtypes=DtypeRule(autocast={"cpu": "input", "cuda": "fp32", "xla": "fp32"}),
    sizes=SIZES,
    options=OPTIONS,
    data=DATA,
    size_ranges=SIZE_RANGES,
    bench_sizes=BENCH_SIZES,
    profiles=PROFILES,
)
