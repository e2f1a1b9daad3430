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
    dtypes: Dtypes | None = None
    autocast: Autocasts | None = None
    devices: Devices | None = None
    world_sizes: WorldSizes | None = None
    backward: bool = True
    options: dict[str, OneOrMore[Annotated[Any, BeforeValidator(_option)]]] = {}
    sizes: dict[str, OneOrMore[Annotated[PositiveInt, WithJsonSchema(axes.WHOLE_NUMBER)]]] = {}
    skip_cells: AnyNumber[SkipRule] = []
    skip_profiles: AnyNumber[str] = []
    skip_profiles_on: dict[Annotated[str, BeforeValidator(axes.device)], OneOrMore[str]] = {}
    skip_checks: AnyNumber[str] = []
    promises: AnyNumber[Annotated[str, AfterValidator(functools.partial(one_of, "promise", PROMISES))]] = []


class KernelEntry(Section):
    name: str
    op: str | None = None
    target: str | None = None
    requires: AnyNumber[str] = []
    install: str | None = None
    not_run: AnyNumber[Absence] = []
    env: dict[str, Annotated[str, BeforeValidator(_env_text, json_schema_input_type=str | float)]] = {}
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
    ops: OneOrMore[str] | None = None
    dtypes: Dtypes = list(axes.DTYPES)
    autocast: Autocasts = list(axes.AUTOCAST)
    devices: Devices = list(axes.DEVICES)
    world_sizes: WorldSizes = list(axes.WORLD_SIZES)
    kernels: OneOrMore[NameOrEntry] | None = None
    engines: AnyNumber[Annotated[str, BeforeValidator(axes.engine), _schema("engine")]] = []
    exclude: AnyNumber[Selector] = []
    known_issues: str | None = None
