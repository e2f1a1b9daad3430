"""nn.LSTM."""

from conformance import DtypeRule, Op

from ._recurrent import DATA, SIZES, STACK_OPTIONS, STACK_PROFILES, Stack, lstm_step

LSTM = Stack(lstm_step, gates=4, states=("h", "c"))

OP = Op(
    stock="torch.nn:LSTM",
    inputs=LSTM.inputs,
    reference=LSTM.reference,
    build_module=LSTM.build,
    call_module=LSTM.call,
    # Fused paths return the autocast dtype; the step-by-step path promotes to its states'.
    dtypes=DtypeRule(autocast={"cpu": "promote", "cuda": "promote", "xla": "promote"}, promotes_with=("h_0", "c_0")),
    sizes=SIZES,
    options=STACK_OPTIONS,
    data=DATA,
    profiles=STACK_PROFILES,
)
