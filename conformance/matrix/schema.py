"""The shape of matrix.yaml."""

import functools
from dataclasses import dataclass
from typing import Annotated, Any, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    GetJsonSchemaHandler,
    PositiveInt,
    WithJsonSchema,
    model_validator,
)

from conformance.errors import one_of
from conformance.matrix.document import UnknownKeyError
from conformance.spec import axes
from conformance.spec.cell import STOCK
from conformance.spec.profiles import PROMISES

Item = TypeVar("Item")


def _listed(value: object) -> object:
    return value if isinstance(value, list) else [value]


def _distinct(values: list[Any]) -> list[Any]:
    if not values:
        raise ValueError("this list is empty; name a value, or leave the key out")
    return list({repr(value): value for value in values}.values())


def _or_empty(value: object) -> object:
    return [] if value is None else _listed(value)


def _env_text(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError(f"YAML read this as the boolean {value}; put it in quotes")
    return str(value) if isinstance(value, int | float) else value


def _option(value: object) -> object:
    """YAML 1.1 reads 1e-5 as text."""
    try:
        return float(value) if isinstance(value, str) else value
    except ValueError:
        return value


@dataclass(frozen=True)
class _OrScalar:
    """Tells the JSON Schema that a lone value stands for a list."""

    may_be_empty: bool = False

    def __get_pydantic_json_schema__(self, core: Any, handler: GetJsonSchemaHandler) -> dict[str, Any]:
        array = handler(core)
        forms = [array, {"type": "null"}] if self.may_be_empty else [array | {"minItems": 1}]
        return {"anyOf": [*forms, array["items"]]}


def _schema(axis: str) -> WithJsonSchema:
    return WithJsonSchema(axes.JSON_SCHEMAS[axis])


OneOrMore = Annotated[list[Item], BeforeValidator(_listed), AfterValidator(_distinct), _OrScalar()]
AnyNumber = Annotated[list[Item], BeforeValidator(_or_empty), _OrScalar(may_be_empty=True)]
Dtypes = OneOrMore[Annotated[str, BeforeValidator(axes.dtype), _schema("dtype")]]
Autocasts = OneOrMore[Annotated[str, BeforeValidator(axes.autocast), _schema("autocast")]]
Devices = OneOrMore[Annotated[str, BeforeValidator(axes.device), _schema("device")]]
WorldSizes = OneOrMore[Annotated[int, BeforeValidator(axes.world_size), _schema("world_size")]]


class Section(BaseModel):
    """A mapping in a file that users write."""

    model_config = ConfigDict(coerce_numbers_to_str=True, extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, data: Any) -> Any:
        for key in data if isinstance(data, dict) else ():
            if key not in cls.model_fields:
                raise UnknownKeyError(key, cls.model_fields)
        return data


class Selector(Section):
    """Names cells by their axes. An axis left out matches every value."""

    op: OneOrMore[str] | None = None
    kernel: OneOrMore[str] | None = None
    dtype: Dtypes | None = None
    autocast: Autocasts | None = None
    device: Devices | None = None
    world_size: WorldSizes | None = None

    def selects(self, cell: object) -> bool:
        wanted = ((axis, getattr(self, axis)) for axis in Selector.model_fields)
        return all(values is None or getattr(cell, axis) in values for axis, values in wanted)


class Absence(Selector):
    reason: str


class SkipRule(Selector):
    below_sm: PositiveInt | None = None  # only on a CUDA device of a lower compute capability, such as 80 for 8.0


class Supports(Section):
    """What a kernel can take. A cell that this rules out is `unsupported`, and one that it cuts short is `ok*`."""

    dtypes: Dtypes | None = None  # `bf16` does not include `bf16+fp32`
    autocast: Autocasts | None = None
    devices: Devices | None = None
    world_sizes: WorldSizes | None = None
    backward: bool = True  # false declares a forward-only kernel
    # The allowed values of each option. A profile that wants another runs with the first.
    options: dict[str, OneOrMore[Annotated[Any, BeforeValidator(_option)]]] = {}
    # The allowed values of each size. A profile runs at the nearest. If that makes one of the size rule huge, it is
    # left out; any other belongs in `skip_profiles`.
    sizes: dict[str, OneOrMore[Annotated[PositiveInt, WithJsonSchema(axes.WHOLE_NUMBER)]]] = {}
    # Rules such as `{dtype: fp32, autocast: off}`. With `below_sm: 80`, a rule holds only on a CUDA device of compute
    # capability below 8.0, and never under ROCm.
    skip_cells: AnyNumber[SkipRule] = []
    skip_profiles: AnyNumber[str] = []  # `search` stands for the search
    # The same on one device, as in `{xla: [long]}`.
    skip_profiles_on: dict[Annotated[str, BeforeValidator(axes.device)], OneOrMore[str]] = {}
    skip_checks: AnyNumber[str] = []  # any but `runs`
    # Further checks that it asks for.
    promises: AnyNumber[Annotated[str, AfterValidator(functools.partial(one_of, "promise", PROMISES))]] = []


class KernelEntry(Section):
    """One of `kernels`. For a built-in kernel the name is enough, and other keys apply on top of its own settings."""

    name: str  # `torch` is stock PyTorch
    op: str | None = None  # by default, every op that a built-in kernel has
    target: str | None = None  # file.py:name or package.module:name
    requires: AnyNumber[str] = []  # without these packages, its cells are `not_run`
    install: str | None = None  # the hint that those cells then show
    not_run: AnyNumber[Absence] = []  # further cells that are `not_run`: their axes, and a `reason`
    # set before its workers import anything
    env: dict[str, Annotated[str, BeforeValidator(_env_text, json_schema_input_type=str | float)]] = {}
    # the format to which it rounds the operands of its matrix products
    products: Annotated[str, BeforeValidator(axes.products), _schema("products")] | None = None
    supports: Supports = Supports()

    @model_validator(mode="after")
    def _stock_or_complete(self) -> "KernelEntry":
        if not self.name.strip() or not self.name.isprintable():
            raise ValueError(f"a kernel's name must be printable text, got {self.name!r}")
        if self.name == STOCK and self.target is not None:
            raise ValueError(f"the name {STOCK!r} is stock PyTorch's; give your kernel another")
        if self.target is not None and self.op is None:
            raise ValueError("the key 'op' is missing")
        return self


def _named(entry: object) -> object:
    return {"name": entry} if isinstance(entry, str) else entry


NameOrEntry = Annotated[KernelEntry, BeforeValidator(_named, json_schema_input_type=str | KernelEntry)]


class MatrixFile(Section):
    """The whole file. Every key is optional, and the axes' defaults stay the same in every release."""

    ops: OneOrMore[str] | None = None  # built-in ops, plain references and op files; by default all built-in ones
    dtypes: Dtypes = list(axes.DTYPES)  # by default fp32, fp16, bf16, fp16+fp32 and bf16+fp32
    autocast: Autocasts = list(axes.AUTOCAST)  # by default off, fp16 and bf16
    devices: Devices = list(axes.DEVICES)  # by default cpu, cuda and xla
    world_sizes: WorldSizes = list(axes.WORLD_SIZES)  # by default 1 and 2
    kernels: OneOrMore[NameOrEntry] | None = None  # by default, every built-in one that is not slow
    # further checks of several ranks; by default none
    engines: AnyNumber[Annotated[str, BeforeValidator(axes.engine), _schema("engine")]] = []
    exclude: AnyNumber[Selector] = []  # these cells do not exist
    known_issues: str | None = None  # the name of their file
