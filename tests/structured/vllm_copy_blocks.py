"""vLLM's copy_blocks for copy-on-write of cache blocks. Each row of the mapping is a source and a destination; the
destinations are fresh blocks, distinct from each other and from every source.
"""

import torch

in_place = ("key_cache", "value_cache")


def reference(key_cache, value_cache, block_mapping):
    for src, dst in block_mapping.tolist():
        key_cache[dst] = key_cache[src]
        value_cache[dst] = value_cache[src]
    return key_cache, value_cache


def ok(key_cache, value_cache, block_mapping):
    assert block_mapping.dtype == torch.int64 and key_cache.is_contiguous() and value_cache.is_contiguous()
    numel = key_cache[0].numel()
    for i in range(0, numel, 1024):
        lane = torch.arange(i, min(i + 1024, numel))
        src, dst = block_mapping[:, :1] * numel + lane, block_mapping[:, 1:] * numel + lane
        for cache in (key_cache.view(-1), value_cache.view(-1)):
            cache[dst] = cache[src]
    return key_cache, value_cache


def example(blocks=32, pairs=8, dim=64):
    torch.manual_seed(0)
    mapping = torch.randperm(blocks)[: 2 * pairs].view(pairs, 2).clone()
    return torch.randn(blocks, 2, dim // 8, 16, 8).half(), torch.randn(blocks, 2, dim, 16).half(), mapping
