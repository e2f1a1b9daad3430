"""fla-org/flash-linear-attention#850: chunked linear attention builds its normaliser from a running sum of the keys
along the wrong axis of the chunked layout, so the sum starts again in every chunk.

Chosen: the fault is as the fix (#851) shows it; a last partial chunk is padded; q and k come from the elu + 1 feature
map; autograd supplies the backward.
"""

import torch
import torch.nn.functional as F

from tests.reported.comparing import outputs_agree

CHUNK = 64


def reference(q, k, v, normalize=True):
    scores = torch.einsum("bthd,bshd->bhts", q * q.shape[-1] ** -0.5, k).tril()
    out = scores @ v.transpose(1, 2)
    if normalize:
        out = out / (scores.sum(-1, keepdim=True) + 1e-10)
    return out.transpose(1, 2)


def _kernel(q, k, v, normalize, fixed):
    assert q.shape == k.shape and q.shape[:3] == v.shape[:3]
    length = q.shape[1]

    def chunks(x):  # batch, head, chunk, token, feature
        return F.pad(x.float().transpose(1, 2), (0, 0, 0, -length % CHUNK)).unflatten(2, (-1, CHUNK))

    qc, kc, vc = chunks(q) * q.shape[-1] ** -0.5, chunks(k), chunks(v)
    states = F.pad((kc.mT @ vc).cumsum(2), (0, 0, 0, 0, 1, 0))[:, :, :-1]
    out = (qc @ states + (qc @ kc.mT).tril() @ vc).flatten(2, 3)[:, :, :length]
    if normalize:
        keys = kc.flatten(2, 3).cumsum(2) if fixed else kc.cumsum(3).flatten(2, 3)
        out = out / ((qc.flatten(2, 3) * keys).sum(-1, keepdim=True)[:, :, :length] + 1e-10)
    return out.transpose(1, 2).to(v.dtype)


def bad(q, k, v, normalize=True):
    return _kernel(q, k, v, normalize, fixed=False)


def ok(q, k, v, normalize=True):
    return _kernel(q, k, v, normalize, fixed=True)


def example():
    torch.manual_seed(0)
    q, k, v = (torch.randn(2, 128, 2, 32) for _ in range(3))
    return tuple(t.requires_grad_() for t in (F.elu(q) + 1, F.elu(k) + 1, v))


def _right(kernel, args):
    return outputs_agree(reference, kernel, args, 1e-4, atol=1e-5)


def trigger():
    assert _right(ok, example())
    args = (*example(), True)  # normalised, and longer than one chunk
    assert _right(ok, args)
    assert not _right(bad, args)
