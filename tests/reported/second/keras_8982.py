"""keras-team/keras#8982: batch norm updates the running variance with the biased estimate (1/N), which halves it for
batches of two.
"""

import torch
import torch.nn.functional as F

from tests.reported import as_batch_norm

op = "batch_norm"
cell = {"dtype": "fp32", "autocast": "off"}


def _kernel(faulty, input, running_mean, running_var, weight, bias, training, momentum, eps):
    with torch.autocast("cpu", enabled=False):
        x = input.float().contiguous()
        mean, var, w, b = (None if t is None else t.float().clone() for t in (running_mean, running_var, weight, bias))
        y = F.batch_norm(x, mean, var, w, b, training, momentum, eps)
        if training and running_var is not None and x.numel():
            with torch.no_grad():
                if faulty:
                    biased = x.transpose(0, 1).flatten(1).var(1, correction=0)
                    var = (1 - momentum) * running_var.float() + momentum * biased
                running_mean.copy_(mean)
                running_var.copy_(var)
        return y.to(input.dtype)


def bad(input, running_mean, running_var, weight=None, bias=None, training=False, momentum=0.1, eps=1e-5):
    return _kernel(True, input, running_mean, running_var, weight, bias, training, momentum, eps)


def ok(input, running_mean, running_var, weight=None, bias=None, training=False, momentum=0.1, eps=1e-5):
    return _kernel(False, input, running_mean, running_var, weight, bias, training, momentum, eps)


def trigger():
    torch.manual_seed(0)
    batches = torch.randn(500, 2, 3)

    def variance(f):
        mean, var = torch.zeros(3), torch.ones(3)
        for x in batches:
            f(x, mean, var, training=True, momentum=0.01, eps=1e-3)
        return var

    want = variance(F.batch_norm)
    assert torch.allclose(variance(ok), want, atol=1e-6)
    assert ((variance(bad) / want - 0.5).abs() < 0.02).all()


Bad, Ok = as_batch_norm(bad), as_batch_norm(ok)
