"""The values of each axis, and the spellings that people use for them."""

import importlib.util
import math
import re
from collections.abc import Callable
from typing import Any

from conformance.errors import suggestion, unknown
from conformance.spec.formats import PRODUCTS

DTYPES = ("fp32", "fp16", "bf16", "fp16+fp32", "bf16+fp32")
AUTOCAST = ("off", "fp16", "bf16")
DEVICES = ("cpu", "cuda", "xla")
WORLD_SIZES = (1, 2)
ENGINES = ("fsdp2", "fp16_compress", "bf16_compress", "grad_scaler")

_OTHER_DEVICES = ("mps", "xpu", "hpu", "mtia", "npu", "mlu", "musa", "privateuseone")
_OFF = ("off", "false", "none", "no")
_PRECISIONS = {
    **dict.fromkeys(("fp32", "float32", "float"), "fp32"),
    **dict.fromkeys(("fp16", "float16", "half"), "fp16"),
    **dict.fromkeys(("bf16", "bfloat16", "bfloat"), "bf16"),
}


def _spelled(*words: str, form: str = "{0}") -> dict[str, Any]:
    """A JSON Schema for any of these words in any letter case, which its patterns have no flag for."""
    prefix, *cased = ("".join(f"[{c}{c.upper()}]" if c.isalpha() else c for c in word) for word in ("torch", *words))
    return {"type": "string", "pattern": "^" + form.format(rf"\s*({prefix}\.)?({'|'.join(cased)})\s*") + "$"}


def _word(value: object) -> str:
    return str(value).strip().lower().removeprefix("torch.")


def dtype(value: object) -> str:
    parts = [_word(part) for part in str(value).split("+")]
    if len(parts) > 2:
        raise ValueError(f"dtype {value!r} has more than two parts; write A or A+B")
    for part in parts:
        if re.match(r"(float|fp|mxfp|nvfp)[48]|tf32|e\dm\d", part):
            raise ValueError(
                f"{part} is no dtype of a cell: for a kernel that rounds its products' operands to it, keep the dtype"
                f" of its tensors and set products to one of {', '.join(PRODUCTS)}; tensors that are float8 stay so"
            )
        if part not in _PRECISIONS:
            hint = suggestion(part, _PRECISIONS)
            raise ValueError(f"unknown dtype {part!r}{hint} (valid: fp32, fp16, bf16, or a pair such as bf16+fp32)")
    return "+".join(dict.fromkeys(_PRECISIONS[part] for part in parts))


def autocast(value: object) -> str:
    word = _word(value)
    # YAML 1.1 reads a bare off as false.
    mode = "off" if word in _OFF else _PRECISIONS.get(word)
    if mode is None or mode not in AUTOCAST:
        raise ValueError(unknown("autocast mode", value, AUTOCAST))
    return mode


def device(value: object) -> str:
    word = _word(value)
    # An out-of-tree back end is a package named after its device.
    if word in DEVICES + _OTHER_DEVICES or (word.isidentifier() and importlib.util.find_spec(f"torch_{word}")):
        return word
    raise ValueError(unknown("device", value, DEVICES + _OTHER_DEVICES))


def products(value: object) -> str:
    if _word(value) not in PRODUCTS:
        raise ValueError(unknown("format of products", value, PRODUCTS))
    return _word(value)


def engine(value: object) -> str:
    if _word(value) not in ENGINES:
        raise ValueError(unknown("engine", value, ENGINES))
    return _word(value)


def processes(device: str, world_size: int) -> int:
    """XLA's devices are driven by one process."""
    return 1 if device == "xla" else world_size


def world_size(value: object) -> int:
    if not re.fullmatch(r"[0-9]+", _word(value)) or int(_word(value)) < 1:
        raise ValueError(f"world size {value!r} is not a whole number of 1 or more")
    return int(_word(value))


PARSERS: dict[str, Callable[[object], Any]] = {
    "dtype": dtype,
    "autocast": autocast,
    "device": device,
    "world_size": world_size,
}
_HALVES = [word for word, precision in _PRECISIONS.items() if precision != "fp32"]
WHOLE_NUMBER: dict[str, Any] = {"type": ["integer", "string"], "minimum": 1, "pattern": "^0*[1-9][0-9]*$"}
JSON_SCHEMAS: dict[str, dict[str, Any]] = {
    "dtype": {"anyOf": [{"enum": list(DTYPES)}, _spelled(*_PRECISIONS, form=r"{0}(\+{0})?")]},
    "autocast": {"anyOf": [{"enum": [*AUTOCAST, False, None]}, _spelled(*_OFF, *_HALVES)]},
    "device": {"anyOf": [{"enum": list(DEVICES)}, _spelled(*DEVICES, *_OTHER_DEVICES)]},
    "world_size": WHOLE_NUMBER,
    "products": {"anyOf": [{"enum": list(PRODUCTS)}, _spelled(*PRODUCTS)]},
    "engine": {"anyOf": [{"enum": list(ENGINES)}, _spelled(*ENGINES)]},
}
# Each axis's key in matrix.yaml and in `supports`.
PLURALS = {"dtype": "dtypes", "autocast": "autocast", "device": "devices", "world_size": "world_sizes"}


def effort(given: object) -> float:
    try:
        if 0 < (value := float(str(given))) < math.inf:
            return value
    except ValueError:
        pass
    raise ValueError(f"effort must be a number above 0, such as 0.1 or 10; got {given!r}")
