"""One training, on one rank."""

import contextlib
import copy
import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from conformance.spec.formats import FP16
from conformance.training.models import CLASSES, Transducer
from conformance.training.plan import TRAINING_RECIPES, Trained, Training

_BATCH, _HELD_OUT = 16, 512
_POINTS = 15  # of a curve
_PEAK_RATE, _ADAM_EPS, _LARGEST_NORM = 3e-3, 1e-6, 1.0


class Trainer:
    def __init__(self, training: Training) -> None:
        self.training, self.recipe = training, TRAINING_RECIPES[training.recipe]
        self.precision = self.recipe.precision
        torch.default_generator.manual_seed(training.seed)
        self.in_fp32 = CLASSES[training.model]()  # holds the master weights, or else a copy to be evaluated
        self.model = copy.deepcopy(self.in_fp32).to(self.precision.weights.dtype)
        for norm in (
            each for each in self.model.modules() if self.precision.fp32_norms and isinstance(each, nn.LayerNorm)
        ):
            vars(norm.float())["forward"] = functools.partial(_in_fp32, norm.forward)
        self.weights = list((self.in_fp32 if self.precision.master_weights else self.model).parameters())
        self.optimiser = torch.optim.Adam(self.weights, _PEAK_RATE, eps=_ADAM_EPS)
        self.scaler = torch.amp.GradScaler("cpu", enabled=self.precision.autocast == FP16)
        self.notes = self._avoid_known_issues()
        self.parallel = DistributedDataParallel(self.model) if training.world_size > 1 else None

    def step(self, number: int, batch: Sequence[Tensor]) -> bool:
        """Return whether it was taken, rather than skipped for an overflow."""
        for group in self.optimiser.param_groups:
            group["lr"] = _PEAK_RATE * _schedule(number / self.training.steps)
        self._accumulate(batch)
        if self.precision.master_weights:
            for master, working in zip(self.weights, self.model.parameters(), strict=True):
                master.grad = None if working.grad is None else working.grad.float()
        if self.recipe.unscales:
            self.scaler.unscale_(self.optimiser)
        nn.utils.clip_grad_norm_(self.weights, _LARGEST_NORM)
        scale = self.scaler.get_scale()
        self.scaler.step(self.optimiser)
        self.scaler.update()
        self.model.zero_grad()
        if self.precision.master_weights:
            self.model.load_state_dict(self.in_fp32.state_dict())
        return self.scaler.get_scale() >= scale

    def updates_lost_since(self, before: Sequence[Tensor]) -> tuple[int, int]:
        """How many weights Adam meant to move that have not moved, and how many it meant to move."""
        meant = [self.optimiser.state[weight]["exp_avg"] != 0 for weight in self.weights]
        lost = sum(
            int((expected & (now == was)).sum()) for expected, now, was in zip(meant, self.weights, before, strict=True)
        )
        return lost, sum(int(expected.sum()) for expected in meant)

    def evaluate(self, batch: Sequence[Tensor]) -> float | None:
        """In fp32, so that only the training is judged."""
        if not self.precision.master_weights:
            self.in_fp32.load_state_dict(self.model.state_dict())
        with torch.no_grad():
            loss = self.in_fp32(*batch).item()
        return round(loss, 4) if math.isfinite(loss) else None

    def _accumulate(self, batch: Sequence[Tensor]) -> None:
        ranks, parts = self.training.world_size, self.training.accumulation
        rank = torch.distributed.get_rank() if self.parallel else 0
        for part in range(parts):
            share = [each.chunk(ranks * parts)[rank * parts + part] for each in batch]
            with self.parallel.no_sync() if self.parallel and part < parts - 1 else contextlib.nullcontext():
                self.scaler.scale(self._loss(self.parallel or self.model, share) / parts).backward()

    def _loss(self, model: nn.Module, batch: Sequence[Tensor]) -> Any:
        with self.precision.autocasting("cpu"):
            return model(
                *(each.to(self.precision.inputs.dtype) if each.is_floating_point() else each for each in batch)
            )

    def _avoid_known_issues(self) -> list[str]:
        try:
            self._loss(self.model, self.model.batch(2, torch.Generator()))
        except RuntimeError as error:
            if not isinstance(self.model, Transducer) or "primitive descriptor" not in str(error):
                raise
            self.model.with_onednn = False
            return ["oneDNN is off for the LSTM, which otherwise raises under this autocast on this processor"]
        return []


def train(training: Training) -> Trained:
    trainer, data = Trainer(training), torch.Generator().manual_seed(training.seed + 1)
    held_out = trainer.model.batch(_HELD_OUT, torch.Generator().manual_seed(2**40))
    batches = zip(*(each.split(_BATCH) for each in trainer.model.batch(_BATCH * training.steps, data)), strict=True)
    curve, lost, meant, skipped = [(0, trainer.evaluate(held_out))], 0, 0, 0
    for number, batch in enumerate(batches, 1):
        watched = number % math.ceil(training.steps / _POINTS) == 0 or number == training.steps
        before = [weight.detach().clone() for weight in trainer.weights if watched]
        taken = trainer.step(number, batch)
        skipped += not taken
        if watched:
            curve.append((number, trainer.evaluate(held_out)))
            lost_now, meant_now = trainer.updates_lost_since(before) if taken else (0, 0)
            lost, meant = lost + lost_now, meant + meant_now
    return Trained(curve, round(lost / (meant or 1), 5), skipped, trainer.notes)


def _schedule(progress: float) -> float:
    """A short warm-up, then a cosine down to a tenth."""
    return min(progress / 0.05, 0.55 + 0.45 * math.cos(math.pi * progress))


def _in_fp32(forward: Any, x: Tensor) -> Any:
    return forward(x.float()).to(x.dtype)
