"""vllm-project/vllm#53668: the fused SwiGLU and MXFP8 quantiser flushed small activations to zero. It took each block's
exponent from the floor of log2 of the block's maximum, which puts that maximum between 1 and 2 and wastes about eight
binades of E4M3. The shared quantiser, which it is meant to equal, rounds up log2 of the maximum over 448.

Chosen: gate and up are the two halves of a row; the clamps and constants are the usual ones for this activation; the
outputs are the raw codes and exponent bytes; the block of mixed magnitudes is made up. Rests on the text alone, that of
the report and of the pull requests that follow it (#53674, #58089).
"""

import torch

from tests.reported.comparing import relative_error

BLOCK, ROWS, FP8_MAX = 32, 16, 448.0
TINY = torch.finfo(torch.float32).tiny


def reference(gate_up, alpha=1.702, beta=1.0, limit=7.0):
    gate, up = gate_up.float().chunk(2, -1)
    gate = gate.clamp(max=limit)
    act = (gate * torch.sigmoid(alpha * gate) * (up.clamp(-limit, limit) + beta)).unflatten(-1, (-1, BLOCK))
    exponent = (act.abs().amax(-1).clamp_min(TINY) / FP8_MAX).log2().ceil().clamp(-127, 127)
    codes = (act * torch.exp2(-exponent)[..., None]).clamp(-FP8_MAX, FP8_MAX)
    return codes.flatten(-2).to(torch.float8_e4m3fn), (exponent + 127).to(torch.uint8)


def _fused(gate_up, alpha, beta, limit, fixed):
    assert gate_up.dim() == 2 and gate_up.shape[1] % (2 * BLOCK) == 0
    rows, width = gate_up.shape[0], gate_up.shape[1] // 2
    codes = torch.empty(rows, width)
    scales = torch.empty(rows, width // BLOCK, dtype=torch.uint8)
    for r in range(0, rows, ROWS):
        tile = gate_up[r : r + ROWS].float().unflatten(1, (2, width // BLOCK, BLOCK))
        gate, up = tile[:, 0].clamp(max=limit), tile[:, 1].clamp(-limit, limit)
        act = gate * torch.sigmoid(alpha * gate) * (up + beta)
        top = act.abs().amax(-1).clamp_min(TINY)
        exponent = (top / FP8_MAX).log2().ceil() if fixed else top.log2().floor()
        byte = (exponent + 127).clamp(0, 254)
        codes[r : r + ROWS] = (act * torch.exp2(127 - byte)[..., None]).clamp(-FP8_MAX, FP8_MAX).flatten(1)
        scales[r : r + ROWS] = byte.to(torch.uint8)
    return codes.to(torch.float8_e4m3fn), scales


def bad(gate_up, alpha=1.702, beta=1.0, limit=7.0):
    return _fused(gate_up, alpha, beta, limit, False)


def ok(gate_up, alpha=1.702, beta=1.0, limit=7.0):
    return _fused(gate_up, alpha, beta, limit, True)


def example():
    torch.manual_seed(0)
    return (torch.randn(32, 512).bfloat16(),)


def trigger():
    assert relative_error(ok(*example()), reference(*example())) == 0
    gate_up = torch.zeros(1, 64).bfloat16()
    gate_up[0, :32] = 2.0**-9
    gate_up[0, 0] = 6.0
    want = reference(gate_up)
    assert relative_error(ok(gate_up), want) == 0
    assert (want[0].float() != 0).all() and (bad(gate_up)[0].float()[0, 1:] == 0).all()
