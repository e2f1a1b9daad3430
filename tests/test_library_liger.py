"""Liger's known issues, shown without the suite. When one of these fails, the library may have been fixed."""

import functools
import importlib
import importlib.util
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch
import torch.nn.functional as F

from .test_library_faults import off_by

FAULTS = []
TARGET = torch.tensor([0, 1])


def fault(shows):
    """Lists a function that is given Liger's functional API, and says whether the fault is there."""
    FAULTS.append(shows)
    return shows


def leaf(*shape):
    return torch.randn(shape, requires_grad=True)


def changes(tensor, call):
    before = tensor.detach().clone()
    call()
    return not tensor.equal(before)


@fault
def norms_overwrite_the_upstream_gradient(liger):
    x, weight, upstream = leaf(2, 4), torch.ones(4), torch.randn(2, 4)
    outputs = [
        liger.liger_rms_norm(x, weight, 1e-5),
        liger.liger_fused_add_rms_norm(x, x, weight, 1e-5)[0],
        liger.liger_modulated_rms_norm(x, weight, weight),
        liger.liger_poly_norm(x, torch.ones(3), torch.tensor(0.0)),
    ]
    return all(changes(upstream, functools.partial(output.backward, upstream)) for output in outputs)


@fault
def cross_entropy_overwrites_the_logits(liger):
    logits = leaf(2, 4)
    return changes(logits, lambda: liger.liger_cross_entropy(logits, TARGET))


@fault
def cross_entropy_returns_transposed_logits_as_their_gradient(liger):
    logits = leaf(4, 2)
    liger.liger_cross_entropy(logits.T, TARGET).backward()
    return logits.grad.equal(logits)


@fault
def cross_entropy_is_wrong_on_expanded_logits(liger):
    logits = torch.arange(4.0, requires_grad=True).expand(2, 4)
    expected = F.cross_entropy(logits.double(), TARGET)
    return off_by(liger.liger_cross_entropy(logits, TARGET), expected) > 0.1


@fault
def a_first_block_at_minus_infinity_gives_nan(liger):
    logits, last = F.pad(torch.zeros(1, 4), (65536, 0), value=-torch.inf), torch.tensor([65539])
    assert F.cross_entropy(logits.double(), last).isfinite()
    return liger.liger_softmax(logits).isnan().all() and liger.liger_cross_entropy(logits, last).isnan()


@fault
def so_does_one_in_the_fused_cross_entropy_and_distance(liger):
    fused = importlib.import_module("liger_kernel.ops").LigerFusedCETVDFunction.apply
    logits = F.pad(torch.zeros(1, 4), (65536, 0), value=-torch.inf)
    return fused(logits, torch.zeros_like(logits), torch.tensor([65539]))[0].isnan()


@fault
def dyt_rounds_the_gradients_of_fp32_parameters(liger):
    alpha, bias = leaf(1), leaf(8)
    liger.liger_dyt(torch.randn(3, 8).half(), alpha, torch.ones(8), bias).backward(torch.randn(3, 8).half())
    return all(each.grad.equal(each.grad.half().float()) for each in (alpha, bias))


@fault
def group_norm_rounds_an_fp32_biass_gradient_to_bf16(liger):
    bias = leaf(2)
    liger.liger_group_norm(torch.randn(1, 2, 8).half(), leaf(2), bias, 2, 1, 1e-5).backward(torch.randn(1, 2, 8).half())
    return bias.grad.equal(bias.grad.bfloat16().float())


@fault
def multi_token_attention_raises_in_backward_under_autocast(liger):
    with torch.autocast("cpu", torch.float16):
        output = liger.liger_multi_token_attention(leaf(1, 1, 4, 4), leaf(1, 1, 1, 1))
    with pytest.raises(RuntimeError, match="expected scalar type"):
        output.backward(torch.ones_like(output))
    return True


@fault
def linear_cross_entropy_gives_no_weight_gradient_for_a_frozen_input(liger):
    weight = leaf(3, 4)
    liger.liger_fused_linear_cross_entropy(torch.randn(2, 4), weight, TARGET).backward()
    return weight.grad is None


@fault
def linear_cross_entropy_scales_a_second_backward_twice(liger):
    x, weight = leaf(2, 4), leaf(3, 4)
    (expected,) = torch.autograd.grad(3 * F.cross_entropy(x.double() @ weight.double().T, TARGET), x)
    loss = 3 * liger.liger_fused_linear_cross_entropy(x, weight, TARGET)
    torch.autograd.grad(loss, x, retain_graph=True)
    return off_by(torch.autograd.grad(loss, x)[0], 3 * expected) < 1e-5


@fault
def gated_units_overwrite_their_inputs_in_backward(liger):
    gates = {liger.liger_swiglu: leaf(2, 4), liger.liger_geglu: leaf(2, 4)}
    return all(changes(gate, unit(gate, leaf(2, 4)).sum().backward) for unit, gate in gates.items())


@fault
def geglu_overflows_behind_a_closed_gate(liger):
    gate, up = torch.tensor([[-20.0]]).half().requires_grad_(), torch.tensor([[40000.0]]).half()
    (expected,) = torch.autograd.grad(2 * F.gelu(gate.double(), approximate="tanh") * up, gate)
    return expected == 0 and torch.autograd.grad(2 * liger.liger_geglu(gate, up), gate)[0].isnan()


@fault
def ropes_overwrite_the_query_and_the_upstream_gradient(liger):
    llama4 = importlib.import_module("liger_kernel.ops").LigerLlama4RopeFunction.apply
    cos, sin = torch.rand(2, 3, 1, 3, 8)
    ropes = [
        lambda q, k: liger.liger_rope(q.transpose(1, 2), k.transpose(1, 2), cos[0], sin[0])[0].transpose(1, 2),
        lambda q, k: liger.liger_qwen2vl_mrope(q.transpose(1, 2), k.transpose(1, 2), cos, sin, [1, 1, 2])[0].transpose(
            1, 2
        ),
        lambda q, k: llama4(q, k, torch.rand(3, 4, 2))[0],
    ]
    q, k, upstream = leaf(1, 3, 2, 8), leaf(1, 3, 2, 8), torch.randn(1, 3, 2, 8)
    return all(
        changes(q, functools.partial(rope, q, k))
        and changes(upstream, functools.partial(rope(q, k).backward, upstream))
        for rope in ropes
    )


@fault
def embedding_ignores_the_padding_row(_):
    table = importlib.import_module("liger_kernel.transformers.experimental.embedding").LigerEmbedding(2, 4, 0)
    torch.nn.init.ones_(table.weight)
    return F.embedding(TARGET, table.weight, padding_idx=0).all() and not table(TARGET)[0].any()


@fault
def embedding_sums_its_gradient_in_half_precision(_):
    table = importlib.import_module("liger_kernel.transformers.experimental.embedding").LigerEmbedding(1, 128).half()
    table(torch.zeros(3000, dtype=torch.long)).sum().backward()
    return (table.weight.grad == 2048).all()


@fault
def group_norm_loses_the_variance_beside_a_large_mean(liger):
    x = 1000 + torch.randn(4, 2, 50)
    got, expected = liger.liger_group_norm(x, torch.ones(2), torch.zeros(2), 2, 1, 1e-5), F.group_norm(x.double(), 1)
    return off_by(got, expected) > 30 * off_by(F.group_norm(x, 1), expected)


@fault
def kl_div_gives_its_target_no_gradient(liger):
    target = torch.full((2, 4), 0.25, requires_grad=True)
    liger.liger_kl_div(leaf(2, 4), target).backward()
    return target.grad is None


@fault
def jsd_rounds_its_gradient_before_the_loss_scale(liger):
    student, teacher = torch.randn(2, 4, 60000).log_softmax(-1).half()
    x = student.double()
    expected = 16384 * x.exp() * (x - ((x.exp() + teacher.double().exp()) / 2).log()) / (2 * len(x))
    (got,) = torch.autograd.grad(16384 * liger.liger_jsd(student.requires_grad_(), teacher), student)
    return off_by(got, expected) > 10 * off_by(expected.half(), expected)


@fault
def relu_squared_swallows_nan(liger):
    x = torch.tensor([[torch.nan]])
    return x.relu().isnan() and liger.liger_relu_squared(x) == 0


def is_there(shows):
    torch.manual_seed(0)
    return bool(shows(importlib.import_module("conformance.cases.kernels.liger").functional))


@pytest.fixture(scope="module")
def interpreter():
    """A process of its own, since Triton reads the variable on import."""
    if not importlib.util.find_spec("liger_kernel"):
        pytest.skip("liger_kernel is not installed")
    with pytest.MonkeyPatch.context() as patch, ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        patch.setenv("TRITON_INTERPRET", "1")
        yield pool


@pytest.mark.parametrize("shows", FAULTS)
def test_liger(interpreter, shows):
    assert interpreter.submit(is_there, shows).result()
