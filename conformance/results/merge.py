"""Joining several results files."""

from collections.abc import Mapping

from conformance.errors import UsageError
from conformance.results.model import CellResult, Results


def merge(files: Mapping[str, Results]) -> list[Results]:
    """One Results for each environment, suite version and seed among `files`."""
    groups: dict[str, dict[str, Results]] = {}
    for name, results in files.items():
        key = results.model_dump_json(include={"suite_version", "seed", "environment"})
        groups.setdefault(key, {})[name] = results
    return [_join(group) for group in groups.values()]


def _join(files: Mapping[str, Results]) -> Results:
    cells: dict[str, tuple[str, CellResult]] = {}
    for name, results in files.items():
        for cell in results.cells:
            earlier_name, earlier = cells.setdefault(cell.id, (name, cell))
            if earlier.status == "not_run":
                cells[cell.id] = name, cell
            elif cell.status not in (earlier.status, "not_run"):
                raise UsageError(
                    f"{cell.id} is {earlier.status} in {earlier_name} and {cell.status} in {name}, "
                    "with the same environment and seed; report them separately"
                )
    complete = all(results.complete for results in files.values())
    first = next(iter(files.values()))
    return first.model_copy(update={"complete": complete, "cells": [cell for _, cell in cells.values()]})
