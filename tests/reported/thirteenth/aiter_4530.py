"""ROCm/aiter#4530: the router's top-k packs each logit with its column into one key and fills the columns past the last
expert with minus infinity. Those tie with a real minus infinity and win by their larger index, so a row with too few
larger logits selects experts that do not exist.

Chosen: blocks of 128 columns; the selected logits are returned without a softmax, best first, and ties go to the larger
index; NaN of either sign ranks highest, and the two zeros are equal.
"""

import torch
from torch.nn.functional import pad

from tests.reported.comparing import outputs_agree

BLOCK = 128


def reference(logits, k=4):
    values, flipped = logits.flip(1).sort(dim=1, descending=True, stable=True)
    return values[:, :k], (logits.shape[1] - 1 - flipped[:, :k]).short()


def _kernel(logits, k, fixed):
    assert logits.ndim == 2 and logits.dtype in (torch.float16, torch.bfloat16, torch.float32)
    experts = logits.shape[1]
    assert 0 < k <= min(experts, BLOCK) and experts < 32768
    x = pad(logits.float() + 0.0, (0, -experts % BLOCK), value=-torch.inf)
    bits = torch.where(x.isnan(), 0x7FC00000, x.contiguous().view(torch.int32)).long()
    columns = torch.arange(x.shape[1])
    keys = torch.where(bits < 0, ~bits, bits + 2**31) << 16 | columns
    if fixed:
        keys = torch.where(columns < experts, keys, 0)
    best = keys[:, :0]
    for block in reversed(keys.split(BLOCK, 1)):
        best = torch.cat([best, block], 1).topk(k).values
    index = best & 0xFFFF
    return x.gather(1, index).to(logits.dtype), index.short()


def bad(logits, k=4):
    return _kernel(logits, k, fixed=False)


def ok(logits, k=4):
    return _kernel(logits, k, fixed=True)


def example():
    torch.manual_seed(0)
    return (torch.randn(16, 128).half(),)


def _right(kernel, args):
    return outputs_agree(reference, kernel, args, 0)


def trigger():
    assert _right(ok, example())
    logits = torch.randn(8, 32).bfloat16()
    logits[-1, 2:] = -torch.inf
    args = (logits,)
    assert _right(ok, args)
    assert not _right(bad, args)
