"""The ways in which an op's first input can be changed. An input is one level of each of some factors."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from conformance.spec.room import Room
from conformance.spec.severity import Severity

SEARCH = "search"  # the name that leaves all of it out
EARLIER = "earlier"  # the factor for a call before the one that is judged
VARIED = "varied"  # the level that gives a constant tensor ordinary values
INVENTED = ".invented"  # it ends the setting that gives a tensor for an argument which is None
VOCABULARY = "a vocabulary"  # a class of lengths
UNDAMPED = "undamped"  # a level that only a decay has
Kind = Literal[
    "size", "option", "values", "integers", "gradient", "upstream", "layout", "mode", "memory", "dtype", "profile",
    "invented",
]  # fmt: skip

# Kernels choose their paths by such classes of lengths. Each time, the search takes another member of the class.
LENGTH_CLASSES = {
    "one": (1,),
    "a few": (2, 3),
    "short": (5, 7, 12, 13, 17, 20),
    "a tile": (8, 16, 32),
    "under a block": (31, 63, 127, 255),
    "over a block": (33, 65, 129, 257, 513),
    "a block": (64, 128, 256, 512),
    "aligned": (24, 40, 48, 72, 80, 96, 160, 192, 320, 384, 768),
    "long and aligned": (1024, 2048, 4096, 5120, 8192, 14336),
    "long and ragged": (1031, 2049, 4099, 8195),
    VOCABULARY: (32000, 50257),  # in the two largest blocks that hold a whole row
    "past 16 bits": (66001, 66048),
}
LONGEST = max(map(max, LENGTH_CLASSES.values()))
_BLOCK = 128


@dataclass(frozen=True)
class Level:
    factor: str
    name: str
    words: str = field(compare=False)  # as in "it fails when ..."
    settings: Mapping[str, Any] = field(compare=False)  # of the profile
    group: str = field(default="", compare=False)  # levels of one group stand in for each other in a pair
    severity: Severity = field(default="everyday", compare=False)
    like: Sequence[str] = field(default=(), compare=False)  # the profiles and checks that it is skipped with
    cost: float = field(default=1.0, compare=False)  # it multiplies the reference's work
    is_of_the_call: bool = field(default=False, compare=False)  # it changes no expected result
    is_a_guess: bool = field(default=False, compare=False)  # a kernel may break on it, but not give wrong values
    repeats_values: bool = field(default=False, compare=False)

    def __str__(self) -> str:
        return f"{self.factor}={self.name}"


@dataclass(frozen=True)
class Factor:
    """Its levels are those other than the first input's own."""

    name: str
    kind: Kind
    levels: Sequence[Level]
    is_asked_for: bool = False  # each of them must run


Found = Iterator[Factor | tuple[str, str]]  # or the name of what is held still, and why


@dataclass(frozen=True)
class Space:
    factors: Sequence[Factor] = ()
    untried: Mapping[str, str] = field(default_factory=dict)  # what it does not vary, and why
    base: Mapping[str, Any] = field(default_factory=dict)  # the settings that all its inputs start from
    base_words: str = "its values are drawn again"  # for a failure that needs no level
    # For a size that counts blocks: the length of its first axis, from its own.
    true_lengths: Mapping[str, Callable[[int], int]] = field(default_factory=dict)
    rows: Sequence[str] = ()  # the sizes that count the first tensor's rows, where they are known
    work: Any = None  # the model of what they cost, if one has been made
    room: Room = field(default_factory=Room)


@dataclass(frozen=True)
class When:
    """What a failure needs."""

    input: str  # its name
    words: Sequence[str]
    severity: Severity
    tensors: Collection[str | None] = ()  # those that are wrong on it


def size_level(size: str, length: int, usual: int, group: str = "") -> Level:
    severity: Severity = "at_scale" if length >= max(_BLOCK, 2 * usual) else "everyday"
    return Level(size, str(length), f"{size} is {length:,}", {size: length}, group, severity)


def size_factor(size: str, usual: int, shortest: int = 1, longest: int = LONGEST) -> Factor:
    lengths = ((length, group) for group, members in LENGTH_CLASSES.items() for length in members)
    fitting = ((length, group) for length, group in lengths if shortest <= length <= longest and length != usual)
    return Factor(size, "size", [size_level(size, length, usual, group) for length, group in fitting])


def bundled(names: Iterable[str], most: int = 8) -> Iterator[tuple[str, Sequence[str]]]:
    """Each with its label. Where there are many tensors, several are varied as one."""
    names = list(names)
    for start in range(min(len(names), most)):
        first, *others = names[start::most]
        yield first + f" (and {len(others)} more)" * bool(others), [first, *others]


def spelled(levels: Iterable[Level]) -> str:
    """The name of an input, from which it can be made again."""
    return ",".join(sorted(map(str, levels))) or SEARCH


def lengths_in(name: str) -> dict[str, int]:
    """The whole numbers in an input's name, by factor."""
    parts = (part.partition("=") for part in name.split(","))
    return {factor: int(level) for factor, _, level in parts if level.isdigit()}


def is_searched(profile: str) -> bool:
    return profile == SEARCH or "=" in profile
