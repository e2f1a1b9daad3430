"""A linear layer whose input features are shared out. Every rank has the whole bias, and returns the whole output.

The input and the weight are sharded, also unevenly.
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
    stock="conformance.cases.kernels.tensor_parallel:row_parallel_linear",
    inputs=lambda p: operands(p, whole(p, p.in_features), p.out_features),
    reference=reference,
    call_function=call_function,
    shards={"input": -1, "weight": 1},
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
            in_features=4096,
            out_features=8,
            mean=0.7,
            swings=True,
            finds="the ranks' large parts rounded to half precision before they cancel",
        ),
    ],
)
