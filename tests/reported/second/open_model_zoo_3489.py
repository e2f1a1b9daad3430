"""openvinotoolkit/open_model_zoo#3489: softmax exponentiates its logits without shifting them by their maximum, so
large ones give NaN.

Chosen: the last axis, and logits near 100 for the trigger.
"""

import torch

cell = {"dtype": "fp32", "autocast": "off"}


def reference(logits):
    return torch.softmax(logits, -1)


def example(rows=16, classes=64):
    return (torch.randn(rows, classes, requires_grad=True),)


def _kernel(faulty, logits):
    with torch.autocast("cpu", enabled=False):
        x = logits.float()
        if not faulty and x.numel():
            x = x - x.detach().amax(-1, keepdim=True)
        e = x.exp()
        return (e / e.sum(-1, keepdim=True)).to(logits.dtype)


def bad(logits):
    return _kernel(True, logits)


def ok(logits):
    return _kernel(False, logits)


def trigger():
    torch.manual_seed(0)
    x = torch.randn(4, 10)
    x[:, 3] = 100
    assert torch.allclose(ok(x), reference(x))
    assert bad(x).isnan().any()
