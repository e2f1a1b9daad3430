"""torch.nn.functional.log_softmax, or nn.LogSoftmax."""

from conformance import DtypeRule, Op

from ._softmax import BENCH_SIZES, DATA, OPTIONS, PROFILES, SIZE_RANGES, SIZES, log_probabilities, scores

OP = Op(
    stock="torch.nn.functional:log_softmax",
    inputs=scores,
    reference=lambda p, store, input: log_probabilities(store, input, p.dim),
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
