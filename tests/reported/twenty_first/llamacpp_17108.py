"""ggml-org/llama.cpp#17108: the Vulkan integer matmul read out of bounds and gave wrong products at K = 576. It takes
four quantised blocks of 32 a step, and the last step ran past the end of the row.

Chosen: the report names only the reads and the failing shape; the place of the fault is inferred from the guards in a
later version of the shader. Both operands come as int8 with a scale a block; the blocks after a row are those of the
next row, and a read past the buffer gives zero; no batch and no split of K.
"""

import torch

from tests.reported.comparing import relative_error

BLOCK, STEP = 32, 4


def reference(a, a_scale, b, b_scale):
    left = a.float() * a_scale.float().repeat_interleave(BLOCK, 1)
    right = b.float() * b_scale.float().repeat_interleave(BLOCK, 1)
    return right @ left.T


def _stage(quants, scale, first, fixed):
    """The next STEP blocks of every row, addressed by their number in the buffer."""
    rows, per_row = scale.shape
    column = first + torch.arange(STEP)
    at = torch.arange(rows)[:, None] * per_row + column
    live = (column < per_row).expand_as(at) if fixed else at < rows * per_row
    at = at.where(live, 0)
    return quants.reshape(-1, BLOCK)[at].float() * live[..., None], scale.flatten()[at].float().where(live, 0)


def _kernel(a, a_scale, b, b_scale, fixed):
    k = a.shape[1]
    assert a.dtype == b.dtype == torch.int8 and b.shape[1] == k and k % BLOCK == 0
    assert a_scale.shape == (len(a), k // BLOCK) and b_scale.shape == (len(b), k // BLOCK)
    acc = torch.zeros(len(b), len(a))
    for first in range(0, k // BLOCK, STEP):
        (qa, da), (qb, db) = _stage(a, a_scale, first, fixed), _stage(b, b_scale, first, fixed)
        acc += (torch.einsum("nsk,msk->nms", qb, qa) * db[:, None] * da).sum(-1)
    return acc


def bad(a, a_scale, b, b_scale):
    return _kernel(a, a_scale, b, b_scale, False)


def ok(a, a_scale, b, b_scale):
    return _kernel(a, a_scale, b, b_scale, True)


def _inputs(k):
    torch.manual_seed(0)
    a, b = torch.randint(-8, 8, (16, k), dtype=torch.int8), torch.randint(-127, 128, (9, k), dtype=torch.int8)
    return a, torch.rand(16, k // BLOCK) / 8, b, torch.rand(9, k // BLOCK) / 127


def example():
    return _inputs(256)


def trigger():
    ragged = _inputs(576)
    for args in (example(), ragged):
        assert relative_error(ok(*args), reference(*args)) < 1e-5
    assert relative_error(bad(*ragged), reference(*ragged)) > 0.05
