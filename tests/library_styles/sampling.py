"""What a sampler does to logits before it draws a token."""

import torch
import torch.nn.functional as F

from . import Sound, sound
from .common import BF16, full, randn, softmax_stats, tiles, wide


@sound
def apply_penalties():
    def kernel(logits, output_ids, repetition, frequency, presence):
        """Penalise the tokens generated so far. Shorter histories are padded with -1."""
        assert (output_ids < logits.shape[1]).all(), "token out of range"
        counts = full(logits, logits.shape)
        for cols in tiles(output_ids.shape[1], 512):
            live = output_ids[:, cols] >= 0
            counts.scatter_add_(1, torch.where(live, output_ids[:, cols], 0).long(), live.to(counts.dtype))
        repetition, frequency, presence = (wide(t)[:, None] for t in (repetition, frequency, presence))
        for cols in tiles(logits.shape[1], 4096):
            x, count = wide(logits[:, cols]), counts[:, cols]
            penalised = torch.where(x > 0, x / repetition, x * repetition) - frequency * count - presence
            logits[:, cols] = torch.where(count > 0, penalised, x)
        return logits

    def reference(logits, output_ids, repetition, frequency, presence):
        counts = torch.stack([torch.bincount(row[row >= 0], minlength=logits.shape[1]) for row in output_ids])
        factor = torch.where(counts > 0, repetition[:, None], 1.0)
        x = torch.where(logits > 0, logits / factor, logits * factor)
        return logits.copy_(x - frequency[:, None] * counts - presence[:, None] * (counts > 0))

    history = torch.randint(512, (4, 32))
    history[1, 20:] = history[3, 8:] = -1
    args = (randn(4, 512), history, torch.tensor([1.0, 1.1, 1.2, 1.5]), torch.rand(4), torch.rand(4))
    return Sound(kernel, reference, args, options={"in_place": ["logits"]})


@sound
def token_logprobs():
    def kernel(logits, token_ids, temperature=1.0):
        """The log-probabilities of a few tokens in each row, without storing the whole log-softmax."""
        assert temperature > 0
        out = logits.new_empty(token_ids.shape, dtype=torch.promote_types(logits.dtype, torch.float32))
        for rows in tiles(len(logits), 64):
            x = wide(logits[rows])
            x = (x - x.amax(-1, keepdim=True)) / temperature
            out[rows] = x.gather(1, token_ids[rows]) - softmax_stats(x)[1].log()
        return out

    def reference(logits, token_ids, temperature=1.0):
        return F.log_softmax(logits.float() / temperature, -1).gather(1, token_ids)

    def args(batch=8, vocab=1024, picks=5):
        return randn(batch, vocab, dtype=BF16, std=3.0), torch.randint(vocab, (batch, picks))

    return Sound(kernel, reference, args, {"temperature": 0.7})
