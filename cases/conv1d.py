"""torch.nn.functional.conv1d, or nn.Conv1d, depthwise included."""

from typing import Any

from conformance import Op, Profile

from ._convolution import DATA, OPTIONS, PROFILES, RULE, build_module, call_function, operands, reference
from ._sums import HALF_SUMS, cancelling

_SUMS: dict[str, Any] = {"mean": 1, "upstream_mean": 1, "finds_in_backward": HALF_SUMS}


def small(**settings: Any) -> dict[str, Any]:
    return {"batch": 2, "in_channels": 2, "out_channels": 4, "length": 6} | settings


OP = Op(
    stock="torch.nn.functional:conv1d",
    inputs=lambda p: operands(p, p.length),
    reference=reference,
    call_function=call_function,
    build_module=build_module,
    dtypes=RULE,
    sizes={"batch": 5, "in_channels": 6, "out_channels": 8, "length": 19},
    options=OPTIONS,
    data=DATA,
    size_ranges={
        "batch": (1, 66000, {"length": 3}),
        "in_channels": (1, 8200),
        "out_channels": (2, 8200),
        "length": (4, 66000),
    },
    bench_sizes={
        "small": {"batch": 8, "in_channels": 64, "out_channels": 64, "length": 256},
        "typical": {"batch": 1, "in_channels": 80, "out_channels": 384, "length": 3000, "padding": 1},
        "large": {
            "batch": 1,
            "in_channels": 1536,
            "length": 1024,
            "kernel_size": 4,
            "padding": 3,
            "groups": "depthwise",
        },
    },
    profiles=[
        *PROFILES,
        Profile("tall", **small(**_SUMS, batch=2048)),
        Profile("long", **small(**_SUMS, length=8192)),
        Profile("depthwise_long", **small(**_SUMS, length=8192, groups="depthwise")),
        Profile("deep", **small(in_channels=4096, mean=1, finds="products summed in half precision")),
        Profile(
            "broad",
            **small(
                mean=1,
                upstream_mean=1,
                out_channels=4096,
                finds_in_backward="the input gradient summed in half precision",
            ),
        ),
        cancelling("cancel_batch", **small(batch=2048, mean=0.7)),
        cancelling("cancel_length", **small(batch=1, length=16384, mean=0.7)),
        cancelling("cancel_in_channels", **small(in_channels=4096, mean=0.7, swings=True)),
        Profile(
            "long_kernel",
            kernel_size=131,
            length=150,
            in_channels=2,
            finds="only the first taps of a long filter applied",
        ),
    ],
)
