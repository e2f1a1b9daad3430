"""A linear layer whose output features are shared out. Every rank has the whole input, and gets its whole gradient.

The weight, the bias and the output are sharded, also unevenly.
"""

from conformance import Op, Profile

from ._parallel_linear import (
    DATA,
    OPTIONS,
    PROFILES,
    RULE,
    SIZE_RANGES,
    SIZES,
    call_function,
    operands,
    reference,
    whole,
)

OP = Op(
    stock="conformance.cases.kernels.tensor_parallel:column_parallel_linear",
    inputs=lambda p: operands(p, p.in_features, whole(p, p.out_features)),
    reference=reference,
    call_function=call_function,
    shards={"weight": 0, "bias": 0, "output": -1},
    dtypes=RULE,
    sizes=SIZES,
    options=OPTIONS,
    data=DATA,
    size_ranges=SIZE_RANGES,
    profiles=[
        *PROFILES,
        Profile(
            "cancel_ranks",
            rows=8,
            in_features=8,
            out_features=4096,
            upstream_mean=2,
            mean=0.7,
            swings=True,
            finds="the ranks' large parts rounded to half precision before they cancel",
        ),
    ],
)
