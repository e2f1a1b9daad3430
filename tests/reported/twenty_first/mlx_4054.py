"""ml-explore/mlx#4054: the Hadamard transform of size m * 2^k always built its power-of-two stage. For k = 0 that
stage has radix 1, its number of steps is 0 / 0, and the kernel failed to build.

Chosen: m is 1, 12 or 20 (28 is left out), with matrices from Paley's construction; one power-of-two stage; the failed
build is a ZeroDivisionError. The report's second fault, a read width that launches no threads, lies behind the first
and is left out.
"""

import torch

from tests.reported.comparing import raises_a, relative_error


def _split(size):
    m = next((m for m in (12, 20) if size % m == 0), 1)
    assert size > 0 and (size // m) & (size // m - 1) == 0
    return m, size // m


def _paley(m):
    h, prime = torch.ones(m, m), m - 1
    if m > 1:
        sign = torch.full((prime,), -1.0).index_fill(0, torch.arange(prime) ** 2 % prime, 1)
        h[1:, 0], h[1:, 1:] = -1, sign[(torch.arange(prime)[:, None] - torch.arange(prime)) % prime]
    return h


def reference(x):
    m, n = _split(x.shape[-1])
    h = _paley(m)
    for _ in range(n.bit_length() - 1):
        h = torch.kron(h, torch.tensor([[1.0, 1.0], [1.0, -1.0]]))
    return (x.float() @ h.T * x.shape[-1] ** -0.5).to(x.dtype)


def _kernel(x, fixed):
    m, n = _split(x.shape[-1])
    if m * n == 1:
        return x.clone()
    y = x.float().reshape(-1, m, n)
    if n > 1 or not fixed:
        log_n, log_radix = n.bit_length() - 1, min(n, 16).bit_length() - 1
        steps, rest = divmod(log_n, log_radix)
        for level in range(steps * log_radix + rest):
            low, high = y.reshape(-1, 2, 1 << level).unbind(1)
            y = torch.stack([low + high, low - high], 1).reshape(-1, m, n)
    return (_paley(m) @ y * (m * n) ** -0.5).reshape(x.shape).to(x.dtype)


def bad(x):
    return _kernel(x, False)


def ok(x):
    return _kernel(x, True)


def example():
    torch.manual_seed(0)
    return (torch.randn(4, 96),)


def trigger():
    for x in (*example(), torch.randn(3, 64), torch.randn(3, 12), torch.randn(3, 20)):
        assert relative_error(ok(x), reference(x)) < 1e-5 and relative_error(ok(x).norm(dim=1), x.norm(dim=1)) < 1e-5
    assert raises_a(ZeroDivisionError, bad, torch.randn(3, 12))
