"""What a further candidate costs a `Judge`: python -m benchmarks.judge_cost

The target is three times the candidate's own time on the same inputs, plus one assert_close of each result.
"""

import time

import torch
import torch.nn.functional as F
from tabulate import tabulate

from conformance import Judge


def rms_norm(x, weight):
    return (x.float() * x.float().square().mean(-1, keepdim=True).add(1e-6).rsqrt() * weight).to(x.dtype)


def tensors(*shapes):
    return tuple(torch.randn(shape).bfloat16().requires_grad_() for shape in shapes)


PROBLEMS = {
    "SwiGLU 16×64": (lambda a, b: (F.silu(a.float()) * b).to(a.dtype), lambda a, b: F.silu(a) * b, [(16, 64)] * 2),
    "RMSNorm 16×64": (rms_norm, lambda x, weight: F.rms_norm(x, weight.shape, weight, 1e-6), [(16, 64), (64,)]),
    "RMSNorm 1024×4096": (rms_norm, lambda x, w: F.rms_norm(x, w.shape, w, 1e-6), [(1024, 4096), (4096,)]),
}


def seconds(work, *args, **kwargs):
    started = time.perf_counter()
    result = work(*args, **kwargs)
    return time.perf_counter() - started, result


def target(judge, kernel):
    """Each call that the judge makes is made again, with a plain test's backward pass and comparisons."""
    calls = []

    def recording(*args):
        calls.append([(each.detach().clone(), each.requires_grad and torch.is_grad_enabled()) for each in args])
        return kernel(*args)

    judge(recording)
    own = comparing = 0
    for call in calls:
        args = [each.requires_grad_(has_gradient) for each, has_gradient in call]
        taken, output = seconds(kernel, *args)
        own += taken + (seconds(output.backward, torch.ones_like(output))[0] if output.requires_grad else 0)
        for result in (output.detach(), *(each.grad for each in args if each.grad is not None)):
            comparing += seconds(torch.testing.assert_close, result, result.clone(), equal_nan=True)[0]
    return 3 * own + comparing


if __name__ == "__main__":
    torch.manual_seed(0)
    torch.set_num_threads(1)
    rows = []
    for name, (kernel, reference, shapes) in PROBLEMS.items():
        judge = Judge(reference, tensors(*shapes))
        (first, verdict), (further, _) = seconds(judge, kernel), seconds(judge, kernel)
        assert verdict.ok, verdict
        judge(wrong := lambda *args, kernel=kernel: 1.1 * kernel(*args), first=True)
        rows.append(
            [name, further / first, further / target(judge, kernel), seconds(judge, wrong, first=True)[0] / first]
        )
    print(tabulate(rows, ["Problem", "Of the first", "Of the target", "A wrong one, of the first"], "github", ".3f"))
