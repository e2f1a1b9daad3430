"""torch.nn.functional.dropout, or nn.Dropout. Values and gradients are judged given the mask that came out.

The mask is recovered from the output, so another mask in backward fails `backward`. The tests of the mask accuse a
sound kernel in under one cell in a million. A module is put into `.train()` or `.eval()` after it is built.
"""

import torch
from torch import Tensor

from conformance import Op, Profile, Run, Store, Trial

from ._masks import improbable_count, patterns, repeats


def inputs(p: Profile) -> dict[str, Tensor]:
    """Never near zero, so that a zero in the output means dropped."""
    magnitude = p.scale * 2 ** (2 * torch.rand(p.rows, p.width) - 1)
    return {"input": torch.where(torch.rand(p.rows, p.width) < 0.5, magnitude, -magnitude)}


def reference(p: Profile, store: Store, input: Tensor, factor: Tensor | float = 1.0) -> Tensor:
    return input * factor


def rate(p: Profile) -> float:
    return p.p if p.training else 0.0


def dropped(run: Run) -> Tensor:
    return run.outputs["output"] == 0


def gains(p: Profile, run: Run) -> tuple[float, float, float]:
    """The gain that was applied, and the least and most that are right: 1 / (1 - p), to one eps of the dtype."""
    x, y = run.inputs["input"], run.outputs["output"]
    expected, eps = 1 / (1 - rate(p)) if rate(p) < 1 else 1.0, torch.finfo(x.dtype).eps
    applied = (y.double() / x)[y != 0].mean().item() if y.any() else expected
    slack = eps * (2 if x.dtype == torch.float32 else 1)  # in fp32, p and 1 - p are themselves rounded
    return applied, expected * (1 - slack), expected * (1 + slack)


def recover(p: Profile, run: Run) -> dict[str, Tensor]:
    applied, least, most = gains(p, run)
    return {"factor": ~dropped(run) * torch.tensor(max(least, min(most, applied)), dtype=torch.float64)}


def check_gain(trial: Trial) -> list[str]:
    """Kept values are scaled by 1 / (1 - p), to one eps of the dtype (two in fp32)."""
    applied, least, most = gains(trial.profile, trial.first)
    return (
        []
        if least <= applied <= most
        else [f"kept values are scaled by {applied:.7g}, expected {(least + most) / 2:.7g}"]
    )


def check_mask(trial: Trial) -> list[str]:
    """The rate is `p`, for `p` from 0 through 0.001 to 1, and nothing is dropped in eval mode."""
    mask, expected = dropped(trial.first), rate(trial.profile)
    count = int(mask.sum())
    if improbable_count(torch.tensor(count), mask.numel(), expected):
        total = mask.numel()
        return [f"it drops {count:,} of {total:,} elements, a rate of {count / total:.4g}; expected {expected:g}"]
    return []


def check_zeros(trial: Trial) -> list[str] | None:
    """An input of exactly zero, as after a ReLU, gets its gradient as often as any other."""
    if not 0 < rate(trial.profile) < 1 or not trial.profile.rerun or not trial.first.gradients:
        return None
    lost = trial.run(input=torch.zeros_like(trial.first.inputs["input"])).gradients["input"] == 0
    if improbable_count(lost.sum(), lost.numel(), rate(trial.profile)):
        return [
            f"{int(lost.sum()):,} of {lost.numel():,} zeros get no gradient; expected a rate of {rate(trial.profile):g}"
        ]
    return []


def check_pattern(trial: Trial) -> list[str] | None:
    """No row or column has a rate of its own, and elements are independent at every distance."""
    return patterns(dropped(trial.first)) if 0 < rate(trial.profile) < 1 else None


def check_fresh(trial: Trial) -> list[str] | None:
    """Masks are independent across calls, and across differently seeded ranks."""
    if not 0 < rate(trial.profile) < 1 or not trial.profile.rerun:
        return None
    mask = dropped(trial.first)
    others = {"the next call": dropped(trial.run())}
    others |= {
        f"rank {rank}, seeded differently,": other for rank, other in enumerate(trial.gather(mask)[: trial.rank])
    }
    return [f"{whose} drops the same elements" for whose, other in others.items() if repeats(mask, other)]


OP = Op(
    stock="torch.nn.functional:dropout",
    inputs=inputs,
    reference=reference,
    recover=recover,
    call_function=lambda kernel, p, input: kernel(input, p=p.p, training=p.training),
    build_module=lambda kernel, p: kernel(p=p.p).train(p.training),
    checks={
        "mask": check_mask,
        "gain": check_gain,
        "mask_pattern": check_pattern,
        "mask_fresh": check_fresh,
        "mask_at_zero": check_zeros,
    },
    sizes={"rows": 67, "width": 131},
    options={"p": 0.3, "training": True},
    data={"scale": 1.0},
    size_ranges={"rows": (4, 66000), "width": (4, 66000)},
    bench_sizes={
        "small": {"rows": 128, "width": 256},
        "typical": {"rows": 1024, "width": 768},
        "large": {"rows": 512, "width": 4096},
    },
    profiles=[
        Profile("typical"),
        Profile("even", p=0.5, rows=66000, width=4),
        Profile("wide", p=0.1, rows=64, width=2048),
        Profile("rare", p=0.001, rows=1000, width=1000),
        Profile("frequent", p=0.9),
        Profile("large", p=0.5, scale=12000, finds="an intermediate value overflowing fp16"),
        Profile("never", p=0.0),
        Profile("always", p=1.0, finds="a division by 1 - p"),
        Profile("eval", training=False),
    ],
)
