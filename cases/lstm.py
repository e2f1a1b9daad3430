"""nn.LSTM, with its gate order: i, f, g, o. The input may be packed, and it returns (output, (h_n, c_n)).

Projections and dropout are not covered.
"""

from conformance import DtypeRule, Op

from ._recurrent import DATA, POLICY, SIZE_RANGES, SIZES, lstm_step
from ._stacked import BENCH_SIZES, OPTIONS, PROFILES, build_stack, call_stack, stack_inputs, stack_reference

OP = Op(
    stock="torch.nn:LSTM",
    inputs=lambda p: stack_inputs(p, gates=4, states=["h", "c"]),
    reference=lambda p, store, **tensors: stack_reference(p, store, lstm_step, ["h", "c"], **tensors),
    build_module=build_stack,
    call_module=lambda module, p, **tensors: call_stack(module, p, ["h", "c"], **tensors),
    dtypes=DtypeRule(autocast=POLICY, promotes_with=("h_0", "c_0")),
    sizes=SIZES,
    size_ranges=SIZE_RANGES,
    options=OPTIONS,
    data=DATA,
    bench_sizes=BENCH_SIZES,
    profiles=PROFILES,
)
