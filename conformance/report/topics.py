"""What ties the parts of the page to the cells that they are true of. A part shows while one of its cells does."""

from collections import defaultdict
from collections.abc import Iterable

from conformance.report.recipes import recipes_of
from conformance.report.table import Entry, Table
from conformance.results.model import CellResult


class Topics:
    """Error messages are m0, m1..., the parts p0, p1..., and a recipe has its name."""

    def __init__(self, table: Table) -> None:
        self._of: dict[Entry, list[str]] = defaultdict(list)
        self._parts: dict[object, str] = {}
        self.texts: dict[str, str] = {}  # what the search reads
        self.recipes: dict[str, set[tuple[str, str]]] = defaultdict(set)  # the columns of each
        messages: dict[str, str] = {}
        for entry in table.entries:
            for message in _error_messages(entry.cell):
                self._of[entry].append(messages.setdefault(message, f"m{len(messages)}"))
            for recipe in recipes_of(entry.cell, table.ops.get(entry.cell.op)):
                self._of[entry].append(recipe)
                self.recipes[recipe].add((entry.cell.dtype, entry.cell.autocast))
        self.texts |= {topic: message for message, topic in messages.items()}

    def part(self, entries: Iterable[Entry], text: str = "") -> str:
        """Call it before the grid is drawn."""
        if (key := (frozenset(entries), text)) not in self._parts:
            self._parts[key] = topic = f"p{len(self._parts)}"
            self.texts |= {topic: text} if text else {}
            for entry in key[0]:
                self._of[entry].append(topic)
        return self._parts[key]

    def of(self, entry: Entry) -> str:
        return " ".join(self._of[entry])


def _error_messages(cell: CellResult) -> list[str]:
    said = [failure.raised or failure.message for _, failure in cell.failures() if failure.fatal or failure.raised]
    refusals = filter(None, [cell.refusal, *(skip.refusal for skip in cell.skips)])
    return list(dict.fromkeys(map(str, [*said, *refusals])))
