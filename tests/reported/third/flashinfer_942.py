"""flashinfer-ai/flashinfer#942: MLA attention loads the slots of a page that lie after the sequence's end and masks
only their scores. A NaN left there by another request reaches the output through the product with the values.

Chosen: decode only, one page per step, and a page size of 64 in the trigger.
"""

import torch

from tests.reported.comparing import outputs_agree


def reference(q_nope, q_pe, ckv, kpe, page_table, kv_lens, sm_scale):
    out = []
    for b, length in enumerate(kv_lens.tolist()):
        pages = page_table[b, : -(-length // ckv.shape[1])].long()
        c, r = ckv[pages].flatten(0, 1)[:length], kpe[pages].flatten(0, 1)[:length]
        out.append(((q_nope[b] @ c.T + q_pe[b] @ r.T) * sm_scale).softmax(-1) @ c)
    return torch.stack(out)


def _kernel(q_nope, q_pe, ckv, kpe, page_table, kv_lens, sm_scale, fixed):
    batch, heads, dim = q_nope.shape
    size = ckv.shape[1]
    out = torch.empty(batch, heads, dim, dtype=q_nope.dtype)
    for b, length in enumerate(kv_lens.tolist()):
        assert length > 0
        top, total, acc = torch.full((heads, 1), -torch.inf), torch.zeros(heads, 1), torch.zeros(heads, dim)
        for start in range(0, length, size):
            page = int(page_table[b, start // size])
            live = torch.arange(start, start + size) < length
            c, r = ckv[page].float(), kpe[page].float()
            if fixed:
                c, r = torch.where(live[:, None], c, 0.0), torch.where(live[:, None], r, 0.0)
            s = torch.where(live, (q_nope[b].float() @ c.T + q_pe[b].float() @ r.T) * sm_scale, -torch.inf)
            new_top = torch.maximum(top, s.amax(-1, keepdim=True))
            p, alpha = (s - new_top).exp(), (top - new_top).exp()
            total, acc, top = total * alpha + p.sum(-1, keepdim=True), acc * alpha + p @ c, new_top
        out[b] = acc / total
    return out


def bad(q_nope, q_pe, ckv, kpe, page_table, kv_lens, sm_scale):
    return _kernel(q_nope, q_pe, ckv, kpe, page_table, kv_lens, sm_scale, fixed=False)


def ok(q_nope, q_pe, ckv, kpe, page_table, kv_lens, sm_scale):
    return _kernel(q_nope, q_pe, ckv, kpe, page_table, kv_lens, sm_scale, fixed=True)


def _inputs(lengths, page_size, pages_each):
    torch.manual_seed(0)
    batch = len(lengths)
    q_nope, q_pe = (torch.randn(batch, 16, d, dtype=torch.float16) for d in (512, 64))
    ckv, kpe = (torch.randn(batch * pages_each, page_size, d, dtype=torch.float16) for d in (512, 64))
    table = torch.arange(batch * pages_each, dtype=torch.int32).view(batch, pages_each)
    return q_nope, q_pe, ckv, kpe, table, torch.tensor(lengths, dtype=torch.int32), 192**-0.5


def example():
    return _inputs([64, 40], 16, 4)


def trigger():
    assert outputs_agree(reference, ok, example(), 2e-3)
    args = _inputs([65], 64, 2)
    args[2][1, 10] = torch.nan
    assert not outputs_agree(reference, bad, args, 2e-3)
    assert outputs_agree(reference, ok, args, 2e-3)
