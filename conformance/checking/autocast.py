"""Showing that autocast makes no difference to a cell, so that it need not be judged again."""

import contextlib
from dataclasses import replace
from typing import Any

from conformance.checking.link import LocalLink
from conformance.checking.observation import Caller
from conformance.checking.pilot import Counted
from conformance.checking.task import Task
from conformance.checking.variant import Variant
from conformance.devices.base import Device
from conformance.oracle.marks import may_be_rounded
from conformance.oracle.problem import Problem
from conformance.oracle.reference import outlines_of


def changes_nothing(kernel: Any, task: Task, device: Device) -> bool:
    """On each light profile, the kernel is allowed the same, does as much work, and gives the same bits.

    Autocast goes by operators and dtypes, and those profiles have all of the op's options.
    """
    op, config, caller = task.op, task.config, Caller(kernel, device, LocalLink(), task.config.remedy, task.surround)
    without = replace(task, config=replace(config, precision=replace(config.precision, autocast=None)))

    def allowed(problem: Problem) -> object:
        rounded = [may_be_rounded(problem, name) for name in problem.operands]
        return problem.allowance.working, problem.allowance.policy == "fp32", rounded

    def is_the_same(problems: list[Problem]) -> bool:
        if allowed(problems[0]) != allowed(problems[1]):
            return False
        outlines, seen, work = outlines_of(problems[0]), [], set()
        for problem in problems:
            device.seed(problem.seed)
            seen.append(caller.observe(problem, outlines, Variant()))
            caller.observe(problem, {}, counted := Counted())
            work.add(counted.counting.elements)
        return all(each.complete for each in seen) and seen[0].repeats(seen[1]) and len(work) == 1

    light = (each for each in config.limits.profiles_of(op) if op.is_light(config.limits.fit(op, each)))
    with contextlib.suppress(Exception):  # the cell's own run will show what is wrong
        return all(is_the_same([each.problem(profile, device.kind) for each in (task, without)]) for profile in light)
    return False
