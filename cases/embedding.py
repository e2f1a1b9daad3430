"""torch.nn.functional.embedding, or nn.Embedding.

The option `padding_idx` is null, 0, or -1 for the last row. `max_norm` and `scale_grad_by_freq` are not covered.
"""

import torch
from torch import Tensor

from conformance import Op, Operand, Profile

from ._sums import cancelling

_REPEATED = "the gradients of a repeated index summed in half precision, or overwriting each other"


def inputs(p: Profile) -> dict[str, Tensor | Operand]:
    shape = (*[2] * (p.batch_dims - 1), p.rows)
    tokens = torch.randint(p.vocabulary, shape)
    tokens[torch.rand(shape) < p.commonest] = p.vocabulary // 2
    if p.padding_idx is not None:
        tokens[torch.rand(shape) < 0.3] = p.padding_idx % p.vocabulary
    tokens[..., -1] = p.vocabulary - 1
    return {"input": tokens, "weight": Operand(p.std * torch.randn(p.vocabulary, p.width), "parameter", "A")}


def reference(p: Profile, input: Tensor, weight: Tensor) -> Tensor:
    rows = weight[input]
    if p.padding_idx is None:
        return rows
    return torch.where(input[..., None] == p.padding_idx % len(weight), rows.detach(), rows)


def keywords(p: Profile) -> dict[str, int]:
    return {} if p.padding_idx is None else {"padding_idx": p.padding_idx % p.vocabulary}


OP = Op(
    stock="torch.nn.functional:embedding",
    inputs=inputs,
    reference=reference,
    call_function=lambda kernel, p, input, weight: kernel(input, weight, **keywords(p)),
    build_module=lambda kernel, p: kernel(p.vocabulary, p.width, **keywords(p)),
    sizes={"rows": 37, "vocabulary": 50, "width": 24},
    options={"padding_idx": None, "batch_dims": 1},
    data={"commonest": 0.0, "std": 1.0},
    severities={"repeated": "at_scale"},
    size_ranges={"rows": (3, 66000), "vocabulary": (4, 262152), "width": (2, 16390)},
    bench_sizes={
        "small": {"rows": 512, "vocabulary": 1000, "width": 256},
        "typical": {"rows": 2048, "vocabulary": 8000, "width": 768},
        "large": {"rows": 2048, "vocabulary": 32000, "width": 256},
    },
    profiles=[
        Profile("typical"),
        Profile("batched", rows=7, batch_dims=2, rerun=True, finds="indices with more than one dimension mishandled"),
        Profile("padded", padding_idx=0, finds="padding_idx ignored, or 0 taken for none"),
        Profile("padded_last", padding_idx=-1, finds="padding_idx ignored, or its row zeroed in forward"),
        Profile("one_row", rows=1, finds="a dimension of size one squeezed away"),
        Profile("odd", rows=13, width=1031, finds="a ragged last block"),
        Profile("repeated", rows=8192, width=8, commonest=0.9, upstream_mean=1, finds_in_backward=_REPEATED),
        cancelling("cancel_rows", rows=8192, width=8, commonest=0.9),
        Profile("tiny", std=1e-6, upstream_scale=2**-16, finds="small values flushed, or passed through fp16"),
    ],
)
