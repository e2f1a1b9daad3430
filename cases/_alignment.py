"""What the losses over ragged sequences share. Their operands are scores, targets, and the lengths of each."""

import torch
from torch import Tensor

from conformance import Profile, Trial

IMPOSSIBLE = -1e30  # finite, since the gradient of logaddexp(-inf, -inf) is NaN


def blank_index(p: Profile) -> int:
    """Never negative: few libraries count from the end."""
    return int(p.blank % p.classes)


def random_labels(p: Profile) -> Tensor:
    return (blank_index(p) + torch.randint(1, p.classes, (p.batch, p.labels))) % int(p.classes)


def lengths(batch: int, longest: int, shortest: int | None) -> Tensor:
    """Evenly spread from `longest` to `shortest`, in random order; without a `shortest`, all full."""
    spread = torch.linspace(longest, longest if shortest is None else min(shortest, longest), batch)
    return spread.long()[torch.randperm(batch)]


def padding_problems(trial: Trial, padding: Tensor) -> list[str] | None:
    """`padding` marks the scores that lie beyond their sequence's lengths."""
    (name, scores), (_, targets), _, (_, target_lengths) = trial.first.inputs.items()
    if trial.profile.fewest_frames is None:
        return None
    problems, padding = [], padding.expand_as(scores)
    leaked = trial.first.gradients.get(name, torch.zeros_like(scores))[padding]
    if leaked.count_nonzero():
        problems.append(f"{name}.grad reaches {leaked.abs().max():.3g} in the padding, expected 0")
    beyond = torch.arange(targets.shape[1]) >= target_lengths[:, None]
    garbage = {name: torch.where(padding, -20 * torch.rand_like(scores), scores), "targets": targets * ~beyond}
    before, after = trial.first.outputs["output"].double(), trial.run(**garbage).outputs["output"].double()
    if not torch.allclose(before, after, rtol=max(1e-5, 2 * torch.finfo(scores.dtype).eps), atol=1e-5, equal_nan=True):
        problems.append(f"other values in the padding move the loss by {(after - before).abs().max():.3g}, expected 0")
    return problems


def check_bad_lengths(trial: Trial) -> list[str] | None:
    """Swapped lengths, and lengths that exceed the tensor, raise."""
    p = trial.profile
    if not p.rerun or p.fewest_frames is not None:
        return None
    _, _, (frames_name, frames), (labels_name, labels) = trial.first.inputs.items()
    first = torch.arange(p.batch) == 0
    impossible = {
        f"{frames_name} longer than the tensor": {frames_name: frames + first},
        f"{labels_name} longer than the tensor": {labels_name: torch.where(first, p.labels + 1, labels)},
    }
    if p.frames > p.labels:
        impossible["the two lengths swapped"] = {frames_name: labels, labels_name: frames}
    return [
        f"it accepts {what}; expected an error"
        for what, operands in impossible.items()
        if not trial.refuses(**operands)
    ]
