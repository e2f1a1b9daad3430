"""The ways of running a model in mixed precision, by name."""

from dataclasses import dataclass

from conformance.errors import one_of

DEFAULT_RECIPE = "autocast-bf16"
DEFAULT_BUDGET = 0.05


@dataclass(frozen=True)
class Recipe:
    name: str
    weights: str = "fp32"
    autocast: str | None = None
    fp32_norms: bool = False

    @property
    def working(self) -> str:
        return self.autocast or self.weights


_HALVES = ("fp16", "bf16")
RECIPES = {
    recipe.name: recipe
    for recipe in (
        Recipe("fp32"),
        *(Recipe(f"autocast-{half}", autocast=half) for half in _HALVES),
        *(Recipe(half, weights=half) for half in _HALVES),
        *(Recipe(f"{half}-fp32-norms", weights=half, fp32_norms=True) for half in _HALVES),
    )
}


def recipe_named(name: object) -> Recipe:
    return RECIPES[one_of("recipe", RECIPES, name)]
