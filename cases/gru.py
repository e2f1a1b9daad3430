"""nn.GRU, with its gate order: r, z, n. The input may be packed, and it returns (output, h_n).

Dropout is not covered.
"""

from collections.abc import Sequence

from torch import Tensor

from conformance import DtypeRule, Op, Store

from ._recurrent import DATA, POLICY, SIZE_RANGES, SIZES, sigmoid, tanh
from ._stacked import BENCH_SIZES, OPTIONS, PROFILES, build_stack, call_stack, stack_inputs, stack_reference


def gru_step(store: Store, from_input: Tensor, from_hidden: Tensor, states: Sequence[Tensor]) -> Sequence[Tensor]:
    reset, keep, _ = sigmoid(store, store(from_input + from_hidden)).chunk(3, -1)
    candidate = tanh(store, store(from_input.chunk(3, -1)[2] + store(reset * from_hidden.chunk(3, -1)[2])))
    return [store(candidate + store(keep * store(states[0] - candidate)))]


OP = Op(
    stock="torch.nn:GRU",
    inputs=lambda p: stack_inputs(p, gates=3, states=["h"]),
    reference=lambda p, store, **tensors: stack_reference(p, store, gru_step, ["h"], **tensors),
    build_module=build_stack,
    call_module=lambda module, p, **tensors: call_stack(module, p, ["h"], **tensors),
    dtypes=DtypeRule(autocast=POLICY, promotes_with=("h_0",)),
    sizes=SIZES,
    size_ranges=SIZE_RANGES,
    options=OPTIONS,
    data=DATA,
    bench_sizes=BENCH_SIZES,
    profiles=PROFILES,
)
