"""Which trainings there are."""

from collections.abc import Sequence
from dataclasses import dataclass

MODELS = ("gpt", "transducer")
DEFAULT_STEPS = 300
SEEDS = 8  # of fp32, whose spread is the yardstick
_LAYOUTS = ((1, 1), (1, 4), (2, 1))  # ranks, and micro-batches in each step


@dataclass(frozen=True)
class TrainingRecipe:
    description: str
    autocast: str | None = None
    weights: str = "fp32"
    master: bool = False  # fp32 master weights, and fp32 norms
    unscales: bool = True  # before it clips
    known: str | None = None  # why it may fall behind

    @property
    def planted(self) -> bool:
        return not self.unscales


TRAINING_RECIPES = {
    "fp32": TrainingRecipe("everything in fp32"),
    "autocast-bf16": TrainingRecipe("bf16 autocast", autocast="bf16"),
    "autocast-fp16": TrainingRecipe("fp16 autocast with GradScaler", autocast="fp16"),
    "bf16-master": TrainingRecipe("bf16 weights, with fp32 master weights and norms", weights="bf16", master=True),
    "bf16": TrainingRecipe(
        "everything in bf16, the optimiser too",
        weights="bf16",
        known="An update below half of a weight's spacing in bf16 is lost.",
    ),
    "no-unscale": TrainingRecipe(
        "a planted fault: autocast-fp16 that clips without unscaling", autocast="fp16", unscales=False
    ),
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


def contenders(model: str, recipes: Sequence[str], steps: int, seed: int) -> list[Training]:
    return [
        Training(model, name, steps, seed, *layout)
        for layout in _LAYOUTS
        for name in recipes
        if layout == _LAYOUTS[0] or not TRAINING_RECIPES[name].planted
    ]
