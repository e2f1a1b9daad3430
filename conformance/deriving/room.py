"""What an example's indices, offsets and lengths demand of its sizes."""

import itertools
from collections import Counter
from collections.abc import Collection, Iterator

from conformance.deriving.integers import Span
from conformance.deriving.operands import Operands
from conformance.deriving.relations import is_within
from conformance.spec.room import Bound, Room

_ROUNDING = 0.8  # of the room that is to spare, since each length is rounded by itself


def room_of(operands: Operands, chosen: Collection[str]) -> Room:
    """The `chosen` sizes are the user's to choose."""
    bounds = []
    for need, give, spare in _demands(operands):
        if need != give and not any(name in chosen for name in need + give):
            bounds.append(Bound([*(need - give).elements()], [*(give - need).elements()], spare))
    return Room({name: each.length for name, each in operands.dimensions.items()}, bounds)


def _demands(operands: Operands) -> Iterator[tuple[Counter[str], Counter[str], float]]:
    def sizes_of(span: Span) -> Counter[str]:
        axes = [(span[0], dim) for dim in range(*span[1:])]
        return Counter(name for name, each in operands.dimensions.items() for axis in axes if axis in each.axes)

    # Each tensor's lengths grow with some sizes, and shrink with others.
    scales = {
        name: (Counter(size for size in each.growth), Counter[str]())
        for name, each in operands.lengths.items()
        if isinstance(name, str)
    }
    spans = operands.spans_in(operands.given)
    for name, offsets in ((name, each) for name, each in operands.offsets.items() if each.cuts):
        total, segments = scales[name] = sizes_of(offsets.cuts[0]), sizes_of((name, 0, 1))
        yield segments, total, max(1, spans[name].sum().item() / len(spans[name]))
    for one, other in itertools.permutations(scales, 2):
        if is_within(spans[one], spans[other]) and (used := spans[one] > 0).any():
            spare = max(1, _ROUNDING * (spans[other][used] / spans[one][used]).min().item())
            yield scales[one][0] + scales[other][1], scales[other][0] + scales[one][1], spare
    for name, indices in operands.indices.items():
        shape = operands.shapes[name]
        if name not in operands.lengths and indices.is_bounded and (indices.is_distinct or indices.has_distinct_rows):
            first = 0 if indices.is_distinct else len(shape) - 1
            for span in indices.into:
                spare = operands.shapes[span[0]][span[1] : span[2]].numel() / shape[first:].numel()
                yield sizes_of((name, first, len(shape))), sizes_of(span), spare
