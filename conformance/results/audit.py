"""The contents of audit.json. The fields' comments go into the docs."""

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
    """The figures are those of its worst call. An error is null where it is not finite, or was not measured."""

    name: str
    type: str
    order: int  # of its first call
    parent: str | None  # the module that called it
    calls: int
    # It is `inaccurate` if its error is over 8 times its floor or it has a `half_state`, and `overflows` if the true
    # value does not fit the dtype. Either makes it `accused`.
    verdict: Verdict
    reason: str | None  # why a call was not judged
    times_floor: float | None  # its own error in its worst tensor, as a multiple of the floor
    own_error: float | None  # the same as a relative error
    tensor: str | None  # the one with the largest `times_floor`
    output_error: float | None  # its own and inherited
    gradient_error: float | None
    dtypes: Dtypes
    cells: list[str]  # the ids of the matrix's cells for the stock ops that it called
    rounded: str | None = None  # the parameter or buffer whose rounding alone makes its error
    # With this it is sound. It chooses another back end, or runs the culprits in fp32, or else the whole module.
    workaround: Workaround | None = None
    # over the tensors that it passes on, and in fp16 over its own intermediate values too
    forward_peak: Peak | None = None
    backward_peak: Peak | None = None
    culprits: list[Culprit] = []  # if its error is over 4 times the floor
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
    workaround: Workaround | None = None  # if one gets the step through; the audit then goes on with it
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

    unscaled: float  # without a loss scale
    scaled: float  # with `loss_scale`, which is near the one that GradScaler would settle on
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
    code: str | None  # It defines `keep_in_fp32`.
    tensors: list[str] = []  # single parameters and buffers


class KnownHere(KnownAs):
    module: str = ""
    because: str = ""  # why it applies to that module


class KnownCell(Record):
    id: str
    command: str
    known: list[KnownHere]


class AuditRecord(Record):
    """The whole file. Modules are named as in `named_modules()`, so the model is "". The `loss_fn` is "(loss)"."""

    format: int = 1
    suite_version: str
    environment: Environment
    model: str
    recipe: str
    device: str
    seed: int
    loss: str
    budget: float
    ok: bool  # nothing raises, no module is accused, and the error is within the budget
    # Each place that raises in the recipe, or stops the fp32 run. A kernel that takes only half precision is not
    # listed: the fp32 run casts around it, and a note says so.
    raises: list[Raise]
    not_finite: FirstNotFinite | None  # the first NaN or inf, also in a stored weight; a mask's -inf is none
    underflow: Underflow | None  # for fp16, if the results are finite
    error: TotalError | None  # against the fp32 run
    keep_in_fp32: KeepInFp32 | None  # the result of the search, if there was one
    notes: list[str]  # what was not audited or could not be judged, and why
    # the matrix's cells for the stock ops that were called; the page links them to an index.html beside it
    cells: list[KnownCell]
    modules: list[ModuleAudit]  # all that were called, worst first
    # For forward and for backward, the highest peak, if it is over half of what its dtype holds. It does not change
    # `ok`.
    little_room: list[LittleRoom] = []
    cured_error: TotalError | None = None  # of the whole step, with the workarounds of all accused modules
