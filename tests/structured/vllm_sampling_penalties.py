"""vLLM's repetition, frequency and presence penalties, applied in place. Token histories are padded with vocab_size."""

import torch

in_place = ("logits",)


def reference(logits, prompt_tokens, output_tokens, repetition, frequency, presence):
    vocab = logits.shape[1]
    for i in range(logits.shape[0]):
        counts = torch.bincount(output_tokens[i], minlength=vocab + 1)[:vocab]
        seen = (counts > 0) | (torch.bincount(prompt_tokens[i], minlength=vocab + 1)[:vocab] > 0)
        row = logits[i]
        row = torch.where(seen, torch.where(row > 0, row / repetition[i], row * repetition[i]), row)
        logits[i] = row - frequency[i] * counts - presence[i] * (counts > 0)
    return logits


def ok(logits, prompt_tokens, output_tokens, repetition, frequency, presence):
    b, vocab = logits.shape
    assert logits.is_contiguous() and logits.dtype == torch.float32
    assert repetition.shape == frequency.shape == presence.shape == (b,)
    assert prompt_tokens.shape[0] == output_tokens.shape[0] == b
    assert prompt_tokens.dtype == output_tokens.dtype == torch.int64
    counts = torch.zeros(b, vocab + 1, dtype=torch.int64, device=logits.device)
    counts.scatter_add_(1, output_tokens, torch.ones_like(output_tokens))
    seen = (counts > 0).scatter_(1, prompt_tokens, True)
    for s in range(0, vocab, 512):
        cols = slice(s, min(s + 512, vocab))
        x, count = logits[:, cols], counts[:, cols]
        scale = torch.where(seen[:, cols], repetition[:, None], 1.0)
        x *= torch.where(x > 0, 1 / scale, scale)
        x -= frequency[:, None] * count
        x -= presence[:, None] * (count > 0)
    return logits


def example():
    torch.manual_seed(0)
    prompt, output = torch.randint(0, 1024, (4, 32)), torch.randint(0, 1024, (4, 16))
    prompt[1, 20:] = 1024
    output[2, 8:] = 1024
    output[0, 4:8] = output[0, 0]
    return torch.randn(4, 1024), prompt, output, torch.tensor([1.0, 1.1, 1.2, 1.5]), torch.rand(4), torch.rand(4)
