"""How a `trigger` holds a kernel against its reference in fp64, without the suite."""

import torch


def outputs_and_gradients(fn, args):
    out = fn(*args)
    out = out if isinstance(out, tuple) else (out,)
    rng = torch.Generator().manual_seed(1)
    upstream = [torch.randn(o.shape, generator=rng).bfloat16().to(o.dtype) for o in out]
    leaves = [a for a in args if torch.is_tensor(a) and a.requires_grad]
    return *out, *torch.autograd.grad(out, leaves, upstream, allow_unused=True)


def gradients_agree(reference, fn, args, tol):
    want = outputs_and_gradients(reference, [a.double() if torch.is_tensor(a) else a for a in args])
    pairs = zip(outputs_and_gradients(fn, args), want, strict=True)
    return all(g is not None and torch.allclose(g.double(), w, rtol=tol, atol=tol) for g, w in pairs)


def outputs_agree(reference, fn, args, tol, atol=None):
    want = reference(*(a.double() if torch.is_tensor(a) and a.is_floating_point() else a for a in args))
    got = fn(*args)
    pairs = zip(got, want, strict=True) if isinstance(got, tuple) else [(got, want)]
    atol = tol if atol is None else atol
    return all(g.shape == w.shape and torch.allclose(g.double(), w.double(), tol, atol, True) for g, w in pairs)


def output_error(reference, fn, args):
    want = reference(*(a.double() if torch.is_tensor(a) and a.is_floating_point() else a for a in args))
    return ((fn(*args) - want).abs().max() / want.abs().max()).item()


def worst_error(reference, fn, args, grad):
    """The worst relative error over the output and the gradients."""
    wide = [a.detach().double().requires_grad_(a.requires_grad) if a.is_floating_point() else a for a in args]
    results = []
    for f, xs in ((fn, args), (reference, wide)):
        out = f(*xs)
        results.append([out, *torch.autograd.grad(out, [x for x in xs if x.requires_grad], grad.to(out.dtype))])
    return torch.stack([(a - b).abs().max() / b.abs().max() for a, b in zip(*results, strict=True)]).max().item()


def raises(kernel, args):
    return raises_a((AssertionError, RuntimeError, TypeError, ValueError), kernel, *args)


def are_close(got, want, tol):
    return got.shape == want.shape and torch.allclose(got.float(), want.float(), rtol=tol, atol=tol)


def raises_a(error, fn, *args):
    try:
        fn(*args)
    except error:
        return True
    return False


def with_gradients(fn, args, **options):
    """The output, then the gradient of every argument that needs one."""
    out = fn(*args, **options)
    upstream = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).to(out.dtype)
    leaves = [a for a in args if torch.is_tensor(a) and a.requires_grad]
    return (out.detach(), *torch.autograd.grad(out, leaves, upstream))


def relative_error(got, want):
    """The largest difference over the largest expected magnitude. A NaN counts as infinite."""
    if isinstance(want, tuple | list):
        return max(relative_error(g, w) for g, w in zip(got, want, strict=True))
    assert (got.shape, got.dtype) == (want.shape, want.dtype)
    got, want = (each.detach().to(torch.cdouble if each.is_complex() else torch.double) for each in (got, want))
    return ((got - want).abs().max() / want.abs().max().clamp_min(1e-30)).nan_to_num(float("inf")).item()


def is_near(got, want, tol):
    """Relative to the largest expected magnitude. NaN is never near."""
    error = (got.double() - want.double()).abs().max()
    return got.shape == want.shape and bool(error <= tol * want.double().abs().max())
