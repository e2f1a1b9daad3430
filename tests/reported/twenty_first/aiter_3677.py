"""ROCm/aiter#3677: the fused MoE quantised the rows of padded tokens like any other. Such a row can hold anything, and
its routing weight of zero does not remove a NaN. The fix stores zeros for a row whose weight is zero.

Chosen: MXFP8 with groups of 32, a scale rounded up to a power of two; one expert matmul and the weighted sum follow,
so that the NaN shows in the output; the reference quantises too; expert weights are not quantised.
"""

import torch

from tests.reported.comparing import relative_error


def _mxfp8(rows):
    """The values that the rows have after quantisation."""
    groups = rows.float().unflatten(-1, (-1, 32))
    scale = (groups.abs().amax(-1, keepdim=True) / 448).log2().ceil().clamp(-126, 127).exp2()
    return ((groups / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale).flatten(-2)


def reference(x, experts, topk_ids, topk_weights):
    rows = _mxfp8(x)[:, None].where(topk_weights[..., None] != 0, 0)
    products = torch.einsum("tkh,tknh->tkn", rows, experts.float()[topk_ids])
    return (products * topk_weights.float()[..., None]).sum(1).to(x.dtype)


def _kernel(x, experts, topk_ids, topk_weights, fixed):
    assert x.shape[1] % 32 == 0 and topk_ids.shape == topk_weights.shape and len(topk_ids) == len(x)
    assert ((topk_ids >= 0) & (topk_ids < len(experts))).all()
    expert, order = topk_ids.flatten().sort(stable=True)
    token, weight = order // topk_ids.shape[1], topk_weights.flatten()[order].float()[:, None]
    rows = _mxfp8(x[token])
    if fixed:
        rows = rows.where(weight != 0, 0)
    out = torch.zeros(len(x), experts.shape[1])
    for e in expert.unique().tolist():
        mine = expert == e
        out.index_add_(0, token[mine], rows[mine] @ experts[e].float().T * weight[mine])
    return out.to(x.dtype)


def bad(x, experts, topk_ids, topk_weights):
    return _kernel(x, experts, topk_ids, topk_weights, False)


def ok(x, experts, topk_ids, topk_weights):
    return _kernel(x, experts, topk_ids, topk_weights, True)


def example():
    torch.manual_seed(0)
    weights, ids = torch.randn(16, 8).softmax(-1).topk(2)
    return torch.randn(16, 64), torch.randn(8, 32, 64) / 8, ids.int(), weights


def trigger():
    padded = example()
    padded[0][12:], padded[3][12:] = torch.nan, 0
    for args in (example(), padded):
        assert relative_error(ok(*args), reference(*args)) < 1e-5
    assert bad(*padded).isnan().any()
