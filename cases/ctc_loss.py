"""torch.nn.functional.ctc_loss, or nn.CTCLoss, with padded targets.

Log-probabilities come from a log_softmax, whose backward removes any multiple of the probabilities from their
gradient. Libraries differ in that multiple, so both gradients are compared without it.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from conformance import DtypeRule, Op, Profile, Store, Trial

from ._alignment import IMPOSSIBLE, blank_index, check_bad_lengths, lengths, padding_problems, random_labels
from ._losses import LOSS_POLICY, reduce


def inputs(p: Profile) -> dict[str, Tensor]:
    frames, labels = lengths(p.batch, p.frames, p.fewest_frames), lengths(p.batch, p.labels, p.fewest_labels)
    return {
        "log_probs": (p.std * torch.randn(p.frames, p.batch, p.classes)).log_softmax(-1),
        "targets": random_labels(p),
        "input_lengths": frames,
        # Repeated labels need a blank between them; any more labels might not fit their frames.
        "target_lengths": labels if p.zero_infinity else labels.minimum((frames + 1) // 2),
    }


def reference(
    p: Profile, store: Store, log_probs: Tensor, targets: Tensor, input_lengths: Tensor, target_lengths: Tensor
) -> Tensor:
    renormalised = log_probs - log_probs.logsumexp(-1, keepdim=True)
    log_probs = store.fp32(log_probs.detach()) + store(renormalised - renormalised.detach())
    states = torch.full((len(targets), 2 * p.labels + 1), blank_index(p))
    states[:, 1::2] = targets
    no_skip = torch.where(states == pad(states, (2, 0), value=-1)[:, :-2], IMPOSSIBLE, 0)
    emitted = log_probs.gather(-1, states.expand(p.frames, -1, -1)).unbind()

    # alpha[t][b, s] is the log-probability of being in state s after frame t.
    alpha = [emitted[0] + torch.where(torch.arange(states.shape[1]) < 2, 0, IMPOSSIBLE)]
    for frame in emitted[1:]:
        shifted = pad(alpha[-1], (2, 0), value=IMPOSSIBLE)
        alpha.append(frame + alpha[-1].logaddexp(shifted[:, 1:-1]).logaddexp(shifted[:, :-2] + no_skip))

    each = torch.arange(len(targets))
    last = pad(torch.stack(alpha)[input_lengths - 1, each], (1, 0), value=IMPOSSIBLE)
    losses = -last[each, 2 * target_lengths].logaddexp(last[each, 2 * target_lengths + 1])
    losses = store.log_space(torch.where(losses > -IMPOSSIBLE / 2, 0, losses))
    return reduce(losses / target_lengths.clamp(min=1) if p.reduction == "mean" else losses, p.reduction)


def keywords(p: Profile) -> dict[str, Any]:
    return {"blank": blank_index(p), "reduction": p.reduction} | ({"zero_infinity": True} if p.zero_infinity else {})


def call_module(loss: Any, p: Profile, log_probs: Tensor, **rest: Tensor) -> Any:
    if log_probs.requires_grad:
        probs = log_probs.detach().double().softmax(-1)
        log_probs = log_probs.view_as(log_probs)  # so that the hook lasts for this call alone
        log_probs.register_hook(lambda g: g if g is None else (g - probs * g.double().sum(-1, True)).to(g.dtype))
    return loss(log_probs, *rest.values())


def check_padding(trial: Trial) -> list[str] | None:
    """Finite garbage in the padding does not move the loss, and gets a gradient of exactly zero."""
    frame = torch.arange(trial.profile.frames)[:, None, None]
    return padding_problems(trial, frame >= trial.first.inputs["input_lengths"][:, None])


OP = Op(
    stock="torch.nn.functional:ctc_loss",
    inputs=inputs,
    reference=reference,
    call_function=lambda kernel, p, **tensors: call_module(lambda *args: kernel(*args, **keywords(p)), p, **tensors),
    build_module=lambda kernel, p: kernel(**keywords(p)),
    call_module=call_module,
    checks={"padding": check_padding, "bad_lengths": check_bad_lengths},
    dtypes=DtypeRule(autocast=LOSS_POLICY, loss=True),
    sizes={"batch": 4, "frames": 16, "labels": 5, "classes": 6},
    options={"blank": 0, "reduction": "mean", "zero_infinity": False},
    data={"std": 1.0, "fewest_frames": None, "fewest_labels": None},
    everyday_data=["fewest_frames", "fewest_labels"],
    size_ranges={
        "batch": (2, 1031, {"reduction": "none"}),
        "labels": (2, 520, {"frames": 1060, "batch": 2}),  # the lattice is twice as wide, and needs the frames
        "frames": (4, 1031),
        "classes": (4, 33000),
    },
    bench_sizes={
        "small": {"batch": 4, "frames": 100, "labels": 20, "classes": 29},
        "typical": {"batch": 4, "frames": 400, "labels": 80, "classes": 29},
        "large": {"batch": 4, "frames": 500, "labels": 100, "classes": 1024},
    },
    profiles=[
        Profile("typical"),
        Profile("per_sample", reduction="none", rerun=True, finds="the upstream gradient read as a scalar"),
        Profile("blank_last", blank=-1, reduction="sum", finds="blank or the reduction ignored"),
        Profile("ragged", fewest_frames=8, fewest_labels=2, finds="padding leaking in, or the mean misweighted"),
        Profile("repeats", classes=3, reduction="none", finds="a repeated label merged"),
        Profile(
            "degenerate",
            frames=3,
            labels=2,
            fewest_frames=1,
            fewest_labels=0,
            finds="one frame, or an empty target, mishandled",
        ),
        Profile("infeasible", fewest_frames=2, zero_infinity=True, reduction="none", finds="zero_infinity ignored"),
        Profile("confident", std=10, reduction="none", finds="probabilities underflowing"),
        Profile("long", batch=2, frames=200, labels=30, classes=29, finds="the lattice kept in half precision"),
        Profile(
            "large_sum",
            batch=64,
            frames=48,
            labels=3,
            std=30,
            reduction="sum",
            finds="the sum over the batch overflowing fp16",
        ),
    ],
)
