"""The transducer loss: torchaudio.functional.rnnt_loss, or torchaudio's RNNTLoss. `blank` is never negative."""

from typing import Any

import torch
from torch import Tensor

from conformance import DtypeRule, Op, Profile, Store, Trial

from ._alignment import IMPOSSIBLE, blank_index, check_bad_lengths, lengths, padding_problems, random_labels
from ._losses import LOSS_POLICY, reduce


def inputs(p: Profile) -> dict[str, Tensor]:
    return {
        "logits": p.mean + p.std * torch.randn(p.batch, p.frames, p.labels + 1, p.classes),
        "targets": random_labels(p).int(),
        "logit_lengths": lengths(p.batch, p.frames, p.fewest_frames).int(),
        "target_lengths": lengths(p.batch, p.labels, p.fewest_labels).int(),
    }


def reference(
    p: Profile, store: Store, logits: Tensor, targets: Tensor, logit_lengths: Tensor, target_lengths: Tensor
) -> Tensor:
    batch, frames, nodes, _ = logits.shape
    total = store.fp32(logits.logsumexp(-1))
    blank = logits[..., p.blank] - total
    labels = targets.long()[:, None, :, None].expand(-1, frames, -1, -1)
    emit = logits[:, :, :-1].gather(-1, labels)[..., 0] - total[:, :, :-1]

    # alpha[d][b, u] is the log-probability of reaching frame d - u with u labels emitted. A diagonal d depends
    # only on the one before it, so each is computed at once.
    u = torch.arange(nodes)
    t = (torch.arange(frames + nodes - 1)[:, None] - u).clamp(0, frames - 1)
    blanks, emits = blank[:, t, u].unbind(1), emit[:, t[:, :-1], u[:-1]].unbind(1)
    alpha = [torch.where(u == 0, 0, torch.full_like(blank[:, 0], IMPOSSIBLE))]
    for by_blank, by_label in zip(blanks[:-1], emits[:-1], strict=True):
        advanced = torch.nn.functional.pad(alpha[-1][:, :-1] + by_label, (1, 0), value=IMPOSSIBLE)
        alpha.append(torch.logaddexp(alpha[-1] + by_blank, advanced))

    each, last_t, last_u = torch.arange(batch), logit_lengths.long() - 1, target_lengths.long()
    losses = -(torch.stack(alpha)[last_t + last_u, each, last_u] + blank[each, last_t, last_u])
    return reduce(store.log_space(losses), p.reduction)


def check_padding(trial: Trial) -> list[str] | None:
    """Finite garbage in the padding does not move the loss, and gets a gradient of exactly zero."""
    logits, _, frames, labels = trial.first.inputs.values()
    late = torch.arange(logits.shape[1])[:, None] >= frames[:, None, None]
    return padding_problems(trial, (late | (torch.arange(logits.shape[2]) > labels[:, None, None]))[..., None])


def call_function(kernel: Any, p: Profile, **tensors: Tensor) -> Any:
    return kernel(*tensors.values(), blank=blank_index(p), reduction=p.reduction)


OP = Op(
    stock="torchaudio.functional:rnnt_loss",
    inputs=inputs,
    reference=reference,
    call_function=call_function,
    build_module=lambda kernel, p: kernel(blank=blank_index(p), reduction=p.reduction),
    checks={"padding": check_padding, "bad_lengths": check_bad_lengths},
    # PyTorch has no entry for it; this is its policy for ctc_loss and the other losses.
    dtypes=DtypeRule(autocast=LOSS_POLICY, loss=True),
    sizes={"batch": 4, "frames": 12, "labels": 5, "classes": 11},
    options={"blank": 0, "reduction": "mean"},
    data={"mean": 0.0, "std": 1.0, "fewest_frames": None, "fewest_labels": None},
    everyday_data=["fewest_frames", "fewest_labels"],
    size_ranges={
        "batch": (2, 1031, {"reduction": "none"}),
        "frames": (3, 1031, {"batch": 2, "labels": 2}),
        "labels": (2, 1031, {"batch": 2, "frames": 3}),
        "classes": (4, 33000),
    },
    bench_sizes={
        "small": {"batch": 2, "frames": 50, "labels": 10, "classes": 128},
        "typical": {"batch": 1, "frames": 100, "labels": 20, "classes": 512},
        "large": {"batch": 1, "frames": 150, "labels": 30, "classes": 1024},
    },
    profiles=[
        Profile("typical"),
        Profile("per_sample", reduction="none", rerun=True, finds="the upstream gradient read as a scalar"),
        Profile("blank_last", blank=-1, reduction="sum", finds="blank or the reduction ignored"),
        Profile("ragged", fewest_frames=6, fewest_labels=2, reduction="none", finds="padding leaking in"),
        Profile(
            "degenerate",
            frames=3,
            labels=2,
            fewest_frames=1,
            fewest_labels=0,
            reduction="none",
            finds="one frame, or an empty target, mishandled",
        ),
        Profile("negative", mean=-120, finds="a maximum that starts at 0, or a block padded with 0"),
        Profile("far_below", mean=-12000, std=8, finds="a finite number that stands for minus infinity"),
        Profile("confident", std=10, mean=80, finds="exp overflowing, or log-probabilities rounded"),
        Profile(
            "many_classes",
            batch=2,
            frames=4,
            labels=2,
            classes=4099,
            finds="a ragged last block, or softmax summed in half precision",
        ),
        Profile("long", batch=2, frames=150, labels=20, finds="the lattice kept in half precision"),
        Profile(
            "large_sum",
            batch=64,
            frames=48,
            labels=3,
            classes=6,
            std=30,
            reduction="sum",
            finds="the sum over the batch overflowing fp16",
        ),
    ],
)
