"""torch.nn.functional.conv2d, or nn.Conv2d."""

from typing import Any

from conformance import Op, Profile

from ._convolution import DATA, OPTIONS, PROFILES, RULE, build_module, call_function, operands, reference
from ._sums import HALF_SUMS, cancelling

_SUMS: dict[str, Any] = {"mean": 1, "upstream_mean": 1, "finds_in_backward": HALF_SUMS}


def small(**settings: Any) -> dict[str, Any]:
    return {"batch": 2, "in_channels": 2, "out_channels": 4, "height": 3, "width": 4} | settings


OP = Op(
    stock="torch.nn.functional:conv2d",
    inputs=lambda p: operands(p, p.height, p.width),
    reference=reference,
    call_function=call_function,
    build_module=build_module,
    dtypes=RULE,
    sizes={"batch": 5, "in_channels": 6, "out_channels": 8, "height": 7, "width": 9},
    options=OPTIONS,
    data=DATA,
    size_ranges={
        "batch": (1, 66000, {"height": 1, "width": 1, "in_channels": 1, "out_channels": 2, "kernel_size": 1}),
        "in_channels": (1, 1031, {"batch": 2, "height": 4, "width": 4}),
        "out_channels": (2, 1031, {"batch": 2, "height": 4, "width": 4}),
        "height": (3, 1031, {"batch": 1, "in_channels": 2}),
        "width": (3, 1031, {"batch": 1, "in_channels": 2}),
    },
    bench_sizes={
        "small": {"batch": 8, "in_channels": 16, "out_channels": 32, "height": 32, "width": 32, "padding": 1},
        "typical": {"batch": 2, "in_channels": 64, "out_channels": 64, "height": 56, "width": 56, "padding": 1},
        "large": {"batch": 1, "in_channels": 320, "out_channels": 320, "height": 32, "width": 32, "padding": 1},
    },
    profiles=[
        *PROFILES,
        Profile("tall", **small(**_SUMS, batch=2048)),
        Profile("long", **small(**_SUMS, height=64, width=67)),
        Profile("depthwise_long", **small(**_SUMS, height=64, width=67, groups="depthwise")),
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
        cancelling("cancel_height", **small(batch=1, in_channels=1, height=8194, mean=0.7)),
        cancelling("cancel_in_channels", **small(in_channels=4096, mean=0.7, swings=True)),
        Profile(
            "many_pixels",
            batch=1,
            in_channels=1,
            out_channels=2,
            height=260,
            width=260,
            finds="a 16-bit count of pixels",
        ),
    ],
)
