"""A module is judged on its own buffers and packed weights, and shares only plain parameters."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from conformance import verify

from .plain_kernels import randn
from .support import alone, checks_of, not_judged, text_of

pytestmark = [pytest.mark.quick, pytest.mark.usefixtures("seeded")]
FEW_SHAPES = ["usual", "odd", "long", "many", "cancel", "search"]


class Holding(nn.Module):
    """Its forward pass is `code(self, ...)`."""

    def __init__(self, code, **tensors):
        super().__init__()
        self.code = code
        for name, tensor in tensors.items():
            setattr(self, name, tensor if isinstance(tensor, nn.Parameter) else nn.Buffer(tensor))

    def forward(self, *args):
        return self.code(self, *args)


def frozen(tensor):
    return nn.Parameter(tensor.detach().clone(memory_format=torch.contiguous_format), requires_grad=False)


def learned(tensor):
    return frozen(tensor).requires_grad_()


def test_a_wrong_table_fails_and_is_named():
    def alibi(slopes):
        return Holding(lambda m, x: x - m.slopes * torch.arange(len(x))[:, None], slopes=slopes)

    slopes = 2 ** -torch.arange(1.0, 9)
    assert alone(alibi(slopes.clone()), alibi(slopes), (randn(16, 8),), dtype="fp32").ok
    verdict = alone(alibi(slopes * 2), alibi(slopes), (randn(16, 8),))
    assert checks_of(verdict) == {"forward"}
    assert "slopes has other values in the kernel" in text_of(verdict)


def test_a_table_that_the_kernel_holds_in_half_precision_stays_so():
    def rotary(frequencies):
        return Holding(lambda m, x: x * (torch.arange(len(x))[:, None] * m.f.float()).cos().to(x.dtype), f=frequencies)

    frequencies, args = 1e4 ** -torch.linspace(0, 1, 16), (torch.randn(512, 16).bfloat16(),)
    assert alone(rotary(frequencies), rotary(frequencies), args).ok
    assert "f is bfloat16 [16] in the kernel" in text_of(
        alone(rotary(frequencies.bfloat16()), rotary(frequencies), args)
    )


def test_running_statistics_that_differ_are_not_replaced():
    reference = nn.BatchNorm1d(8)
    reference(torch.randn(32, 8) + 3)
    assert alone(copy.deepcopy(reference).eval(), reference.eval(), (randn(16, 8),), dtype=["fp32", "fp16"]).ok
    assert "running_mean has other values" in text_of(alone(nn.BatchNorm1d(8).eval(), reference, (randn(16, 8),)))


@pytest.mark.parametrize("keep", [frozen, torch.clone], ids=["parameter", "buffer"])
@pytest.mark.parametrize("width", [32, 48])
def test_a_transposed_weight_is_left_as_it_is(keep, width):
    reference, args = nn.Linear(32, width, bias=False), (randn(16, 32),)
    packed = keep(reference.weight.detach().T.contiguous())
    assert verify(Holding(lambda m, x: x @ m.weight, weight=packed), reference, args, dtype="bf16", skip=FEW_SHAPES).ok
    forgetful = Holding(lambda m, x: x @ m.weight.view(width, 32).T, weight=packed)
    assert "forward" in checks_of(alone(forgetful, reference, args))


def test_a_weight_in_tiles_or_with_a_folded_scale_is_left_as_it_is():
    reference, args = nn.Linear(32, 32, bias=False).requires_grad_(False), (randn(16, 32),)

    def tiled(weight):
        return weight.view(4, 8, 4, 8).transpose(1, 2).reshape(32, 32)

    def untiled(weight):
        return weight.view(4, 4, 8, 8).transpose(1, 2).reshape(32, 32)

    def kernel(weight, read):
        return Holding(lambda m, x: F.linear(x, read(m.weight)), weight=frozen(weight))

    for weight, read in ((tiled(reference.weight), untiled), (reference.weight * 8, lambda each: each / 8)):
        assert alone(kernel(weight, read), reference, args, dtype=["fp32", "bf16"]).ok
        assert not alone(kernel(weight, torch.clone), reference, args).ok


def test_the_gradient_of_joined_weights_is_judged():
    reference = Holding(
        lambda m, x: F.silu(x @ m.gate.T) * (x @ m.up.T), gate=learned(randn(8, 32)), up=learned(randn(8, 32))
    )

    def kernel(through):
        def fused(m, x):
            gate, up = (x @ through(m.both)).chunk(2, -1)
            return F.silu(gate) * up

        return Holding(fused, both=learned(torch.cat([reference.gate, reference.up]).T))

    assert alone(kernel(torch.clone), reference, (randn(16, 32),), dtype=["fp32", "bf16"]).ok
    halved = alone(kernel(lambda each: (each + each.detach()) / 2), reference, (randn(16, 32),))
    assert {(each.check, each.tensor) for each in halved.failures} == {("backward", "kernel.both")}


def test_weights_whose_gradients_cannot_be_compared_do_not_pass():
    reference = Holding(lambda m, x: x * m.scale, scale=learned(torch.rand(32) + 1))
    kernel = Holding(lambda m, x: x * m.log_scale.exp().flatten(), log_scale=learned(reference.scale.log().view(4, 8)))
    assert "their gradients cannot be compared" in not_judged(alone(kernel, reference, (randn(16, 32),)))
    assert alone(kernel, reference, (randn(16, 32),), skip=["backward"]).ok


def quantised(linear, error=1):
    scale = linear.weight.detach().abs().amax(1, keepdim=True) / 127
    codes = (linear.weight.detach() / scale).round().to(torch.int8)
    kernel = Holding(
        lambda m, x: F.linear(x, (m.weight * m.scale).to(x.dtype)), weight=frozen(codes), scale=scale * error
    )
    return kernel, codes * scale


def test_integer_weights_are_judged_as_they_are():
    reference, args = nn.Linear(32, 16, bias=False), (randn(16, 32),)
    (sound, weight), (faulty, _) = quantised(reference), quantised(reference, 1.25)
    reference.weight.data = weight
    for each in (reference, lambda x: F.linear(x, weight.to(x.dtype))):
        assert verify(sound, each, args, dtype=["fp32", "bf16"], skip=FEW_SHAPES).ok
        assert "forward" in checks_of(alone(faulty, each, args, dtype="bf16"))
    assert "weight is int8 [16, 32] in the kernel" in text_of(alone(faulty, reference, args))


class Special(nn.Parameter):
    pass


def test_a_subclass_keeps_its_values_and_has_its_gradient_judged():
    reference = Holding(lambda m, x: x * m.weight, weight=learned(randn(32)))

    def judged(weight, through=torch.clone):
        kernel = Holding(lambda m, x: x * through(m.weight), weight=Special(weight.detach().clone()))
        verdict = alone(kernel, reference, (randn(16, 32),), dtype=["fp32", "bf16"])
        assert kernel.weight.grad is None
        return verdict

    assert judged(reference.weight).ok
    assert "weight is of the class Special" in text_of(judged(reference.weight * 2))
    assert checks_of(judged(reference.weight, lambda each: (each + each.detach()) / 2)) == {"backward"}


@pytest.mark.parametrize(
    "lay_out", [lambda w: w.T.contiguous().T, lambda w: F.pad(w, (0, 8))[:, :32]], ids=["by column", "padded"]
)
def test_a_shared_weight_keeps_the_kernels_strides(lay_out):
    weight, seen = nn.Parameter(lay_out(torch.randn(16, 32))), set()
    kernel = Holding(lambda m, x: seen.add(m.weight.stride()) or F.linear(x, m.weight), weight=weight)
    assert alone(kernel, nn.Linear(32, 16, bias=False), (randn(8, 32),), dtype=["fp32", "bf16"]).ok
    assert seen == {weight.stride()}


def test_a_function_that_holds_a_modules_weight_is_not_blamed_for_missing_its_changes():
    reference = nn.Linear(32, 16, bias=False)
    weight = reference.weight
    assert verify(lambda x: x @ weight.T, reference, (randn(8, 32),), skip=FEW_SHAPES).ok
    halved = alone(lambda x: x @ (weight + weight.detach()).T / 2, reference, (randn(8, 32),))
    assert {each.tensor for each in halved.failures} == {"weight"}


def test_a_kernel_may_wrap_its_reference():
    reference = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8))
    assert alone(nn.Sequential(reference), reference, (randn(32, 8),)).ok


def test_an_integer_buffer_is_compared():
    class Uncounted(nn.BatchNorm1d):
        def forward(self, x):
            return F.batch_norm(x, self.running_mean, self.running_var, self.weight, self.bias, True)

    assert {each.tensor for each in alone(Uncounted(8), nn.BatchNorm1d(8), (randn(32, 8),)).failures} == {
        "num_batches_tracked"
    }
    (without := Uncounted(8)).num_batches_tracked = None
    assert (verdict := alone(without, nn.BatchNorm1d(8), (randn(32, 8),))).ok
    assert "updates of num_batches_tracked are not judged" in text_of(verdict)


def test_running_statistics_that_the_kernel_lacks_are_missed():
    verdict = alone(nn.BatchNorm1d(8, track_running_stats=False), nn.BatchNorm1d(8), (randn(32, 8),))
    assert (verdict.ok, "only the reference has running_mean" in text_of(verdict)) == (False, True)


def warming_up(m, x):
    m.steps = getattr(m, "steps", 0) + 1
    return x * m.weight * m.steps


def averaging(m, x, rate=0.1):
    m.mean = m.mean.lerp(x.detach().mean(0), rate)
    return x - m.mean


def clipping(m, x):
    with torch.no_grad():
        m.weight.clamp_(-1, 1)
    return x * m.weight


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.utils.spectral_norm(nn.Linear(16, 8)),
        lambda: Holding(warming_up, weight=learned(randn(16))),
        lambda: Holding(averaging, mean=torch.zeros(16)),
        lambda: Holding(clipping, weight=learned(randn(16))),
    ],
    ids=["power iteration", "counter", "rebound buffer", "clipped weight"],
)
def test_a_module_that_updates_itself_conforms_to_its_copy(make):
    with torch.no_grad():
        kernel = copy.deepcopy(reference := make())
    before = copy.deepcopy(kernel.state_dict())
    assert (verdict := verify(kernel, reference, (randn(12, 16),), skip=FEW_SHAPES)).ok, verdict
    assert all(each.equal(before[name]) for name, each in kernel.state_dict().items())


def test_an_update_of_a_weight_is_compared():
    weight = learned(3 * randn(16))
    verdict = alone(
        Holding(lambda m, x: x * m.weight.clamp(-1, 1), weight=weight),
        Holding(clipping, weight=weight),
        (randn(12, 16),),
    )
    assert ("forward", "weight") in {(each.check, each.tensor) for each in verdict.failures}


def test_a_sparse_gradient_is_judged():
    reference, args = nn.EmbeddingBag(50, 8, sparse=True), (torch.randint(50, (4, 6)),)
    assert alone(nn.EmbeddingBag(50, 8, sparse=True), reference, args).ok
    halved = Holding(
        lambda m, ids: (lambda y: (y + y.detach()) / 2)(F.embedding(ids, m.weight, sparse=True).mean(1)),
        weight=learned(reference.weight),
    )
    assert checks_of(alone(halved, reference, args)) == {"backward"}


def test_check_keeps_a_classs_buffers_and_builds_it_under_the_references_seed(lab, project):
    code = """
        import torch

        class Noisy(torch.nn.Module):
            def __init__(self, size=1):
                super().__init__()
                self.register_buffer("noise", size * torch.randn(8))

            def forward(self, x):
                return x + self.noise

        reference, example, louder = Noisy(), (torch.randn(4, 8),), Noisy(2)
    """
    op = project.write("noisy.py", code)
    assert lab.cell(str(op), f"{op}:Noisy", dtype="bf16").status == "pass"
    assert "noise has other values" in lab.cell(str(op), f"{op}:louder", dtype="bf16").leads["state"]
