"""The places in a module's own code that give a half result, and those among them that carry a loop's state."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from types import FrameType
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from conformance.auditing.callers import calling_frame, custom_forwards, custom_function, is_the_suites
from conformance.auditing.casting import HALVES
from conformance.auditing.seeding import call_repeatably
from conformance.auditing.watch import Arguments, floats_in, name_of
from conformance.results.audit import Culprit
from conformance.results.privacy import anonymous
from conformance.torch_compat import storage_id, tree_map_only, under_vmap

# A plain sum of so many terms costs four times the floor. A residual stream seldom has as many.
MANY_STEPS = 64
_CASTS = {"to", "type", "type_as", "half", "bfloat16"}
_KEEPS_STATISTICS = {"batch_norm", "instance_norm"}


@dataclass(frozen=True)
class Site:
    """One torch function on one line, or the backward of an autograd Function that is applied there."""

    function: Any
    caller: str
    file: str | None  # None in the suite's own code
    line: int

    @classmethod
    def at(cls, frame: FrameType, function: Any) -> "Site":
        code = frame.f_code
        caller = getattr(code, "co_qualname", code.co_name)  # Python 3.10 lacks the first
        return cls(function, caller, None if is_the_suites(frame) else code.co_filename, frame.f_lineno)

    @property
    def is_backward(self) -> bool:
        return isinstance(self.function, type)

    def as_culprit(self) -> Culprit:
        return Culprit(
            function=f"{self.function.__name__}.backward" if self.is_backward else name_of(self.function),
            caller=self.caller if self.file else None,
            location=anonymous(f"{self.file}:{self.line}") if self.file else None,
        )


class Trace:
    """Give `note` to a replay in the recipe."""

    def __init__(self, *, with_children: bool) -> None:
        self.with_children = with_children
        self.sites: dict[Site, torch.dtype] = {}  # in the order of their first call
        self.writers: set[Site] = set()  # they work in place
        self.backwards: dict[Site, Site] = {}  # for each site inside an autograd Function, its backward
        # For each storage: how often each site has rounded its value, along the longest path to it.
        self._roundings: WeakKeyDictionary[torch.UntypedStorage, dict[Site, int]] = WeakKeyDictionary()
        self._forwards = custom_forwards()
        self._longest: dict[Site, int] = {}
        self._uses: Counter[tuple[Site, object, int]] = Counter()  # of each half tensor that has a gradient

    @property
    def widenable(self) -> tuple[Site, ...]:
        """A call that changes an operand cannot be given a wider copy of it."""
        plain = (site for site in self.sites if site not in self.writers and not site.is_backward)
        return tuple(site for site in plain if site.function.__name__ not in _KEEPS_STATISTICS)

    @property
    def reusing(self) -> list[Site]:
        """Those that use one half tensor again and again, so that autograd sums its gradient in half."""
        return list(dict.fromkeys(site for (site, *_), uses in self._uses.items() if uses >= MANY_STEPS))

    @cached_property
    def carried(self) -> dict[Site, int]:
        """The sites that round what they rounded before, again and again, with how often."""
        return {site: steps for site, steps in self._longest.items() if steps >= MANY_STEPS}

    def note(self, function: Any, arguments: Arguments, call: Callable[[], Any]) -> Any:
        operands, result = _plain(arguments), call()
        written = _plain(result) if result is not None else operands[:1] * _works_in_place(function)
        if not written:
            return result
        counts: dict[Site, int] = {}
        for earlier in (self._roundings.get(each.untyped_storage(), {}) for each in operands):
            counts |= {site: steps for site, steps in earlier.items() if steps > counts.get(site, 0)}
        name, first = getattr(function, "__name__", ""), written[0]
        is_alias = storage_id(first) in map(storage_id, operands)
        writes = is_alias and _works_in_place(function)
        site, halves = Site.at(frame := calling_frame(), function), [it for it in operands if it.dtype in HALVES]
        if halves and (custom := custom_function(frame, self._forwards)):
            self.backwards[site] = Site.at(custom[1], custom[0])
            self.sites.setdefault(self.backwards[site], halves[0].dtype)
        self._uses.update(
            (site, each.grad_fn or id(each), each.output_nr) for each in halves if each.requires_grad and not is_alias
        )
        # A cast that changes nothing now would undo the fp32 of a site before it.
        if first.dtype in HALVES and (writes or not is_alias or name in _CASTS):
            self.sites.setdefault(site, first.dtype)
            if writes:
                self.writers.add(site)
            counts[site] = counts.get(site, 0) + (writes or not is_alias)
            self._longest[site] = max(counts[site], self._longest.get(site, 0))
        self._roundings.update({each.untyped_storage(): counts for each in written})
        return result

    def round_carried(self, function: Any, arguments: Arguments, call: Callable[[], Any]) -> Any:
        """For an exact replay, which then stores the state in half and computes all else in fp32.

        The state must really be a half tensor, since autograd then sums its gradient in half too.
        """
        widens = any(each.dtype in HALVES for each in floats_in(arguments)) and not _works_in_place(function)
        result = call_repeatably(function, *_cast(arguments, torch.float32)) if widens else call()
        if function not in self._carrying or (site := Site.at(calling_frame(), function)) not in self.carried:
            return result
        if site not in self.writers:
            return _cast(result, self.sites[site])
        target = floats_in(arguments)[0]
        target.copy_(target.to(self.sites[site], copy=True))
        return result

    @cached_property
    def _carrying(self) -> list[Any]:
        return [site.function for site in self.carried]


def _works_in_place(function: Any) -> bool:
    name = getattr(function, "__name__", "")
    return name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))


def _cast(values: Any, dtype: torch.dtype) -> Any:
    return tree_map_only(Tensor, lambda each: each.to(dtype) if each.is_floating_point() else each, values)


def _plain(values: object) -> list[Tensor]:
    """Those with a storage."""
    return [] if under_vmap() else [each for each in floats_in(values) if each.layout == torch.strided]
