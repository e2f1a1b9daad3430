"""flashinfer-ai/flashinfer#5055: merge_state_in_place read its boolean mask as if the stride were 1, so a sliced or
expanded mask merged the wrong rows.

Chosen: base-2 log-sum-exps; bytes past the mask's storage read as false; the updated states are also returned. Rests
on the report's text alone.
"""

import torch

from tests.reported.comparing import relative_error

in_place = ("v", "s")


def reference(v, s, v_other, s_other, mask):
    total = torch.logaddexp2(s, s_other)
    merged = v.float() * torch.exp2(s - total)[..., None] + v_other.float() * torch.exp2(s_other - total)[..., None]
    v[mask], s[mask] = merged.to(v.dtype)[mask], total[mask]
    return v, s


def _kernel(v, s, v_other, s_other, mask, fixed):
    assert all(t.is_contiguous() for t in (v, s, v_other, s_other))
    assert v.shape == v_other.shape and s.shape == s_other.shape == v.shape[:2] and s.dtype == torch.float32
    assert mask.dtype == torch.bool and mask.shape == v.shape[:1]
    memory = mask.as_strided((mask.untyped_storage().nbytes() - mask.storage_offset(),), (1,))
    memory = torch.cat([memory, mask.new_zeros(len(mask))])
    rows = memory[torch.arange(len(mask)) * (mask.stride(0) if fixed else 1)]
    top = torch.maximum(s, s_other)
    mine, other = torch.exp2(s - top), torch.exp2(s_other - top)
    merged = (v.float() * mine[..., None] + v_other.float() * other[..., None]) / (mine + other)[..., None]
    v.copy_(torch.where(rows[:, None, None], merged.to(v.dtype), v))
    s.copy_(torch.where(rows[:, None], top + torch.log2(mine + other), s))
    return v, s


def bad(v, s, v_other, s_other, mask):
    return _kernel(v, s, v_other, s_other, mask, False)


def ok(v, s, v_other, s_other, mask):
    return _kernel(v, s, v_other, s_other, mask, True)


def example():
    torch.manual_seed(0)
    v, v_other = (torch.randn(16, 4, 64).half() for _ in range(2))
    return v, torch.randn(16, 4), v_other, torch.randn(16, 4), torch.rand(16) > 0.5


def trigger():
    assert relative_error(ok(*example()), reference(*example())) < 2e-3
    mask = (torch.arange(32) % 4 == 0)[::2]
    want = reference(*example()[:4], mask)
    assert relative_error(ok(*example()[:4], mask), want) < 2e-3
    assert relative_error(bad(*example()[:4], mask), want) > 0.1
