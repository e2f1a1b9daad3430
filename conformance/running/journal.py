"""The finished cells of a run, each with what its verdict rests on: what `--resume` reads."""

import contextlib
import functools
import importlib
import json
import sys
from collections.abc import Sequence
from pathlib import Path

from conformance.errors import WriteError
from conformance.matrix.known_issues import mark_known
from conformance.results.files import cell_line, write_atomically
from conformance.results.model import CellResult
from conformance.running.plan import Plan
from conformance.running.provenance import digest
from conformance.running.watcher import answer, subject

_MOST_CAUSES = 3


class Journal:
    """One JSON object per line, so that a kill can spoil only the last."""

    def __init__(self, plan: Plan, out: Path) -> None:
        self._plan, self._out, self._path = plan, out, out / ".journal"
        self._conditions = {
            "the matrix": digest(plan.matrix_digest, plan.settings.engines),
            "the seed": plan.settings.seed,
            "--quick": plan.settings.quick,
            "--effort": plan.settings.effort,
            "--no-advice": plan.settings.advise,
            # The workers' notes hold whole paths, which in a copy of the project would be the original's.
            "the project's folder": [str(plan.folder.resolve()), str(Path.cwd())],
            "Python's search path": sys.path[1:],  # the first entry only tells how the command was started
            **plan.installation,
            **{f"environment.{key}": value for key, value in plan.environment if key != "packages"},
        }
        self._listed: set[str] = set()
        self._standing: list[CellResult] = []  # also those that this run's filters leave out

    def reusable(self) -> tuple[list[CellResult], list[str]]:
        """The results that still stand, and why others do not."""
        entries = []
        with contextlib.suppress(OSError, ValueError), self._path.open("rb") as file:
            for line in file:
                entries.append(json.loads(line))
        if not entries:
            return [], [f"there is no earlier run in {self._out}"]
        then, now = entries[0], self._conditions
        if changed := [name for name in now | then if then.get(name) != now.get(name)]:
            return [], _causes(changed)
        importlib.invalidate_caches()
        lists = {entry["list"]: entry["answers"] for entry in entries if "answers" in entry}
        ask = functools.cache(answer)
        edited = {
            key: [subject(each) for each, was in asked.items() if ask(each) != was] for key, asked in lists.items()
        }
        wanted = {cell.id for cell in self._plan.cells if cell not in self._plan.settled}
        for entry in (entry for entry in entries if "cell" in entry and not edited[entry["list"]]):
            result = CellResult.model_validate(entry["cell"] | {"sources": lists[entry["list"]]})
            if result.repro is None or (self._out / result.repro).exists():
                mark_known(result, self._plan.known_issues)
                self._standing.append(result)
        changed = list(dict.fromkeys(names[0] for names in edited.values() if names))
        return [result for result in self._standing if result.id in wanted], _causes(changed)

    def start(self) -> None:
        write_atomically(self._path, json.dumps(self._conditions) + "\n" + "".join(map(self._lines, self._standing)))

    def add(self, result: CellResult) -> None:
        # A worker that died or hung never said what it had loaded.
        if result.sources:
            try:
                with self._path.open("a") as file:
                    file.write(self._lines(result))
            except OSError as error:
                raise WriteError(f"cannot write {self._path}: {error.strerror}") from None

    def _lines(self, result: CellResult) -> str:
        key = digest(result.sources)
        answers = "" if key in self._listed else json.dumps({"list": key, "answers": result.sources}) + "\n"
        self._listed.add(key)
        return f'{answers}{{"list": "{key}", "cell": {cell_line(result)}}}\n'


def _causes(changed: Sequence[str]) -> list[str]:
    more = [f"and {len(changed) - _MOST_CAUSES:,} more"] if changed[_MOST_CAUSES:] else []
    return [*(f"{name} has changed" for name in changed[:_MOST_CAUSES]), *more]
