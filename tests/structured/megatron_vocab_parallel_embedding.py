"""One rank of Megatron's vocabulary-parallel embedding: ids outside the shard give zeros, and the weight gradient
accumulates in fp32.
"""

import torch
import torch.nn.functional as F

kwargs = {"vocab_start": 256, "vocab_end": 512}


def reference(ids, weight, vocab_start, vocab_end):
    outside = (ids < vocab_start) | (ids >= vocab_end)
    out = F.embedding((ids - vocab_start).masked_fill(outside, 0), weight.float())
    return out.masked_fill(outside[..., None], 0).to(weight.dtype)


class ShardEmbedding(torch.autograd.Function):
    @staticmethod
    def forward(ctx, ids, weight, start):
        local = ids - start
        mine = (local >= 0) & (local < weight.shape[0])
        out = weight.new_zeros(*ids.shape, weight.shape[1])
        out[mine] = weight[local[mine]]
        ctx.save_for_backward(local, mine)
        ctx.shape = weight.shape
        return out

    @staticmethod
    def backward(ctx, grad):
        local, mine = ctx.saved_tensors
        acc = torch.zeros(ctx.shape, dtype=torch.float32, device=grad.device)
        return None, acc.index_add_(0, local[mine], grad[mine].float()).to(grad.dtype), None


def ok(ids, weight, vocab_start, vocab_end):
    assert weight.dim() == 2 and weight.shape[0] == vocab_end - vocab_start and weight.is_contiguous()
    assert ids.dtype in (torch.int32, torch.int64)
    return ShardEmbedding.apply(ids, weight, vocab_start)


def example():
    torch.manual_seed(0)
    return torch.randint(0, 1024, (4, 64)), torch.randn(256, 64).bfloat16().requires_grad_()
