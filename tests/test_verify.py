"""`verify` and `assert_conforms`, as a kernel's author calls them."""

import copy
import random
import warnings

import numpy
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from conformance import assert_conforms, verify
from conformance.torch_state import EVERYTHING

from .plain_kernels import RoundingOnce, randn, rms_norm, rounding_once, router, swiglu
from .support import alone, checks_of

pytestmark = [pytest.mark.quick, pytest.mark.usefixtures("seeded")]
FEW_SHAPES = ["odd", "long", "many", "search"]


class Doubles(torch.autograd.Function):
    """Its backward is 3% off."""

    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, gradient):
        return 2.06 * gradient


def test_a_sound_kernel_passes_and_the_verdict_lists_what_ran():
    verdict = verify(rounding_once(swiglu), swiglu, randn(2, 16, 64).unbind(), dtype=["fp16", torch.bfloat16])
    assert (verdict.ok, verdict.failures) == (True, [])
    for word in ("fp16", "bf16", "stepwise", "fused", "checkpoint", "odd_width (16×1031)", "zero_rows"):
        assert word in str(verdict)


def test_a_failure_comes_with_a_workaround_that_was_run():
    def overflows(x):
        return x / x.square().sum(-1, keepdim=True).add(1e-3).sqrt()

    with pytest.raises(AssertionError, match=r'(?s)on "(large|huge|offset)".*passes +when run in fp32.*def safely'):
        assert_conforms(overflows, overflows, (randn(16, 64),), dtype="fp16", skip=FEW_SHAPES)


def test_values_gradients_and_dtypes_are_each_judged():
    def wrong(kernel):
        return checks_of(alone(kernel, lambda x: 2 * x, (randn(16, 64),), dtype="bf16"))

    assert wrong(lambda x: 2 * x + 0.03) == {"forward"}
    assert wrong(Doubles.apply) == {"backward"}
    assert wrong(lambda x: 2 * x.float()) == {"dtype"}
    assert wrong(lambda x: x.mul_(2)) == {"inputs_untouched"}
    assert wrong(lambda x: 2 * x.as_strided(x.shape, (64, 1))) == {"strided"}


def test_the_defaults_are_the_tensors_dtypes_and_the_callers_autocast():
    seen = set()

    def kernel(x, weight):
        seen.add((x.dtype, weight.dtype, torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu")))
        return rms_norm(x, weight)

    with torch.autocast("cpu", torch.bfloat16):
        assert "fp16+fp32 · autocast bf16" in str(alone(kernel, rms_norm, (randn(16, 64).half(), randn(64))))
    assert seen == {(torch.float16, torch.float32, torch.bfloat16)}


def test_autocast_may_lower_a_product_but_not_a_sum():
    assert alone(F.linear, F.linear, (randn(16, 64), randn(32, 64)), autocast=["fp16", "bf16"]).ok
    lowered = alone(lambda a, b: (a + b).bfloat16().float(), torch.add, (randn(16, 64), randn(16, 64)), autocast="bf16")
    assert "forward" in checks_of(lowered)


def test_the_callers_choice_of_back_end_holds_for_the_kernel():
    seen = set()
    with sdpa_kernel(SDPBackend.MATH):
        assert alone(lambda x: seen.add(torch.backends.cuda.flash_sdp_enabled()) or x.sin(), torch.sin, randn(8)).ok
    assert seen == {False}


def test_modules_get_the_same_parameters_by_name_or_by_order_and_shape():
    class Norm(nn.Module):
        def __init__(self, uses_shift):
            super().__init__()
            self.gain, self.shift, self.uses_shift = (
                nn.Parameter(torch.rand(64)),
                nn.Parameter(torch.rand(64)),
                uses_shift,
            )

        def forward(self, x):
            return F.layer_norm(x, (64,), self.gain, self.shift + (self.uses_shift - 1) * self.shift.detach())

    assert verify(Norm(True), nn.LayerNorm(64), (randn(16, 64),), skip=FEW_SHAPES).ok
    # A new LayerNorm's bias is 0, which would hide this.
    assert "forward" in checks_of(verify(Norm(False), nn.LayerNorm(64), (randn(16, 64),), skip=FEW_SHAPES))
    assert "only the reference has bias" in str(alone(nn.RMSNorm(64), nn.LayerNorm(64), (randn(16, 64),)))


def test_a_modules_running_statistics_are_judged():
    reference = nn.BatchNorm1d(8)
    assert alone(RoundingOnce(reference), reference, (randn(32, 8),), dtype=["fp32", "bf16"]).ok
    verdict = alone(nn.BatchNorm1d(8, momentum=0.2), reference, (randn(32, 8),))
    assert {failure.tensor for failure in verdict.failures} == {"running_mean", "running_var"}


def test_everything_of_the_callers_is_left_as_it_was():
    def state():
        tensors = [x, x.grad, closed_over.grad, *kernel.state_dict().values(), *reference.state_dict().values()]
        generators = (torch.get_rng_state().tolist(), random.getstate(), numpy.random.get_state()[1].tolist())
        held = [(id(each), each.grad) for each in (*kernel.parameters(), *reference.parameters())]
        return [each.tolist() for each in tensors], generators, held, [each.read() for each in EVERYTHING]

    x, closed_over = randn(16, 8), randn(8)
    x.grad, closed_over.grad = torch.ones(16, 8), torch.ones(8)
    reference = nn.Sequential(nn.BatchNorm1d(8), nn.Dropout(0.2))
    kernel = copy.deepcopy(reference)
    with torch.no_grad(), torch.autocast("cpu"):
        before = state()
        verify(kernel, reference, (x,), dtype="bf16", skip=FEW_SHAPES)
        alone(lambda x: torch.set_default_dtype(torch.float64) or x.mul_(closed_over), lambda x: x * closed_over, (x,))
        assert state() == before


def test_a_library_op_is_judged():
    @torch.library.custom_op("conformance_tests::cube", mutates_args=())
    def cube(x: torch.Tensor) -> torch.Tensor:
        return torch.from_numpy(x.detach().numpy() ** 3)

    op = torch.ops.conformance_tests.cube
    assert alone(op, lambda x: x**3, (torch.randn(16, 64),)).ok
    cube.register_autograd(
        lambda ctx, gradient: 2 * gradient * ctx.saved_tensors[0] ** 2,
        setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
    )
    assert checks_of(alone(op, lambda x: x**3, (randn(16, 64),))) == {"backward"}


def test_nested_and_integer_results_are_judged():
    def swaps_experts(logits):
        return router(logits) | {"experts": router(logits)["experts"].flip(-1)}

    assert alone(rounding_once(router), router, (randn(64, 8),), dtype="bf16").ok
    (failure,) = alone(swaps_experts, router, (randn(64, 8),)).failures
    assert (failure.check, failure.tensor) == ("forward", "output['experts']")
    assert "not exact" in failure.message


def test_a_kernel_with_no_backward_passes_only_where_none_is_due():
    def kernel(x):
        return x.detach().sin()

    assert "only the forward pass" in str(verdict := alone(kernel, torch.sin, (torch.randn(16, 64),)))
    assert verdict.ok
    assert "backward: false" in str(verdict := alone(kernel, torch.sin, (randn(16, 64),)))
    assert not verdict.ok
    assert alone(kernel, torch.sin, (randn(16, 64),), skip=["backward"]).ok


@pytest.mark.parametrize("reference", [torch.add, lambda a, b: a + b])
def test_what_a_kernel_writes_to_out_is_judged(reference):
    def judged(alpha):
        def kernel(a, b, *, out):
            torch.add(a, b, alpha=alpha, out=out)

        args, kwargs = torch.randn(2, 16, 64).unbind(), {"out": torch.full((16, 64), torch.nan)}
        return verify(kernel, reference, args, kwargs, dtype="bf16", skip=FEW_SHAPES)

    assert judged(1).ok
    assert checks_of(judged(1.1)) == {"forward"}


def test_the_new_values_of_an_argument_that_is_updated_in_place_are_judged():
    def reference(x, residual):
        return residual.add_(x).sin()

    args = torch.randn(2, 16, 64).unbind()
    assert alone(reference, reference, args, in_place=["residual"]).ok
    (failure,) = alone(lambda x, residual: (x + residual).sin(), reference, args, in_place=[1]).failures
    assert failure.tensor == "residual"
    assert alone(lambda x: x.mul_(2), lambda x: 2 * x, (randn(16, 64),), in_place=[0]).ok


def test_a_random_op_is_judged_whether_or_not_it_draws_as_its_reference():
    def judged(kernel):
        return alone(kernel, lambda x: F.dropout(x, 0.25), (randn(16, 64),), dtype=["fp32", "bf16"])

    assert judged(lambda x: F.dropout(x, 0.25)).ok
    assert "forward" in checks_of(judged(lambda x: F.dropout(x, 0.25) * 0.75))
    verdict = judged(lambda x: x * (torch.rand(x.shape[::-1]).T > 0.25) / 0.75)
    assert verdict.ok
    assert "judged by its distribution" in str(verdict)


@pytest.mark.parametrize(
    ("reference", "words"),
    [
        (lambda x: x @ x, "the reference raised RuntimeError"),
        (lambda x: torch.from_numpy(numpy.sin(x.numpy())), "the reference does not run in fp64"),
        (lambda x: None, "the reference returns no tensor"),
    ],
)
def test_a_bad_reference_is_not_the_kernels_fault(reference, words):
    verdict = verify(torch.sin, reference, (torch.randn(16, 64),))
    assert (verdict.ok, verdict.failures) == (False, [])
    with pytest.raises(AssertionError, match=words):
        assert_conforms(torch.sin, reference, (torch.randn(16, 64),))


def test_a_kernel_that_refuses_the_example_does_not_pass():
    def kernel(x, weight):
        raise TypeError("this dtype is not supported")

    for dtype in ("bf16", "bf16+fp32"):
        assert not verify(kernel, rms_norm, (randn(16, 64), randn(64)), dtype=dtype, skip=FEW_SHAPES).ok


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"dtype": "bf61"}, "did you mean 'bf16'"),
        ({"dtype": []}, "dtype is empty"),
        ({"dtype": "bf16+fp32"}, "no argument is a weight"),
        ({"autocast": "fp32"}, "unknown autocast mode"),
        ({"floor": "fuse"}, "did you mean 'fused'"),
        ({"skip": ["stride"]}, "did you mean 'strided'"),
        ({"skip": "odd_widht"}, "did you mean 'odd_width'"),
        ({"fixed": ["upp"]}, "did you mean 'up'"),
        ({"in_place": [2]}, "no argument at position 2"),
        ({"args": torch.randn(2, 4, 4).double().unbind()}, "pass dtype="),
        ({"args": (1, 2)}, "no tensor"),
        ({"args": lambda rows=4: 1 / 0}, "makes the arguments raised ZeroDivisionError"),
        ({"kernel": Doubles}, "pass its .apply"),
        ({"reference": torch.ones(2)}, "not its result"),
    ],
)
def test_bad_input_is_named(settings, words):
    with pytest.raises((ValueError, TypeError), match=words):
        verify(**{"kernel": swiglu, "reference": swiglu, "args": randn(2, 16, 64).unbind()} | settings)


def test_a_reference_that_asks_for_a_promoted_dtype_conforms_to_itself():
    def widened(x):
        return x.to(torch.promote_types(x.dtype, torch.float32)).exp()

    assert not alone(widened, widened, (torch.randn(2, 40, requires_grad=True),), dtype="fp16").failures


@pytest.mark.quick
def test_gradients_pass_through_complex_numbers():
    """Their backward pass takes conjugates, which PyTorch only marks with a flag."""

    def rotated(x, angles):
        turned = torch.view_as_complex(x.view(8, 4, 2)) * torch.polar(torch.ones_like(angles), angles)
        return torch.view_as_real(turned).flatten(1)

    def by_hand(x, angles):
        even, odd, cos, sin = x[:, ::2], x[:, 1::2], angles.cos(), angles.sin()
        return torch.stack([even * cos - odd * sin, even * sin + odd * cos], -1).flatten(1)

    assert (verdict := alone(by_hand, rotated, (randn(8, 8), randn(8, 4)))).ok, verdict


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"dtypes": "bf16"}, "did you mean 'dtype'"),
        ({"in_place": True}, "in_place takes the names or positions of arguments; got a bool"),
        ({"fixed": torch.ones(2, 2)}, "fixed takes the names or positions of arguments; got a Tensor"),
    ],
)
def test_an_option_of_the_wrong_kind_names_its_cause(options, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        verify(torch.mul, torch.mul, (torch.randn(4, 8), torch.randn(4, 8)), **options)


def test_a_pass_claims_no_resolution_for_what_it_skipped():
    verdict = verify(lambda x: 2 * x, lambda x: x, (torch.randn(4, 8),), skip=["forward"], stress=False)
    assert "would notice" not in str(verdict)


@pytest.mark.filterwarnings("error")
def test_a_warning_counts_only_on_the_users_own_call():
    def kernel(x):
        if x.shape[-1] % 8 or not x.is_contiguous():
            warnings.warn("the slow path", stacklevel=1)
        return 2 * x

    assert (verdict := verify(kernel, lambda x: 2 * x, (torch.randn(8, 16),), effort=0.05)).ok, verdict
    assert verify(kernel, lambda x: 2 * x, (torch.randn(8, 15),), stress=False).failures
