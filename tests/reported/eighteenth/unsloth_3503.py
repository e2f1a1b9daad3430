"""unslothai/unsloth#3503: cross entropy failed to launch on MI300 for vocabularies the size of Mistral's. The path that
covers a row with one block asked for a number of warps suited to NVIDIA cards, which is not a legal launch on that GPU.
The fix halves the number there.

Chosen: the limit is taken to be 1024 threads in warps of 64, and a refused launch raises RuntimeError; soft capping and
logit scaling are left out; the gradient goes to a new buffer. Not from the text alone: the table of warps per block
size was taken from the source.
"""

import torch

from tests.reported.comparing import relative_error

WARP, MAX_THREADS, MAX_BLOCK, IGNORE = 64, 1024, 65536, -100


def reference(logits, labels):
    return torch.nn.functional.cross_entropy(logits.float().flatten(0, 1), labels.flatten(), ignore_index=IGNORE)


def _launch_logsumexp(rows, block, warps):
    if warps * WARP > MAX_THREADS:
        raise RuntimeError("kernel launch failed: invalid argument")
    return torch.stack([tile.float().logsumexp(1) for tile in rows.split(block, 1)], 1).logsumexp(1)


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, rows, labels, fixed):
        vocab = rows.shape[1]
        if vocab <= MAX_BLOCK:
            block = 1 << (vocab - 1).bit_length()
            warps = next(w for least, w in ((32768, 32), (8192, 16), (2048, 8), (0, 4)) if block >= least)
            lse = _launch_logsumexp(rows, block, warps // 2 if fixed else warps)
        else:
            lse = _launch_logsumexp(rows, MAX_BLOCK, 16)
        ctx.save_for_backward(rows, labels, lse)
        picked = rows.gather(1, labels.clamp_min(0)[:, None])[:, 0].float()
        return torch.where(labels != IGNORE, lse - picked, 0.0)

    @staticmethod
    def backward(ctx, dloss):
        rows, labels, lse = ctx.saved_tensors
        grad = (rows.float() - lse[:, None]).exp() - (torch.arange(rows.shape[1]) == labels[:, None]).float()
        return torch.where((labels != IGNORE)[:, None], grad * dloss[:, None], 0.0).to(rows.dtype), None, None


def _loss(logits, labels, fixed):
    assert logits.dim() == 3 and labels.shape == logits.shape[:2]
    assert ((labels == IGNORE) | ((labels >= 0) & (labels < logits.shape[2]))).all()
    return _CrossEntropy.apply(logits.flatten(0, 1), labels.flatten().long(), fixed).sum() / (labels != IGNORE).sum()


def bad(logits, labels):
    return _loss(logits, labels, False)


def ok(logits, labels):
    return _loss(logits, labels, True)


def _inputs(steps, vocab):
    torch.manual_seed(0)
    labels = torch.randint(vocab, (2, steps))
    labels[:, -1] = IGNORE
    return torch.randn(2, steps, vocab).bfloat16().requires_grad_(), labels


def example():
    return _inputs(16, 1024)


def _with_grads(fn, args, **options):
    args = [a.detach().clone().requires_grad_(a.requires_grad) for a in args]
    out = fn(*args, **options)
    upstream = torch.randn(out.shape, generator=torch.Generator().manual_seed(7)).to(out.dtype)
    return (out, *torch.autograd.grad(out, [a for a in args if a.requires_grad], upstream))


def _fails(fn, *args):
    try:
        fn(*args)
    except RuntimeError:
        return True
    return False


def trigger():
    for args in (example(), _inputs(4, 32768)):
        assert relative_error(_with_grads(ok, args), _with_grads(reference, args)) < 1e-2
    assert _fails(bad, *_inputs(4, 32768))
