"""What an example's whole numbers and defaults say about its tensors."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from conformance.deriving.example import signature_of
from conformance.deriving.operands import LEAST_SIZE_AS_ARGUMENT, Operands
from conformance.deriving.options import shared_defaults
from conformance.deriving.trees import leaves


def may_be_lengths(operands: Operands) -> dict[str | int, int]:
    """Each integer operand and whole number that may be a length, with its largest value."""
    tensors = {n: t for n, t in operands.resizable.items() if operands.is_whole(n)}
    found: dict[str | int, int] = {name: int(each.max()) for name, each in tensors.items() if name in operands.indices}
    taken = {length for each in operands.resizable.values() for length in each.shape}
    return found | {
        each: each for each in whole_numbers(operands) if each >= LEAST_SIZE_AS_ARGUMENT and each not in taken
    }


def whole_numbers(operands: Operands) -> list[int]:
    return [each for each in leaves(dict(operands.example.arguments), "").values() if type(each) is int]


def bounds_of(operands: Operands) -> Iterator[tuple[str, tuple[Sequence[str], bool]]]:
    """The options, such as max_seqlen, that no length may pass."""
    longest = {name: int(each.max()) for name, each in operands.spans_in(operands.given).items()}
    for name, value in (
        (name, it) for name, it in operands.options.items() if type(it) is int and name in operands.example.arguments
    ):
        exact, below = ([n for n, most in longest.items() if holds(most, value)] for holds in (int.__eq__, int.__le__))
        is_a_length = any(value in shape for shape in operands.shapes.values())
        if (below and "max" in name.lower()) or (exact and "len" in name.lower() and not is_a_length):
            yield name, (exact or below, bool(exact))


def seeds(operands: Operands) -> list[str]:
    whole = [
        *(name for name, it in operands.options.items() if type(it) is int),
        *filter(operands.is_whole, operands.given),
    ]
    return [name for name in whole if "seed" in name.lower()]


def sentinels(operands: Operands) -> dict[str, int]:
    """The options that say which index is to be ignored."""
    whole = {name: value for name, value in operands.options.items() if type(value) is int}
    return {name: value for name, value in whole.items() if operands.indices and ("ignore" in name or "pad" in name)}


def kernel_defaults(operands: Operands) -> dict[str, Any]:
    """Of the arguments that the example leaves out."""
    given = operands.example.positional, operands.example.arguments
    return {} if operands.kernel is None else shared_defaults([operands.kernel], *given)


def differing_defaults(operands: Operands) -> list[str]:
    theirs = shared_defaults([operands.reference], operands.example.positional, operands.example.arguments)
    ours = kernel_defaults(operands).items()
    return [f"{n} is {it!r} and not {theirs[n]!r}" for n, it in ours if theirs.get(n, it) != it]


def least_count(operands: Operands, value: Any) -> int:
    """A number just above some indices may count what they choose from."""
    tops = [int(operands.given[name].max()) for name, each in operands.indices.items() if not each.is_bounded]
    return value if type(value) is int and any(top < value <= 2 * top + 2 for top in tops) else 0


def count_of(operands: Operands, name: str) -> str | None:
    """The option that says how many things those indices choose from, where no tensor's length does."""
    counts = [n for n, it in operands.options.items() if re.match("n_|num_|vocab", n.lower()) and type(it) is int]
    top = int(operands.given[name].max())
    fitting = (n for n in counts if top < operands.options[n] <= 2 * top + 2 and not operands.indices[name].is_bounded)
    return min(fitting, key=operands.options.__getitem__, default=None)


def optional_tensors(operands: Operands) -> list[str]:
    """The arguments that the example gives, and that are None by default."""
    defaults = [signature_of(each) for each in operands.callables]
    given = (name for name in operands.resizable if name in operands.example.arguments)
    return [name for name in given if all(name in each and each[name].default is None for each in defaults)]
