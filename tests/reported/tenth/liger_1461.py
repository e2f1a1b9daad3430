"""linkedin/Liger-Kernel#1461: the selective log-softmax of GRPO is given one stride, that of the token ids' rows. It
addresses the mask with it too, and takes the columns of both to be adjacent, so it picks wrong ids and mask entries
once the two views are laid out differently.

Chosen: bf16 logits; a read past the end of an allocation gives zero; a stray id wraps round the vocabulary.
"""

import torch

from tests.reported.comparing import outputs_agree

kwargs = {"temperature": 0.9}


def reference(logits, ids, mask, temperature=0.9):
    length = logits.shape[1] - 1
    logp = (
        (logits[:, :-1].to(torch.promote_types(logits.dtype, torch.float32)) / temperature)
        .log_softmax(-1)
        .gather(-1, ids[:, -length:, None])[..., 0]
    )
    return logp.masked_fill(mask[:, -length:] == 0, 0)


def _load(view, row_stride, column_stride):
    size = view.untyped_storage().nbytes() // view.element_size()
    memory = torch.cat([view.as_strided((size,), (1,), 0), view.new_zeros(1)])
    at = torch.arange(view.shape[0])[:, None] * row_stride + torch.arange(view.shape[1]) * column_stride
    return memory[(at + view.storage_offset()).clamp(max=size)]


def _kernel(logits, ids, mask, temperature, fixed):
    assert logits.ndim == 3 and logits.is_contiguous() and ids.ndim == mask.ndim == 2 and temperature > 0
    length, vocabulary = logits.shape[1] - 1, logits.shape[2]
    assert len(logits) == len(ids) == len(mask) and 0 < length <= min(ids.shape[1], mask.shape[1])
    ids, mask = ids[:, -length:], mask[:, -length:]
    assert ((ids >= 0) & (ids < vocabulary)).all()
    chosen, keep = (_load(a, *(a.stride() if fixed else (ids.stride(0), 1))) for a in (ids, mask))
    scores = logits[:, :-1].float()
    scores = (scores - scores.amax(-1, keepdim=True)) / temperature
    logp = scores.gather(-1, chosen[..., None] % vocabulary)[..., 0] - scores.exp().sum(-1).log()
    return logp.masked_fill(keep == 0, 0)


def bad(logits, ids, mask, temperature=0.9):
    return _kernel(logits, ids, mask, temperature, fixed=False)


def ok(logits, ids, mask, temperature=0.9):
    return _kernel(logits, ids, mask, temperature, fixed=True)


def example():
    torch.manual_seed(0)
    mask = (torch.arange(16) < torch.tensor([[16], [11]])).int()
    return torch.randn(2, 17, 128).bfloat16(), torch.randint(128, (2, 16)), mask


def trigger():
    assert outputs_agree(reference, ok, example(), 1e-4)
    logits, _, mask = example()
    args = logits, torch.randint(128, (2, 24)), mask  # The ids hold the prompt too, and the mask does not.
    assert outputs_agree(reference, ok, args, 1e-4)
    assert not outputs_agree(reference, bad, args, 1e-4)
