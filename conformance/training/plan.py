"""Which trainings there are."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from conformance.spec.precision import NAMED, Precision

MODELS = ("gpt", "transducer")
DEFAULT_STEPS = 300
SEEDS = 8  # of fp32, whose spread is the yardstick
_LAYOUTS = ((1, 1), (1, 4), (2, 1))  # ranks, and micro-batches in each step


@dataclass(frozen=True)
class Recipe:
    """A precision, and how the optimiser's step is taken in it."""

    description: str
    precision: Precision
    unscales: bool = True  # before it clips
    known: str | None = None  # why it may fall behind

    @property
    def planted(self) -> bool:
        return not self.unscales


_MASTER = replace(NAMED["bf16-fp32-norms"], master_weights=True)
_LOST = "An update below half of a weight's spacing in bf16 is lost."
TRAINING_RECIPES = {
    "fp32": Recipe("everything in fp32", NAMED["fp32"]),
    "autocast-bf16": Recipe("bf16 autocast", NAMED["autocast-bf16"]),
    "autocast-fp16": Recipe("fp16 autocast with GradScaler", NAMED["autocast-fp16"]),
    "bf16-master": Recipe("bf16 weights, with fp32 master weights and norms", _MASTER),
    "bf16": Recipe("everything in bf16, the optimiser too", NAMED["bf16"], known=_LOST),
    "no-unscale": Recipe("a planted fault: autocast-fp16 that clips without unscaling", NAMED["autocast-fp16"], False),
}


@dataclass(frozen=True)
class Training:
    """Every layout sees the same batches, so one yardstick serves them all."""

    model: str
    recipe: str
    steps: int
    seed: int
    world_size: int = 1
    accumulation: int = 1


@dataclass(frozen=True)
class Trained:
    curve: list[tuple[int, float | None]]
    lost_updates: float
    skipped_steps: int
    notes: list[str]


def yardstick(model: str, steps: int, seed: int) -> list[Training]:
    return [Training(model, "fp32", steps, seed + offset) for offset in range(SEEDS)]


def trainings_to_judge(model: str, recipes: Sequence[str], steps: int, seed: int) -> list[Training]:
    return [
        Training(model, name, steps, seed, *layout)
        for layout in _LAYOUTS
        for name in recipes
        if layout == _LAYOUTS[0] or not TRAINING_RECIPES[name].planted
    ]
