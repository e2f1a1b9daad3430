"""vllm-project/vllm#15908: the kernel that lists the accepted tokens for the EAGLE drafter works out one block of
indices before its loop and stores that block on every pass. A request with more tokens than a block repeats its first
indices.

Chosen: the block is 1024, as in the wrapper; the new cumulative lengths are returned beside the indices.
"""

import torch

from tests.reported.comparing import outputs_agree

BLOCK = 1024


def reference(cu_query_lens, rejected):
    spans = zip(cu_query_lens[:-1].tolist(), (cu_query_lens[1:] - rejected).tolist(), strict=True)
    kept = [torch.arange(first, end) for first, end in spans]
    return torch.tensor([0, *map(len, kept)]).cumsum(0).int(), torch.cat(kept).int()


def _kernel(cu_query_lens, rejected, fixed):
    assert rejected.ndim == 1 and len(rejected) > 0 and cu_query_lens.shape == (len(rejected) + 1,)
    assert all(a.dtype in (torch.int32, torch.int64) for a in (cu_query_lens, rejected))
    assert cu_query_lens[0] == 0 and int(cu_query_lens[-1]) < 2**31
    assert ((rejected >= 0) & (rejected <= cu_query_lens.diff())).all()
    counts = (cu_query_lens.diff() - rejected)[:, None]
    cu_tokens = torch.cat([counts.new_zeros(1), counts[:, 0].cumsum(0)])
    out, lane = torch.zeros(int(cu_tokens[-1]), dtype=torch.int32), torch.arange(BLOCK)
    for first in range(0, int(counts.max()), BLOCK):
        offset = first + lane
        live = offset < counts
        indices = cu_query_lens[:-1, None] + (offset if fixed else lane)
        out[(cu_tokens[:-1, None] + offset)[live]] = indices[live].int()
    return cu_tokens.int(), out


def bad(cu_query_lens, rejected):
    return _kernel(cu_query_lens, rejected, fixed=False)


def ok(cu_query_lens, rejected):
    return _kernel(cu_query_lens, rejected, fixed=True)


def example():
    torch.manual_seed(0)
    return torch.tensor([0, 4, 11, 16], dtype=torch.int32), torch.tensor([1, 3, 2], dtype=torch.int32)


def _right(kernel, args):
    return outputs_agree(reference, kernel, args, 0)


def trigger():
    assert _right(ok, example())
    args = torch.tensor([0, 4, 1504], dtype=torch.int32), torch.tensor([1, 0], dtype=torch.int32)
    assert _right(ok, args)
    assert not _right(bad, args)
