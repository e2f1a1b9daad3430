"""vllm-project/vllm#34798: with prefix caching, the Mamba1 selective scan cut its tokens into chunks from the first
new token and saved the state after each. If the call resumed in the middle of a cache block, the chunks did not end
where the blocks did, so a completed block held the state of another position.

Chosen: one sequence; its cache blocks lie in order in `states`, and the scan resumes from the block of the last
computed token; no skip term or gate; a block of 16 in the example. Rests on the report's text alone.
"""

import torch

from tests.reported.comparing import relative_error

in_place = ("states",)


def reference(u, delta, a, b, c, states, num_computed, block_size):
    state = states[(num_computed - 1) // block_size].float() if num_computed else torch.zeros(a.shape)
    out = torch.empty_like(u)
    for t in range(u.shape[1]):
        step = delta[:, t, None].float()
        state = (step * a.float()).exp() * state + step * u[:, t, None].float() * b[:, t].float()
        out[:, t] = state @ c[:, t].float()
        states[(num_computed + t) // block_size] = state
    return out


def _kernel(u, delta, a, b, c, states, num_computed, block_size, fixed):
    length = u.shape[1]
    assert block_size > 0 and num_computed >= 0 and num_computed + length <= len(states) * block_size
    state = states[(num_computed - 1) // block_size].float() if num_computed else torch.zeros(a.shape)
    first = block_size - num_computed % block_size if fixed else block_size
    edges, out = [0, *range(first, length, block_size), length], torch.empty_like(u)
    for chunk, (start, end) in enumerate(zip(edges, edges[1:])):
        step = delta[:, None, start:end].float()
        gain = (step * a.float()[..., None]).exp()
        value = step * u[:, None, start:end].float() * b[:, start:end].float()
        for shift in (1 << i for i in range((end - start - 1).bit_length())):
            value[..., shift:] += gain[..., shift:] * value[..., :-shift]
            gain[..., shift:] = gain[..., shift:] * gain[..., :-shift]
        value += gain * state[..., None]
        out[:, start:end], state = (value * c[:, start:end].float()).sum(1), value[..., -1]
        states[(num_computed + end - 1) // block_size if end == length else num_computed // block_size + chunk] = state
    return out


def bad(u, delta, a, b, c, states, num_computed, block_size):
    return _kernel(u, delta, a, b, c, states, num_computed, block_size, False)


def ok(u, delta, a, b, c, states, num_computed, block_size):
    return _kernel(u, delta, a, b, c, states, num_computed, block_size, True)


def example():
    torch.manual_seed(0)
    return (
        torch.randn(8, 48),
        torch.rand(8, 48) / 2,
        -torch.rand(8, 4) / 2,
        torch.randn(4, 48),
        torch.randn(4, 48),
        torch.randn(6, 8, 4),
        0,
        16,
    )


def trigger():
    def run(f, num_computed):
        args = example()[:6]
        return f(*args, num_computed, 16), args[5]

    for num_computed in (0, 13, 16):
        assert relative_error(run(ok, num_computed), run(reference, num_computed)) < 1e-5
    assert relative_error(run(bad, 13), run(reference, 13)) > 0.1
