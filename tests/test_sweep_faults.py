"""Each of the sweep's known issues, in plain PyTorch: half precision is far worse than fp32 that is rounded once."""

import contextlib

import pytest
import torch
import torch.nn.functional as F

from conformance.sweeping.sweep import known_issues

FP16, BF16, LONG = torch.float16, torch.bfloat16, 8192
ones, tensor, first = torch.ones, torch.tensor, torch.zeros(LONG, dtype=torch.long)


def noise(*shape, mean=0.0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))) + mean


def gradient(function):
    """With respect to its first argument."""

    def of_the_sum(x, *others):
        return torch.autograd.grad(function(x.requires_grad_(), *others).sum(), x)[0]

    return of_the_sum


def convolution(function, dims):
    return FP16, gradient(lambda w, x: function(x, w)), ones(1, 1, *[1] * dims), ones(LONG, 1, *[1] * dims)


def near_100(norm):
    return BF16, gradient(lambda x, w: norm(x, w).flatten()[0]), tensor([[[100, 100, 100, 100.5]]]), ones(1)


def sampled(function, dims):
    return BF16, function, noise(1, 1, *[40] * dims), noise(1, *[4] * dims, dims).tanh()


def adding_logarithms(function):
    return FP16, gradient(function), tensor([0.0]), tensor([11.2])


def normalised_backwards(x):
    return F.normalize(x, p=-1, dim=0)


# By operator: the dtype, a function, and its arguments.
FAULTS = {
    "index_add": (BF16, lambda x: x[:2].index_add(0, first, x), ones(LONG)),
    "put": (BF16, lambda x: x[:2].put(first, x, accumulate=True), ones(LONG)),
    "index_reduce.mean": (BF16, lambda x: x[:2].index_reduce(0, first, x, "mean"), noise(LONG, mean=5)),
    "take": (BF16, gradient(lambda x: x.take(first)), ones(2)),
    "pad.replicate_negative": (BF16, gradient(lambda x: F.pad(x, (LONG, -1), "replicate")), ones(1, 3)),
    "addbmm": (BF16, lambda x: x[0].addbmm(x, x), ones(LONG, 1, 1)),
    "adaptive_avg_pool3d": (BF16, lambda x: F.adaptive_avg_pool3d(x, (2, 1, 1)), ones(1, LONG, 1, 1)),
    "interpolate.area": (BF16, lambda x: F.interpolate(x, (2, 1, 1), mode="area"), ones(1, 1, LONG, 1, 1)),
    "bilinear": (BF16, gradient(lambda x, w: F.bilinear(x, x.detach(), w)), ones(1, 1), ones(LONG, 1, 1)),
    **{f"conv{dims}d": convolution(getattr(F, f"conv{dims}d"), dims) for dims in (1, 2, 3)},
    **{f"conv_transpose{dims}d": convolution(getattr(F, f"conv_transpose{dims}d"), dims) for dims in (1, 2, 3)},
    "scaled_dot_product_attention": (
        BF16,
        gradient(lambda v, q: F.scaled_dot_product_attention(q, v.detach(), v)),
        noise(1, 1, 3, 8),
        noise(1, 1, 16 * LONG, 8),
    ),
    "batch_norm": near_100(lambda x, w: F.batch_norm(x, None, None, w, training=True)),
    "group_norm": near_100(lambda x, w: F.group_norm(x, 1, w)),
    "instance_norm": near_100(lambda x, w: F.instance_norm(x, weight=w)),
    "layer_norm": near_100(lambda x, w: F.layer_norm(x, (4,), w.expand(4))),
    "nll_loss": (BF16, lambda x: F.nll_loss(x, first[:3]), tensor([[256], [0.5], [-256]])),
    "cross_entropy": (FP16, lambda x: F.cross_entropy(x, first), tensor([[0.0, 9]] * LONG)),
    "linear_cross_entropy": (
        FP16,
        lambda x, w: F.linear_cross_entropy(x, w, first),
        ones(LONG, 1),
        tensor([[0.0], [9]]),
    ),
    "multilabel_soft_margin_loss": (FP16, F.multilabel_soft_margin_loss, -9 * ones(1, LONG), ones(1, LONG)),
    "masked.mean": (FP16, lambda x: torch.masked.mean(x, 0, mask=x > 0), 9 * ones(LONG)),
    "nanmean": (FP16, torch.nanmean, 9 * ones(LONG)),
    "corrcoef": (FP16, torch.corrcoef, 4 * noise(2, LONG)),
    "cov": (FP16, torch.cov, 4 * noise(2, LONG)),
    "masked.std": (FP16, lambda x: torch.masked.std(x, 0, mask=x < 99), 4 * noise(LONG)),
    "masked.var": (FP16, lambda x: torch.masked.var(x, 0, mask=x < 99), 4 * noise(LONG)),
    "cosine_embedding_loss": (FP16, F.cosine_embedding_loss, tensor([[17.0, 0]]), tensor([[17.0, 9]]), ones(1)),
    "soft_margin_loss": (FP16, F.soft_margin_loss, tensor([-12.0]), ones(1)),
    "logaddexp": adding_logarithms(torch.logaddexp),
    "masked.logaddexp": adding_logarithms(torch.masked.logaddexp),
    "linalg.vector_norm": (FP16, gradient(lambda x: torch.linalg.vector_norm(x, 6)), 4 * ones(LONG)),
    "normalize": (FP16, lambda x: gradient(normalised_backwards)(x)[1], tensor([0.003, 1])),
    "log_softmax": (BF16, lambda x: x.log_softmax(0)[0], tensor([0.0, -6])),
    "masked.log_softmax": (BF16, lambda x: torch.masked.log_softmax(x, 0)[0], tensor([0.0, -6])),
    "grid_sampler_2d": sampled(lambda x, grid: torch.grid_sampler_2d(x, grid, 0, 0, False), 2),
    "grid_sampler_3d": sampled(lambda x, grid: torch.grid_sampler_3d(x, grid, 0, 0, False), 3),
    "grid_sample": sampled(lambda x, grid: F.grid_sample(x, grid, align_corners=False), 2),
    "cdist": (BF16, lambda x: torch.cdist(x, x, compute_mode="use_mm_for_euclid_dist"), noise(4, 2, mean=20)),
    "histc": (BF16, lambda x: x.histc(2, 0, 3), ones(LONG)),
    "logit": (BF16, lambda x: x.logit(0.49), ones(1)),
    "matrix_exp": (BF16, torch.matrix_exp, 3 * noise(2, 4, 4)),
}


# With the first of the published versions that has one.
WITHOUT_BACKWARD = {
    "smooth_l1_loss": (lambda x: F.smooth_l1_loss(x, x.detach()), "2.14"),
    "special.i1": (torch.special.i1, "2.16"),
    "special.i1e": (torch.special.i1e, "2.16"),
}


def off_by(got, expected):
    return ((got.double() - expected).norm() / expected.norm()).nan_to_num(1, 1).item()


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", FAULTS)
def test_half_precision_loses_more_than_one_rounding(name, monkeypatch):
    half, function, *args = FAULTS[name]
    if name.startswith("conv"):
        monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    if name == "linear_cross_entropy" and not hasattr(F, name):
        pytest.skip("this torch lacks it")
    got, in_fp32, expected = (
        function(*(each.to(half).to(t) for each in args)) for t in (half, torch.float32, torch.float64)
    )
    assert off_by(got, expected) > 3 * max(off_by(in_fp32.to(half), expected), torch.finfo(half).eps / 4)


@pytest.mark.skipif(not hasattr(torch.linalg, "polar"), reason="this torch lacks it")
def test_polar_cannot_go_back_under_autocast():
    with torch.autocast("cpu"):
        factor, _ = torch.linalg.polar(noise(3, 3).bfloat16().requires_grad_())
    with pytest.raises(NotImplementedError, match="BFloat16"):
        factor.sum().backward()


def test_nll_loss_adds_up_its_weights_in_half():
    mean = gradient(lambda x, weight: F.nll_loss(x, torch.arange(4), weight))
    assert mean(ones(4, 4, dtype=BF16), tensor([256, 0.5, -256, 1], dtype=BF16))[3, 3] == -1  # and not -1 / 1.5


@pytest.mark.skipif(torch.__version__ < "2.16", reason="this torch has no such backward")
def test_the_gradient_of_i1e_cancels():
    got, expected = (gradient(torch.special.i1e)(tensor([1.5], dtype=each)) for each in (FP16, torch.float64))
    assert off_by(got, expected) > 0.05


@pytest.mark.parametrize("dims", [1, 2])
def test_adaptive_max_pool_rounded_its_indices(dims):
    x = torch.zeros(1, 1, *[1] * (dims - 1), 4098, dtype=FP16)
    x[..., -1] = 1
    _, index = getattr(F, f"adaptive_max_pool{dims}d")(x, (*[1] * (dims - 1), 2), return_indices=True)
    assert (index.flatten()[-1].item() != 4097) == (torch.__version__ < "2.14")


@pytest.mark.parametrize("name", WITHOUT_BACKWARD)
def test_backward_lacked_a_kernel(name):
    function, mended = WITHOUT_BACKWARD[name]
    loss = function(ones(2, dtype=FP16, requires_grad=True)).sum()
    with pytest.raises(RuntimeError, match="Half") if torch.__version__ < mended else contextlib.nullcontext():
        loss.backward()


def test_every_known_issue_is_shown_here():
    listed = {op.removeprefix("nn.functional.") for issue in known_issues() for op in issue.entry.op}
    assert listed == {*FAULTS, *WITHOUT_BACKWARD, "linalg.polar", "adaptive_max_pool1d", "adaptive_max_pool2d"}
