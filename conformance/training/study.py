"""Running trainings in workers, and judging each against fp32's spread over seeds."""

import contextlib
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from statistics import fmean, stdev

from conformance.errors import UsageError
from conformance.isolation.group import Group, Site
from conformance.isolation.messages import Request
from conformance.results.model import TrainingResult
from conformance.results.privacy import anonymous
from conformance.running.capacity import cores
from conformance.running.jobs import group_plan
from conformance.training.plan import TRAINING_RECIPES, Trained, Training

DEVIATIONS = 4  # of fp32's final loss, that a recipe may end above its mean


def train_all(trainings: Sequence[Training], site: Site) -> Iterator[tuple[Training, Trained | str]]:
    """Each with its outcome, or with why it has none. Those with more ranks come later, and fewer at a time."""

    def one(training: Training) -> tuple[Training, Trained | str]:
        with contextlib.closing(Group(site, group_plan(world_size=training.world_size))) as group:
            outcome = group.request(Request("conformance.training.loop:train", (training,)), kernel_timeout=1)
        return training, anonymous(outcome.mishap.failure.message) if outcome.mishap else outcome.answer

    for size in sorted({training.world_size for training in trainings}):
        pool = ThreadPoolExecutor(max(1, min(8, cores()) // size))
        try:
            yield from pool.map(one, [training for training in trainings if training.world_size == size])
        finally:
            pool.shutdown(wait=False, cancel_futures=True)


def judge(training: Training, outcome: Trained | str, yardstick: Sequence[Trained | str]) -> TrainingResult:
    finals = [each.curve[-1][1] if isinstance(each, Trained) else None for each in yardstick]
    losses = [loss for loss in finals if loss is not None]
    if len(losses) < len(finals):
        cause = next((each for each in yardstick if isinstance(each, str)), "its loss is not finite")
        raise UsageError(f"{training.model} does not train in fp32 here, so nothing can be judged: {cause}")
    recipe, limit = TRAINING_RECIPES[training.recipe], fmean(losses) + DEVIATIONS * stdev(losses)
    trained = outcome if isinstance(outcome, Trained) else None
    final = trained.curve[-1][1] if trained else None
    passes = final is not None and final <= limit
    return TrainingResult(
        **asdict(training) | (asdict(trained) if trained else {"reason": outcome}),
        description=recipe.description,
        device="cpu",
        status="pass" if passes else "fail" if trained else "error",
        planted=recipe.planted,
        known=recipe.known if trained and not passes else None,
        final_loss=final,
        fp32_losses=losses,
        limit=round(limit, 4),
    )
