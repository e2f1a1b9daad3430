"""flashinfer-ai/flashinfer#5340: with `indices`, an output samples from the row that its index names, but the top-k and
min-p kernels looked up the row's threshold by the output's own position. Outputs got another row's threshold, and with
more outputs than rows the lookup ran past the end. The fix resolves the row first.

Chosen: the min-p kernel; the uniform draws are an argument; a read past the thresholds' allocation gives zero. The
example has no indices, which are optional. Rests on the report's text alone.
"""

import torch


def reference(probs, min_p, uniform, indices=None):
    out = []
    for row, u in zip(range(len(probs)) if indices is None else indices.tolist(), uniform.float(), strict=True):
        p = probs[row].float()
        kept = (p >= p.max() * min_p[row].float()) & (p > 0)
        cdf = p.where(kept, 0).cumsum(0)
        past = cdf > u * cdf[-1]
        out.append(int(past.nonzero()[0] if past.any() else kept.nonzero()[-1]))
    return torch.tensor(out, dtype=torch.int32)


def _kernel(probs, min_p, uniform, indices, fixed):
    batch, vocab = probs.shape
    rows = torch.arange(batch) if indices is None else indices.long()
    assert min_p.shape == (batch,) and uniform.shape == rows.shape and ((rows >= 0) & (rows < batch)).all()
    assert ((min_p >= 0) & (min_p <= 1)).all() and ((uniform >= 0) & (uniform <= 1)).all()
    assert probs.isfinite().all() and (probs.amax(1) > 0).all()
    min_p = min_p.float().contiguous()
    memory = min_p.as_strided((min_p.untyped_storage().nbytes() // 4 - min_p.storage_offset(),), (1,))
    threshold = torch.nn.functional.pad(memory, (0, len(rows)))[rows if fixed else torch.arange(len(rows))]
    p, lanes = probs[rows].float(), torch.arange(vocab)
    valid = (p >= p.amax(1, keepdim=True) * threshold[:, None]) & (p > 0)
    cdf = p.where(valid, 0).cumsum(1)
    drawn = lanes.where(cdf > uniform.float()[:, None] * cdf[:, -1:], vocab).amin(1)
    return drawn.where(drawn < vocab, lanes.where(valid, 0).amax(1)).int()


def bad(probs, min_p, uniform, indices=None):
    return _kernel(probs, min_p, uniform, indices, False)


def ok(probs, min_p, uniform, indices=None):
    return _kernel(probs, min_p, uniform, indices, True)


def example():
    torch.manual_seed(0)
    weights = torch.rand(8, 500)
    return weights / weights.sum(1, keepdim=True), torch.rand(8), torch.rand(8)


def trigger():
    shared = (*example(), torch.full((8,), 2).int())
    for args in (example(), shared):
        assert torch.equal(ok(*args), reference(*args))
    assert not torch.equal(bad(*shared), reference(*shared))
