"""What Triton's autotuner and its interpreter do during one call of a kernel."""

import contextlib
import copy
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from math import prod
from typing import Any

import numpy

from conformance.oracle.runs import CannotJudgeError

INTERPRETED_EFFORT = 0.02
_PROGRAMS_PER_EFFORT = 1600  # in one launch; each takes the interpreter milliseconds
_UNFIT = ("OutOfResources", "CompileTimeAssertionFailure", "PTXASError")  # the autotuner passes over these too


class TooManyProgramsError(CannotJudgeError):
    pass


@dataclass
class Launches:
    """Each autotuned kernel runs with the configuration of that number, so that no verdict depends on a timing."""

    number: int = 0
    most_programs: float = float("inf")
    tunes: bool = False  # as on the first call at a size, where trial runs come before the real one
    programs: int = 0  # in the largest launch under the interpreter
    choices: int = 0  # the most configurations that a kernel had
    chosen: dict[str, str] = field(default_factory=dict)  # by kernel

    @contextlib.contextmanager
    def watched(self) -> Iterator[None]:
        tuning, interpreting = (sys.modules.get(f"triton.runtime.{name}") for name in ("autotuner", "interpreter"))
        with contextlib.ExitStack() as undo:
            if tuning:
                undo.callback(setattr, tuning.Autotuner, "run", run := tuning.Autotuner.run)
                tuning.Autotuner.run = lambda tuner, *args, **kwargs: self._run_tuned(run, tuner, args, kwargs)
            if interpreting:
                undo.enter_context(numpy.errstate(all="ignore"))  # a GPU does not warn of NaN either
                builder = interpreting.InterpreterBuilder
                undo.callback(setattr, builder, "set_grid_dim", set_grid := builder.set_grid_dim)
                builder.set_grid_dim = lambda own, *grid: set_grid(own, *self._counted(grid))
            yield

    def __str__(self) -> str:
        return " and ".join(f"{kernel} at {{{config}}}" for kernel, config in self.chosen.items())

    def _counted(self, grid: tuple[int, ...]) -> tuple[int, ...]:
        self.programs = max(self.programs, prod(grid))
        if self.programs > self.most_programs:
            raise TooManyProgramsError("it launches too many programs for Triton's interpreter; raise effort")
        return grid

    def _run_tuned(self, run: Any, tuner: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if len(every := tuner.configs) < 2:
            return run(tuner, *args, **kwargs)
        tuner.nargs = dict(zip(tuner.arg_names, args, strict=False))
        configs = list(tuner.prune_configs(kwargs))
        self.choices, start = max(self.choices, len(configs)), self.number % len(configs)
        for config in (in_turn := configs[start:] + configs[:start]):
            tuner.configs, settings = [config], config.all_kwargs().items()
            self.chosen[tuner.base_fn.__name__] = ", ".join(f"{name}: {value}" for name, value in settings)
            try:
                return run(_yet_to_tune(tuner) if self.tunes else tuner, *args, **kwargs)
            except Exception as error:
                if config is in_turn[-1] or type(error).__name__ not in _UNFIT:
                    raise
            finally:
                tuner.configs = every
        return None


def _yet_to_tune(tuner: Any) -> Any:
    """A copy that makes two trial runs of its configuration, with its own resets around them, and times nothing."""
    fresh, (tuner.best_config,) = copy.copy(tuner), tuner.configs
    fresh.configs, fresh.cache, fresh.cache_results = tuner.configs * 2, {}, False
    fresh.prune_configs, fresh.do_bench = lambda _: fresh.configs, lambda trial, **_: trial()
    return fresh


def most_programs(on_the_example: int, effort: float) -> float:
    return max(_PROGRAMS_PER_EFFORT * effort, 2 * on_the_example)
