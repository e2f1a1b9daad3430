"""vllm-project/vllm#18807: merge_attn_states addresses its partial outputs as dense tensors, and MLA handed it slices
with the padding of the value heads cut off.

Chosen: from the report's text alone; upstream moved the slicing after the merge, and here the wrapper makes the partial
outputs contiguous instead; each row has a finite log-sum-exp on one side at least.
"""

import torch

from tests.reported.comparing import outputs_agree


def reference(prefix_output, prefix_lse, suffix_output, suffix_lse):
    share = torch.stack([prefix_lse, suffix_lse]).softmax(0).mT[..., None]
    return (share[0] * prefix_output + share[1] * suffix_output).to(prefix_output.dtype)


def _kernel(prefix_output, prefix_lse, suffix_output, suffix_lse, fixed):
    tokens, heads, size = prefix_output.shape
    assert suffix_output.shape == prefix_output.shape and prefix_lse.shape == suffix_lse.shape == (heads, tokens)
    assert size % (16 // prefix_output.element_size()) == 0
    top = torch.maximum(prefix_lse, suffix_lse).float()
    assert top.isfinite().all()
    parts = [x.contiguous() if fixed else x for x in (prefix_output, suffix_output)]
    first, second = (x.as_strided(x.shape, (heads * size, size, 1)).float() for x in parts)
    a, b = ((lse.float() - top).exp().T[..., None] for lse in (prefix_lse, suffix_lse))
    return (first * (a / (a + b)) + second * (b / (a + b))).to(prefix_output.dtype)


def bad(prefix_output, prefix_lse, suffix_output, suffix_lse):
    return _kernel(prefix_output, prefix_lse, suffix_output, suffix_lse, fixed=False)


def ok(prefix_output, prefix_lse, suffix_output, suffix_lse):
    return _kernel(prefix_output, prefix_lse, suffix_output, suffix_lse, fixed=True)


def example():
    torch.manual_seed(0)
    return torch.randn(32, 4, 64).half(), torch.randn(4, 32), torch.randn(32, 4, 64).half(), torch.randn(4, 32)


def _right(kernel, args):
    return outputs_agree(reference, kernel, args, 2e-3)


def trigger():
    assert _right(ok, example())
    args = tuple(a[..., :48] if a.dim() == 3 else a for a in example())
    assert _right(ok, args)
    assert not _right(bad, args)
