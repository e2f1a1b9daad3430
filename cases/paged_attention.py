"""One step of decoding, on a cache of pages × slots × heads × size that a block table points into.

`query` is sequences × heads × size, and `lengths` counts each sequence's keys. A float8 cache comes with two fp32
scalars, by which it is multiplied. It is forward only.
"""

import math
from typing import Any

import torch
from torch import Tensor

from conformance import DtypeRule, Op, Operand, Profile

_SPARE_PAGES = 3


def inputs(p: Profile) -> dict[str, Operand]:
    """The slots that no sequence uses hold large values, as a real cache's may."""
    lengths = (torch.rand(p.sequences) * p.keys).ceil().int().clamp(min=1)
    lengths[p.sequences // 2] = p.keys
    if p.whole_pages:
        lengths = (lengths + p.page_size - 1) // p.page_size * p.page_size
    width = math.ceil(p.keys / p.page_size)
    table = torch.randperm(p.sequences * width + _SPARE_PAGES)[_SPARE_PAGES:].view(p.sequences, width)
    is_used = torch.zeros(table.numel() + _SPARE_PAGES, p.page_size, dtype=torch.bool)
    is_used[table] = (torch.arange(width * p.page_size) < lengths[:, None]).view(*table.shape, -1)
    query = p.std * torch.randn(p.sequences, p.heads, p.head_size)
    key, value = torch.randn(2, *is_used.shape, p.heads // math.gcd(p.heads, p.heads_per_key), p.head_size)
    key, value = p.std * key, p.mean + value
    if p.shift:  # of all of a query's scores alike
        query[..., 0], key[..., 0] = p.shift / 32, 32
    key, value = (each.masked_fill(~is_used[..., None, None], 40) for each in (key, value))
    tensors = {"query": query, "key_cache": key, "value_cache": value, "block_table": table.int(), "lengths": lengths}
    operands = {name: Operand(each, "constant") for name, each in tensors.items()}
    for name, scale in (("key", 0.125 + p.std / 64), ("value", 0.3)) if p.float8 else ():
        operands[f"{name}_cache"] = Operand((tensors[f"{name}_cache"] / scale).to(torch.float8_e4m3fn), "constant")
        operands[f"{name}_scale"] = Operand(torch.tensor(scale), "constant", "fp32")
    return operands


def reference(
    p: Profile,
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    block_table: Tensor,
    lengths: Tensor,
    key_scale: Tensor | float = 1,
    value_scale: Tensor | float = 1,
) -> Tensor:
    key, value = (
        (cache.to(query.dtype) * scale if p.float8 else cache)[block_table].flatten(1, 2).transpose(1, 2)
        for cache, scale in ((key_cache, key_scale), (value_cache, value_scale))
    )
    scores = query.unflatten(1, (key.shape[1], -1)) @ key.mT * query.shape[-1] ** -0.5
    is_unused = torch.arange(key.shape[2]) >= lengths[:, None, None, None]
    output: Tensor = scores.masked_fill(is_unused, -torch.inf).softmax(-1) @ value
    return output.flatten(1, 2)


def call_function(kernel: Any, p: Profile, **operands: Tensor) -> Any:
    scales = {name: operands.pop(name) for name in ("key_scale", "value_scale") if name in operands}
    return kernel(*operands.values(), **scales)


_SMALL: dict[str, Any] = {"sequences": 2, "heads": 1, "head_size": 8}
OP = Op(
    stock="conformance.cases.kernels.eager:paged_attention",
    inputs=inputs,
    reference=reference,
    call_function=call_function,
    dtypes=DtypeRule(autocast={"cpu": "lower", "cuda": "lower", "xla": "lower"}),
    sizes={"sequences": 5, "heads": 4, "keys": 40, "head_size": 16},
    options={"page_size": 16, "heads_per_key": 1, "float8": False},
    data={"mean": 0.0, "std": 1.0, "shift": 0, "whole_pages": False},
    everyday_data=["whole_pages"],
    size_ranges={"sequences": (2, 520), "heads": (1, 136), "keys": (2, 66000), "head_size": (8, 520)},
    bench_sizes={
        "small": {"sequences": 4, "heads": 8, "keys": 256, "head_size": 64},
        "typical": {"sequences": 8, "heads": 16, "keys": 1024, "head_size": 128, "heads_per_key": 4},
        "large": {"sequences": 2, "heads": 32, "keys": 8192, "head_size": 128, "heads_per_key": 8},
    },
    profiles=[
        Profile("typical"),
        Profile("float8", float8=True, may_be_refused=True, finds="a scale dropped, or the other float8 read"),
        Profile("grouped", heads=6, heads_per_key=2, finds="query heads paired with the wrong key head"),
        Profile("whole_pages", whole_pages=True, finds="a last page that is full taken for an empty one"),
        Profile("one_key", keys=1, finds="a dimension of size one squeezed away"),
        Profile("large_pages", page_size=64, keys=150, may_be_refused=True, finds="a page longer than a block"),
        Profile("sharp", std=6, head_size=64, finds="scores rounded to half precision, or exp overflowing"),
        Profile("long", **_SMALL, keys=8192, std=0.3, mean=1, finds="sums over the keys kept in half precision"),
        Profile("far_below", shift=-49152, finds="a finite number that hides the unused slots"),
    ],
)
