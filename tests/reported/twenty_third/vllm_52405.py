"""vllm-project/vllm#52405: for every gated activation, the NVFP4 MoE backend folded the first matmul's dequantisation
scale into the scale of its output. The SiTU kernel already applies that scale itself, so it was applied twice. The fix
gives SiTU only the next layer's input scale.

Chosen: the first matmul and the activation, with tokens already grouped by expert, FP4 values held in bf16 and no
rounding of the result to FP4. The report does not define SiTU. Here it is SwiGLU with both linear factors capped by a
tanh, at 4 and 25. The example has SwiGLU, the backend's usual activation. Rests on the report's text alone.
"""

import torch

from tests.reported.comparing import relative_error


def _situ(gate, up):
    return 4 * (gate / 4).tanh() * gate.sigmoid() * 25 * (up / 25).tanh()


def reference(x, w, alpha, next_scale, activation):
    """x is [experts, tokens, hidden] and w [experts, 2 * width, hidden]. Both scales have one value an expert."""
    gate, up = (x.float() @ (w.float() * alpha.float()[:, None, None]).mT).chunk(2, -1)
    out = _situ(gate, up) if activation == "situ" else torch.nn.functional.silu(gate) * up
    return (out * next_scale.float()[:, None, None]).to(x.dtype)


def _kernel(x, w, alpha, next_scale, activation, fixed):
    assert activation in ("silu", "situ") and w.shape[1] % 2 == 0 and x.shape[::2] == w.shape[::2]
    assert alpha.shape == next_scale.shape == (len(w),)
    output_scale = next_scale if fixed and activation == "situ" else alpha * next_scale
    gate_scale, output_scale = alpha.float()[:, None, None], output_scale.float()[:, None, None]
    gate, up = (x.float() @ w.float().mT).chunk(2, -1)
    if activation == "situ":
        out = _situ(gate * gate_scale, up * gate_scale)
    else:
        out = torch.nn.functional.silu(gate * gate_scale) * up
    return (out * output_scale).to(x.dtype)


def bad(x, w, alpha, next_scale, activation):
    return _kernel(x, w, alpha, next_scale, activation, False)


def ok(x, w, alpha, next_scale, activation):
    return _kernel(x, w, alpha, next_scale, activation, True)


def example():
    torch.manual_seed(0)
    levels = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6]).bfloat16()
    x, w = (torch.cat([levels, -levels])[torch.randint(16, (4, rows, 128))] for rows in (8, 128))
    return x, w, torch.rand(4) * 0.01 + 0.005, torch.rand(4) + 0.5, "silu"


def trigger():
    situ = (*example()[:4], "situ")
    for args in (example(), situ):
        assert relative_error(ok(*args), reference(*args)) < 0.01
    assert relative_error(bad(*situ), reference(*situ)) > 0.05
