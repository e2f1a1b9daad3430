"""torch.nn.functional.scaled_dot_product_attention.

The option `attn_mask` is `none`, `boolean` or `additive`. A kernel that raises on `enable_gqa` skips the profiles that
pass it. Dropout is not covered.
"""

import math
from typing import Any

import torch
from torch import Tensor

from conformance import DtypeRule, Op, Operand, Profile, Store

from ._sums import cancelling


def inputs(p: Profile) -> dict[str, Operand]:
    key_heads = p.heads // math.gcd(p.heads, p.heads_per_key) if p.enable_gqa else p.heads
    query = p.std * torch.randn(p.batch, p.heads, p.queries, p.head_size)
    key, value = torch.randn(2, p.batch, key_heads, p.keys, p.head_size)
    # With no scores of its own, a wholly masked row is uniform whether or not the fill swallows the scores.
    query[..., : p.masked_rows, :] = 0
    key, value = p.std * key, p.mean + value
    if p.shift:  # of all of a query's scores alike
        query[..., 0], key[..., 0] = p.shift / 512, 512
    if p.swings:
        value[..., p.keys // 2 :, :] *= -1
    operands = {"query": Operand(query), "key": Operand(key), "value": Operand(value, dtype="B")}
    visible = torch.rand(p.batch, 1, p.queries, p.keys) < 0.6
    visible[..., -1] = True
    visible[..., 1::2, : p.keys // 2] = False  # left padding, which hides whole blocks
    if p.right_padding:
        visible[..., -p.right_padding :] = False
    visible[..., : p.masked_rows, :] = False
    if p.attn_mask == "boolean":
        operands["attn_mask"] = Operand(visible, "constant")
    if p.attn_mask == "additive":
        bias = torch.randint(-8, 8, visible.shape) / 4  # exact in half precision
        operands["attn_mask"] = Operand(torch.where(visible, bias, float(p.fill)), "constant", "B")
    return operands


def reference(p: Profile, store: Store, query: Tensor, key: Tensor, value: Tensor, attn_mask: Any = 0) -> Tensor:
    if p.enable_gqa:  # a kernel may store each query head's share of their gradients
        key, value = (each.repeat_interleave(query.shape[1] // key.shape[1], 1) for each in (key, value))
        key, value = (each.detach() + store(each - each.detach()) for each in (key, value))
    scores = query @ key.mT * (p.scale or p.head_size**-0.5)
    if p.is_causal and p.attn_mask == "none":
        attn_mask = torch.ones(p.queries, p.keys, dtype=torch.bool).tril()
    if torch.is_tensor(attn_mask) and attn_mask.dtype == torch.bool:
        attn_mask = torch.where(attn_mask, 0, -torch.inf)
    masked = scores.detach() + attn_mask
    exponentials = (masked - masked.amax(-1, keepdim=True)).exp()
    weights = (exponentials / exponentials.sum(-1, keepdim=True)).nan_to_num()  # a row with no key gives zeros
    output = store(store(weights) @ value)
    # Zero, with the gradient of fused kernels: dS = P (dP - delta), where delta comes from the rounded output.
    moved = weights * store(scores - scores.detach())
    return output.add(moved @ value.detach() - moved.sum(-1, keepdim=True) * output.detach())


def call_function(kernel: Any, p: Profile, query: Tensor, key: Tensor, value: Tensor, **mask: Tensor) -> Any:
    flags = {"is_causal": True} if p.is_causal and not mask else {}
    if p.enable_gqa:
        flags["enable_gqa"] = True
    return kernel(query, key, value, **mask, **flags, **({"scale": p.scale} if p.scale else {}))


_GROUPED: dict[str, Any] = {"enable_gqa": True, "may_be_refused": True}  # a kernel need not take the keyword
OP = Op(
    stock="torch.nn.functional:scaled_dot_product_attention",
    inputs=inputs,
    reference=reference,
    call_function=call_function,
    dtypes=DtypeRule(autocast={"cpu": "lower", "cuda": "lower", "xla": "lower"}),
    sizes={"batch": 2, "heads": 3, "queries": 24, "keys": 24, "head_size": 16},
    options={"is_causal": False, "attn_mask": "none", "scale": None, "enable_gqa": False},
    data={
        "mean": 0.0,
        "std": 1.0,
        "masked_rows": 0,
        "fill": "-inf",
        "shift": 0,
        "swings": False,
        "right_padding": 0,
        "heads_per_key": 2,
    },
    everyday_data=["heads_per_key"],
    size_ranges={
        "batch": (1, 66000, {"queries": 1}),
        "heads": (1, 136),
        "queries": (2, 66000),
        "keys": (2, 66000),
        "head_size": (8, 520),
    },
    bench_sizes={
        "small": {"batch": 2, "heads": 4, "queries": 128, "keys": 128, "head_size": 64},
        "typical": {"batch": 1, "heads": 12, "queries": 512, "keys": 512, "head_size": 64},
        "large": {"batch": 1, "heads": 4, "queries": 1024, "keys": 1024, "head_size": 128, "is_causal": True},
    },
    profiles=[
        Profile("typical"),
        Profile("causal", is_causal=True, rerun=True, finds="the causal mask misplaced"),
        Profile("causal_cross", is_causal=True, queries=9, finds="the causal mask aligned to the last key"),
        Profile("odd", batch=1, queries=67, keys=131, scale=0.4, finds="a ragged last block, or scale ignored"),
        Profile("boolean", attn_mask="boolean", keys=150, batch=1, finds="the mask inverted, or a block with no key"),
        Profile("additive", attn_mask="additive", rerun=True, finds="the mask scaled, or read as a boolean"),
        Profile("empty_rows", attn_mask="boolean", masked_rows=2, finds="a row with no key giving NaN, or attending"),
        Profile("rows_at_inf", attn_mask="additive", masked_rows=2, finds="a row at -inf giving NaN"),
        Profile("rows_at_1e9", attn_mask="additive", masked_rows=2, fill=-1e9, finds="logsumexp swallowed by the fill"),
        Profile(
            "rows_at_min",
            attn_mask="additive",
            masked_rows=2,
            fill=-3.4028234e38,
            finds="the fill overflowing, or swallowing logsumexp",
        ),
        Profile("one_query", queries=1, keys=33, finds="a dimension of size one squeezed away"),
        Profile("sharp", std=6, head_size=64, finds="scores rounded to half precision, or exp overflowing"),
        Profile(
            "long",
            batch=1,
            heads=1,
            queries=16,
            keys=8192,
            std=0.3,
            mean=1,
            finds="sums over the keys kept in half precision",
        ),
        Profile(
            "tall",
            batch=1,
            heads=1,
            queries=66000,
            keys=8,
            head_size=8,
            upstream_mean=1,
            finds="a 16-bit row count",
            finds_in_backward="key and value gradients summed in half precision, or a 16-bit row count",
        ),
        Profile("far_below", shift=-245760, finds="a finite number that stands for minus infinity"),
        Profile("far_above", shift=245760, finds="scores clamped, or overflowing fp16 before they are scaled"),
        Profile(
            "causal_blocks",
            batch=1,
            heads=1,
            queries=400,
            keys=400,
            is_causal=True,
            may_be_refused=True,
            finds="a block beside the diagonal skipped, or not masked",
        ),
        Profile(
            "causal_few_keys",
            batch=1,
            heads=1,
            queries=400,
            keys=5,
            is_causal=True,
            shift=-512,
            may_be_refused=True,
            finds="the padding of a ragged block of keys, unmasked below the diagonal",
        ),
        Profile(
            "masked_blocks",
            batch=1,
            heads=1,
            queries=4,
            keys=8200,
            attn_mask="boolean",
            right_padding=2100,
            may_be_refused=True,
            finds="a block or a split with no key",
        ),
        Profile(
            "few_keys", batch=1, queries=5, keys=3, rerun=True, may_be_refused=True, finds="a row shorter than a block"
        ),
        Profile("broad", batch=1, heads=1, head_size=136, may_be_refused=True, finds="only 128 features handled"),
        Profile(
            "grouped",
            **_GROUPED,
            heads=6,
            is_causal=True,
            rerun=True,
            finds="query heads paired with the wrong key head",
        ),
        Profile(
            "grouped_masked",
            **_GROUPED,
            heads=6,
            heads_per_key=3,
            attn_mask="boolean",
            finds="the mask misplaced among grouped heads",
        ),
        Profile(
            "one_key_head",
            **_GROUPED,
            batch=1,
            heads=128,
            heads_per_key=128,
            queries=8,
            keys=8,
            upstream_mean=1,
            finds_in_backward="key and value gradients summed over the query heads in half precision",
        ),
        cancelling("cancel_keys", batch=1, heads=1, queries=4, keys=8192, std=0.3, mean=0.5, swings=True),
        cancelling("cancel_queries", batch=1, heads=1, queries=8192, keys=8, head_size=8, std=0.3),
    ],
)
