"""Stock PyTorch's faults on XLA, in plain code, and the matrix's verdict on some of them. `nox -s xla` runs these."""

import importlib.util
import os
import signal
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch.nn.utils.rnn import pack_padded_sequence

from conformance import cases
from conformance.matrix.load import load_matrix

from .support import ROOT, failed_checks, messages

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("torch_xla"), reason="needs torch_xla")
BF16, FP16 = torch.bfloat16, torch.float16


def on_xla(values, dtype=torch.float32):
    return torch.as_tensor(values).to(dtype).to("xla").requires_grad_()


def error(got, expected):
    return ((got.cpu().double() - expected).norm() / expected.norm()).item()


def gradient(function, x, upstream):
    return torch.autograd.grad(function(x), x, upstream.to(x))[0]


def raises(text, function):
    with pytest.raises(RuntimeError, match=text):
        function()
    return True


def attention_rounds_its_scores():
    q, k, v = ((torch.randn(2, 4, 33, 64) * std).bfloat16().float() for std in (6, 6, 1))
    with torch.autocast("xla", BF16):
        got = F.scaled_dot_product_attention(on_xla(q), on_xla(k), on_xla(v))
    return error(got, F.scaled_dot_product_attention(q, k, v)) > 0.02


def decoding_loses_shifted_scores():
    """All of them round to one value, so each key gets the same weight."""
    q, k, v = torch.randn(5, 4, 1, 16), torch.randn(5, 4, 40, 16), torch.randn(5, 4, 40, 16)
    q[..., 0], k[..., 0] = -1536, 32
    with torch.autocast("xla", BF16):
        got = F.scaled_dot_product_attention(*(each.to("xla") for each in (q, k, v)))
    return error(got, v.mean(-2, keepdim=True)) < 0.01 < error(got, F.scaled_dot_product_attention(q, k, v))


def running_variance_is_biased():
    norm = torch.nn.BatchNorm1d(1, momentum=1.0).to("xla")
    norm(on_xla([[-1.0], [1.0]]))
    return norm.running_var.item() == pytest.approx(1, abs=1e-3)  # expected: 2


NORMS = [lambda x: F.layer_norm(x, x.shape[1:]), lambda x: F.group_norm(x, 1)]


def variance_cancels(norm):
    x = 100 + 0.5 * torch.randn(32, 256)
    return error(norm(on_xla(x)), norm(x.double())) > 1e-3  # the CPU's is 1e-5


def mean_is_rounded_for_backward(norm):
    x, upstream = (100.2 + 0.5 * torch.randn(32, 256)).bfloat16(), torch.randn(32, 256).bfloat16()
    got, expected = (gradient(norm, each, upstream) for each in (on_xla(x, BF16), x.double().requires_grad_()))
    return error(got, expected) > 0.01


def variance_is_rounded_for_backward():
    """Two samples are normalised to -1 and 1 whatever they are, so the gradient shows the variance's error."""
    signs, spread = torch.tensor([[-1.0], [1.0]]), torch.linspace(1, 2, 129)
    norm = torch.nn.BatchNorm1d(129).to("xla", BF16)
    got = gradient(norm, on_xla(signs * spread, BF16), signs.expand(2, 129))
    return (got.cpu() * spread).abs().max() > 0.01  # one rounding of the variance gives 0.004


def fp16_statistics_overflow(norm):
    return not torch.allclose(norm(on_xla([[-300.0, 300.0]], FP16)).float().cpu(), torch.tensor([-1.0, 1.0]), atol=0.1)


def convolution_sums_in_fp16():
    x, weight = torch.randn(4, 512, 20).half(), torch.randn(8, 512, 3).half()
    expected = F.conv1d(x.double(), weight.double())
    return error(F.conv1d(on_xla(x, FP16), on_xla(weight, FP16)), expected) > 5 * error(expected.half(), expected)


def embedding_sums_in_half():
    weight = on_xla([[0.0]], BF16)
    F.embedding(torch.zeros(8192).long().to("xla"), weight).sum().backward()
    return weight.grad.item() == 256


def kl_div_overflows_its_count():
    target = torch.ones(70000, 1).half().to("xla")
    return not gradient(
        lambda t: F.kl_div(t, target, reduction="batchmean"), on_xla(torch.zeros(70000, 1), FP16), torch.tensor(1024)
    ).any()


def adamw_rounds_its_constants():
    def mean_state(device):
        weight = torch.nn.Parameter(torch.zeros(4096, dtype=FP16, device=device))
        weight.grad, optimizer = torch.linspace(1, 4, 4096).half().to(device), torch.optim.AdamW([weight])
        optimizer.step()
        return optimizer.state[weight]["exp_avg_sq"].cpu().double().mean()

    return mean_state("xla") / mean_state("cpu") > 1.0003  # fp16 holds 0.001 as 0.0010004


def addcdiv_rounds_each_step():
    weight, mean, root = (torch.rand(4096).add(0.5).bfloat16() for _ in range(3))
    expected = weight.double().addcdiv(mean.double(), root.double(), value=-0.9)
    got = on_xla(weight, BF16).addcdiv(on_xla(mean, BF16), on_xla(root, BF16), value=-0.9)
    return error(got, expected) > 2 * error(weight.addcdiv(mean, root, value=-0.9), expected)


def sums_are_kept_in_half():
    x = torch.randn(66000, 64).bfloat16()
    expected = x.double().sum(0)
    return error(on_xla(x, BF16).sum(0), expected) > 3 * error(expected.bfloat16(), expected)


def a_narrow_product_loses_small_terms():
    config, ones = torch.full((2, 131080), 2e-8), torch.ones(131080, 2)
    config[:, 0] = 1
    return ((on_xla(config) @ on_xla(ones)) == 1).all()  # expected: 1.0026


def log_softmax_sums_its_gradient_in_half():
    upstream = torch.randn(64, 2048).abs().bfloat16()
    upstream = torch.cat([upstream, -upstream], 1)  # each row sums to 0, so the gradient is expected to equal it
    x = (8 * torch.randn(64, 4096)).bfloat16()
    got, on_cpu = (
        gradient(lambda t: t.log_softmax(1), each, upstream) for each in (on_xla(x, BF16), x.requires_grad_())
    )
    return error(got, upstream) > 0.01 > error(on_cpu, upstream)


def mse_loss_rounds_its_factor():
    x, expected = on_xla(torch.ones(1_000_003), FP16), torch.tensor(2 * 16384 / 1_000_003)
    return error(gradient(lambda t: F.mse_loss(t, torch.zeros_like(t)), x, torch.tensor(16384))[0], expected) > 0.005


def a_small_loss_has_no_gradient():
    x, label = on_xla([[0.0] + [-6.5] * 11], BF16), torch.tensor([0]).to("xla")
    return gradient(lambda t: F.cross_entropy(t, label), x, torch.tensor(1))[0, 0] == 0  # expected: -0.016


def gru_sums_in_half():
    def bias_gradient(dtype):
        torch.manual_seed(0)
        gru = torch.nn.GRU(4, 8).to("xla", dtype)
        gru(on_xla(torch.ones(512, 1, 4), dtype))[0].sum().backward()
        return gru.bias_ih_l0.grad.cpu()

    return error(bias_gradient(BF16), bias_gradient(torch.float32)) > 0.05


def packed_input_raises(kind):
    packed = pack_padded_sequence(on_xla(torch.randn(3, 2, 4)), [3, 2])
    return raises("data is not allocated", lambda: kind(4, 4, bidirectional=True).to("xla")(packed))


FAULTS = {
    "attention rounds its scores": attention_rounds_its_scores,
    "decoding loses shifted scores": decoding_loses_shifted_scores,
    "running variance is biased": running_variance_is_biased,
    "eval-mode backward raises": lambda: raises(
        "size of mean", lambda: torch.nn.BatchNorm1d(2).to("xla").eval()(on_xla(torch.randn(3, 2))).sum().backward()
    ),
    "variance cancels": lambda: all(map(variance_cancels, NORMS)),
    "mean is rounded": lambda: all(map(mean_is_rounded_for_backward, NORMS)),
    "variance is rounded": variance_is_rounded_for_backward,
    "fp16 statistics overflow": lambda: all(map(fp16_statistics_overflow, NORMS)),
    "convolution sums in fp16": convolution_sums_in_fp16,
    "embedding sums in half": embedding_sums_in_half,
    "an fp16 sigmoid overflows": lambda: on_xla([-11.2], FP16).sigmoid() == 0,  # expected: 1.4e-5
    "an fp16 silu overflows": lambda: F.silu(on_xla([-11.2], FP16)) == 0,  # expected: -0.00015
    "softmax loses small terms": lambda: F.softmax(on_xla([0.0] + [-5.6] * 31, BF16), 0)[0] == 1,  # expected: 0.9
    "a flat fp16 softmax gives 0": lambda: not F.softmax(on_xla(torch.zeros(70000), FP16), 0).any(),
    "gelu cancels": lambda: F.gelu(on_xla([-3.5], BF16)) == 0,  # expected: -0.0008
    "kl_div loses its sum": lambda: (
        F.kl_div(on_xla(-torch.ones(37, 29), BF16), on_xla(torch.ones(37, 29), BF16), reduction="mean") < 0.98
    ),
    "kl_div overflows its count": kl_div_overflows_its_count,
    "adamw rounds its constants": adamw_rounds_its_constants,
    "addcdiv rounds each step": addcdiv_rounds_each_step,
    "sums are kept in half": sums_are_kept_in_half,
    "a narrow product loses small terms": a_narrow_product_loses_small_terms,
    "mse_loss loses its sum": lambda: (
        F.mse_loss(on_xla(torch.ones(37, 29), BF16), on_xla(torch.zeros(37, 29), BF16)) < 0.98
    ),
    "mse_loss rounds its factor": mse_loss_rounds_its_factor,
    "an fp16 mean overflows": lambda: (
        not 0.6 < F.cross_entropy(on_xla(torch.zeros(70000, 2), FP16), torch.zeros(70000).long().to("xla")) < 0.8
    ),
    "a flat fp16 row overflows": lambda: F.log_softmax(on_xla(torch.zeros(70000), FP16), 0).isinf().all(),
    "a nearly certain class gives 0": lambda: F.log_softmax(on_xla([0.0, -7.0], BF16), 0)[0] == 0,  # expected: -0.0009
    "log_softmax sums its gradient in half": log_softmax_sums_its_gradient_in_half,
    "a small loss is lost": lambda: F.cross_entropy(on_xla([[0.0, -7.0]], BF16), torch.tensor([0]).to("xla")) == 0,
    "a small loss has no gradient": a_small_loss_has_no_gradient,
    "a cast to e8m0 raises": lambda: raises("Type not supported", lambda: on_xla([1.0]).to(torch.float8_e8m0fnu)),
    "dropout drops nothing": lambda: all(
        F.dropout(on_xla(torch.ones(10**6), each), 0.001).all() for each in (FP16, BF16)
    ),
    "gru sums in half": gru_sums_in_half,
    "packed lstm input raises": lambda: packed_input_raises(torch.nn.LSTM),
    "packed gru input raises": lambda: packed_input_raises(torch.nn.GRU),
}


def test_each_known_fault_shows_in_plain_code():
    """In a process of its own, since importing torch_xla patches torch."""
    command = [sys.executable, "-m", __name__]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert done.stdout.splitlines() == list(FAULTS), done.stderr


UNDER_SPMD = """
import torch, torch_xla
from torch_xla.distributed import spmd

torch_xla.runtime.use_spmd()
"""
EMPTY_PIECE = """
x, weight = (torch.randn(shape).to("xla").requires_grad_() for shape in ([37, 48], [3, 40, 48]))
spmd.mark_sharding(x, spmd.Mesh(range(2), (2,), ("data",)), ("data", None))
with torch.autocast("xla", torch.bfloat16):
    y = torch.cat(list(map(torch.nn.functional.linear, x.clone().tensor_split([19, 19]), weight.unbind())))
torch_xla.sync(wait=True)
y.backward(torch.randn(37, 40).to(y))
torch_xla.sync(wait=True)
"""
TOP_K = """
x = torch.randn(37, 8).to("xla").requires_grad_()
spmd.mark_sharding(x, spmd.Mesh(range(2), (2,), ("data",)), ("data", None))
y = x.clone().topk(2).values
torch_xla.sync(wait=True)
y.backward(torch.randn(37, 2).to(y))
torch_xla.sync(wait=True)
"""


@pytest.mark.parametrize(
    ("code", "killer"), [(EMPTY_PIECE, signal.SIGFPE), (TOP_K, signal.SIGABRT)], ids=["empty piece", "topk"]
)
def test_backward_crashes_on_two_shards(code, killer):
    command = [sys.executable, "-c", UNDER_SPMD + code]
    assert subprocess.run(command, env=os.environ | {"CPU_NUM_DEVICES": "2"}, check=False).returncode == -killer


def cell(lab, **axes):
    defaults = {"kernel": "torch", "dtype": "fp32", "autocast": "off", "device": "xla", "world_size": 1}
    (result,) = lab.run(load_matrix(cases.DEFAULT_MATRIX), **defaults | axes)
    return result


@pytest.mark.parametrize("world_size", [1, 2])
def test_half_dropout_drops_nothing_at_a_small_rate(lab, project, world_size):
    result = cell(lab, op="dropout", dtype="bf16", world_size=world_size, out=project.folder)
    assert (failed_checks(result), "drops 0 of 1,000,000" in messages(result)) == ({"mask"}, True)
    assert any("SPMD" in note for note in result.notes) == (world_size == 2)
    done = project.script(result.repro, fresh=True)
    assert (done.returncode, "drops 0 of" in done.stdout) == (1, True), done.stderr


def test_under_xla_use_bf16_float32_has_bf16_accuracy(lab):
    result = cell(lab, op="linear", kernel="torch_use_bf16")
    assert result.profiles["typical"].dtypes.outputs == {"output": "fp32"}
    assert 1e-3 < result.checks["forward"].measurements[0].relative < 1e-2
    assert {"dtype", "inputs_untouched", "forward"} & failed_checks(result) == {"forward"}


def test_gru_is_not_accused_of_a_crash_that_watching_its_backward_would_cause(project):
    one_cell = ["--op=gru", "--kernel=torch", "--dtype=fp32", "--autocast=off", "--device=xla", "--world-size=1"]
    project.run("run", *one_cell, "--quick", "--no-advice", fresh=True)
    (result,) = project.results()["cells"]
    assert result["status"] != "crash"
    assert "grad_dtype" in {skip["name"] for skip in result["skips"]}


def test_a_fallback_to_the_cpu_is_reported(lab):
    assert "torchaudio::rnnt_loss falls back to the CPU" in cell(lab, op="rnnt_loss").notes


if __name__ == "__main__":
    importlib.import_module("torch_xla")
    for name, shows in FAULTS.items():
        torch.manual_seed(0)
        if shows():
            print(name)
