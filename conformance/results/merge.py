"""Joining several results files."""

from collections.abc import Mapping
from itertools import combinations
from typing import Any

from conformance.errors import UsageError
from conformance.results.model import CellResult, Results


def merge(files: Mapping[str, Results]) -> list[Results]:
    """One Results for each environment, suite version and seed among `files`."""
    groups: dict[str, dict[str, Results]] = {}
    for name, results in files.items():
        groups.setdefault(repr(sorted(setting(results).items())), {})[name] = results
    for group in groups.values():
        _require_every_shard(group, files)
        _require_same_code(group)
    return [_join(group) for group in groups.values()]


def setting(results: Results) -> dict[str, Any]:
    """All that a verdict may depend on, apart from the kernel."""
    environment = results.environment.model_dump()
    packages = environment.pop("packages")
    profiles = {"profiles": "everyday only"} if results.partial else {}
    return {"suite version": results.suite_version, "seed": results.seed, **profiles, **packages, **environment}


def differences(one: Results, other: Results) -> list[str]:
    ones, others = setting(one), setting(other)
    return [
        f"{key}: {ones.get(key, 'absent')} against {others.get(key, 'absent')}"
        for key in ones | others
        if ones.get(key) != others.get(key)
    ]


def _require_every_shard(group: Mapping[str, Results], files: Mapping[str, Results]) -> None:
    for name, results in group.items():
        if (shard := results.shard) is None:
            continue
        fellows = [each.shard for each in group.values() if each.shard]
        present = {each.index for each in fellows if (each.count, each.matrix) == (shard.count, shard.matrix)}
        missing = next((index for index in range(1, shard.count + 1) if index not in present), None)
        if missing is None:
            continue
        for other_name, other in files.items():
            if other.shard and (other.shard.index, other.shard.count) == (missing, shard.count):
                cause = "; ".join(differences(results, other)) or "they ran different matrices or kernels"
                raise UsageError(f"the shards {name} and {other_name} conflict: {cause}")
        more = f", and {shard.count - len(present) - 1} more" if shard.count - len(present) > 1 else ""
        raise UsageError(f"shard {missing}/{shard.count} is missing{more}: {name} is shard {shard.index}/{shard.count}")


def _require_same_code(group: Mapping[str, Results]) -> None:
    shards = [(name, results.shard) for name, results in group.items() if results.shard]
    for (one_name, one), (other_name, other) in combinations(shards, 2):
        for owner in (owner for owner in one.code if owner in other.code and one.matrix == other.matrix):
            for name, digests in one.code[owner].items():
                # A name may be sought in several places, and not by every cell.
                ones, others = set(digests), set(other.code[owner].get(name, ()))
                if ones - others and others - ones:
                    cause = f"{name}, which the {owner} loads, differs between them"
                    raise UsageError(f"the shards {one_name} and {other_name} conflict: {cause}")


def _join(files: Mapping[str, Results]) -> Results:
    cells: dict[str, tuple[str, CellResult]] = {}
    for name, results in files.items():
        for cell in results.cells:
            earlier_name, earlier = cells.setdefault(cell.id, (name, cell))
            if earlier.status == "not_run":
                cells[cell.id] = name, cell
            elif _timed_twice(earlier, cell):
                raise UsageError(
                    f"{earlier_name} and {name} both time {cell.id}; report one, or compare them with gate"
                )
            elif _verdict(cell) == _verdict(earlier):
                cells[cell.id] = earlier_name, _with_both(earlier, cell)
            elif cell.status != "not_run":
                raise UsageError(
                    f"conflicting results: {cell.id} is {_verdict(earlier)} in {earlier_name} and {_verdict(cell)} in "
                    f"{name}, with the same environment and seed; report them separately"
                )
    trainings = (run for results in files.values() for run in results.training)
    training = {(run.model, run.recipe, run.steps, run.world_size, run.accumulation): run for run in trainings}
    joined = [cell for _, cell in cells.values()]
    if any(results.shard for results in files.values()):
        joined.sort(key=lambda cell: (cell.op, cell.kernel))
    return next(iter(files.values())).model_copy(
        update={
            "complete": all(results.complete for results in files.values()),
            "shard": None,
            "scripts": {path: code for results in files.values() for path, code in results.scripts.items()},
            "ops": {op: notes for results in files.values() for op, notes in results.ops.items()},
            "training": list(training.values()),
            "cells": joined,
        }
    )


def _timed_twice(earlier: CellResult, later: CellResult) -> bool:
    first = {(each.size, each.phase, each.threads): each for each in earlier.timings}
    return any(first.get((each.size, each.phase, each.threads), each) != each for each in later.timings)


def _with_both(earlier: CellResult, later: CellResult) -> CellResult:
    """`run` finds workarounds, and `bench` timings."""
    if not (earlier.timings or later.timings):
        return earlier
    timings = {(each.size, each.phase, each.threads): each for each in (*earlier.timings, *later.timings)}
    timed = {(size, phase) for size, phase, _ in timings}
    left_out = {(each.size, each.phase): each for each in (*earlier.not_timed, *later.not_timed)}
    not_timed = [each for place, each in left_out.items() if place not in timed]
    advised = earlier if earlier.repro or earlier.workaround else later
    return advised.model_copy(update={"timings": list(timings.values()), "not_timed": not_timed})


def _verdict(cell: CellResult) -> str:
    failed = sorted({name for name, _ in cell.failures()})
    return cell.status + (f" ({', '.join(failed)})" if failed else "")
