"""The contents of audit.json. docs/audit.md describes each field."""

import math
from typing import Literal

from conformance.results.model import Environment, KnownAs, Workaround
from conformance.results.record import Record

LOSS = "(loss)"
LIMIT = 8.0  # times the floor: twice the matrix's, since nobody has marked where this module may round
STATE_LIMIT = 2.0  # for the rounding of a loop's state alone, which no sound code needs
Verdict = Literal["overflows", "inaccurate", "sound", "not_judged"]
CALLS_IN_FP32 = "calls_in_fp32"  # the name of the workaround that runs a module's culprits in fp32
ACCUSING = ("overflows", "inaccurate")


def label(name: str) -> str:
    """named_modules() calls the model itself "", and a Sequential's layers by numbers, which would read as counts."""
    return f'"{name}"' if name.isdecimal() else name or "(model)"


class Dtypes(Record):
    inputs: list[str]
    parameters: list[str]
    outputs: list[str]
    output_gradients: list[str]
    input_gradients: list[str]
    parameter_gradients: list[str]


class Peak(Record):
    """The largest finite magnitude that is no mask's fill. A gradient's is without the loss scale."""

    value: float
    dtype: str
    share: float  # of the dtype's largest number


class LittleRoom(Record):
    module: str
    phase: str
    peak: Peak


class Culprit(Record):
    """A call in a module's own code that makes its error."""

    function: str
    caller: str | None  # the Python function that calls it
    location: str | None


class HalfState(Record):
    """A value that a loop hands from step to step, and rounds at each."""

    dtype: str
    steps: int
    times_floor: float  # the error of that rounding alone


class ModuleAudit(Record):
    """An error is null where it is not finite, or was not measured."""

    name: str
    type: str
    order: int  # of its first call
    parent: str | None  # the module that called it
    calls: int
    verdict: Verdict
    reason: str | None  # why a call was not judged
    times_floor: float | None
    own_error: float | None
    tensor: str | None  # the one with the largest `times_floor`
    output_error: float | None  # its own and inherited
    gradient_error: float | None
    dtypes: Dtypes
    cells: list[str]
    rounded: str | None = None  # the parameter or buffer whose rounding alone makes its error
    workaround: Workaround | None = None  # with which it is sound
    forward_peak: Peak | None = None
    backward_peak: Peak | None = None
    culprits: list[Culprit] = []
    cured_times_floor: float | None = None  # replayed with `workaround`
    half_state: HalfState | None = None

    @property
    def accused(self) -> bool:
        return self.verdict in ACCUSING


class Raise(Record):
    recipe: str
    phase: str
    module: str
    type: str
    function: str | None
    dtypes: list[str]
    gradient_dtypes: list[str]
    autocast: str | None
    message: str
    location: str | None
    workaround: Workaround | None = None
    apply_to: str | None = None  # what the workaround goes around
    modules: list[str] = []  # if it goes around whole modules, their names


class FirstNotFinite(Record):
    module: str
    phase: str
    tensor: str
    kind: str
    dtype: str
    in_fp32_too: bool
    reaches_result: bool


class Underflow(Record):
    """The share of the gradients' elements that are zero in fp16 and not in fp32."""

    unscaled: float
    scaled: float
    loss_scale: float


class TotalError(Record):
    output: float | None
    gradient: float | None
    has_gradient: bool = True

    @property
    def worse(self) -> float:
        errors = (self.output, self.gradient) if self.has_gradient else (self.output,)
        return max(math.inf if each is None else each for each in errors)

    def within(self, budget: float) -> bool:
        return self.worse <= budget


class KeepInFp32(Record):
    found: bool
    modules: list[str]
    error: TotalError  # measured with `code`; if nothing was found, the least that was seen
    parameter_share: float
    runs: int
    code: str | None
    tensors: list[str] = []  # single parameters and buffers


class KnownHere(KnownAs):
    module: str = ""
    because: str = ""  # why it applies to that module


class KnownCell(Record):
    id: str
    command: str
    known: list[KnownHere]


class AuditRecord(Record):
    format: int = 1
    suite_version: str
    environment: Environment
    model: str
    recipe: str
    device: str
    seed: int
    loss: str
    budget: float
    ok: bool
    raises: list[Raise]
    not_finite: FirstNotFinite | None
    underflow: Underflow | None
    error: TotalError | None
    keep_in_fp32: KeepInFp32 | None
    notes: list[str]
    cells: list[KnownCell]
    modules: list[ModuleAudit]
    little_room: list[LittleRoom] = []
    cured_error: TotalError | None = None  # of the whole step, with the workarounds of all accused modules
