"""The code that an audit hands out, used as people use it."""

import copy
import gc
import importlib
import pickle
import re
import textwrap

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import conformance
from conformance.auditing.search import Search

from .outside_models import causal_lm
from .test_audit import accused, applied, around

pytestmark = pytest.mark.filterwarnings("ignore")


class Lossy(nn.Linear):
    def forward(self, x):
        return (super().forward(x) + 64) - 64


@pytest.fixture(params=["autocast-bf16", "bf16", "as-is", "as-is-autocast-bf16"])
def kept(request, tmp_path, monkeypatch):
    """A model with the printed code applied from a file, and what runs it in the recipe."""
    recipe = request.param
    model, (x,) = around(Lossy(32, 32), nn.Tanh())
    model.to(torch.bfloat16 if "as-is" in recipe else torch.float32)
    x = x if recipe == "autocast-bf16" else x.bfloat16()
    keep = conformance.audit(model, (x,), recipe=recipe).keep_in_fp32
    assert keep.modules == ["1"]
    (tmp_path / f"{(name := 'kept_' + re.sub(r'[^a-z0-9]', '_', tmp_path.name + recipe))}.py").write_text(keep.code)
    monkeypatch.syspath_prepend(tmp_path)

    def run(model):
        with torch.autocast("cpu", enabled="autocast" in recipe):
            return model(x)

    return importlib.import_module(name).keep_in_fp32(model), run


def test_a_copy_has_its_own_weights_and_gradients(kept):
    model, run = kept
    expected = run(model)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(run(twin), expected)
        nn.init.zeros_(twin[1].weight)
        run(twin).sum().backward()
        assert (torch.equal(run(twin), expected), torch.equal(run(model), expected)) == (False, True)
        assert (model[1].weight.grad, twin[1].weight.grad.dtype) == (None, torch.float32)
    assert around(Lossy(32, 32), nn.Tanh())[0].load_state_dict(model.state_dict()).missing_keys == []


def test_it_compiles_whole_and_runs_in_ddp(kept, monkeypatch):
    model, run = kept
    torch.compiler.reset()
    assert torch.equal(run(torch.compile(model, backend="aot_eager", fullgraph=True)), run(model))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        run(nn.parallel.DistributedDataParallel(model)).sum().backward()
    finally:
        dist.destroy_process_group()
    assert all(each.grad.any() for each in model.parameters())


def test_the_cure_for_fp16_trains_with_its_master_weights():
    model, (x,) = around(Lossy(32, 32), nn.Tanh())
    result = conformance.audit(model, (x,), recipe="fp16", budget=0.01)
    assert "fp32 master weights" in str(result)
    applied(result.keep_in_fp32.code, "keep_in_fp32")(model)
    optimizer = applied(result.keep_in_fp32.code, "with_master_weights")(torch.optim.AdamW, model.parameters(), lr=0.01)
    losses = []
    for _ in range(10):
        losses.append(model(x.half()).float().square().mean())
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0] / 2


def printed_code(result):
    return textwrap.dedent("\n".join(line for line in str(result).splitlines() if re.match(r" {4}(?! *\d)|$", line)))


def test_a_norm_with_fp32_weights_has_its_result_cast_back():
    model, batch = causal_lm("llama", length=8)
    result = conformance.audit(model, (), batch, recipe="bf16-fp32-norms", search=False)
    assert [(each.workaround.name, each.apply_to) for each in result.raises] == [("cast_result", "every LlamaRMSNorm")]
    for name, parameter in model.named_parameters():
        parameter.data = parameter.data if "norm" in name else parameter.data.bfloat16()
    exec(printed_code(result), {"model": model})
    assert copy.deepcopy(model)(**batch).logits.dtype == torch.bfloat16


def test_no_function_is_defined_twice():
    def loss_fn(y):
        return y[0].dot(torch.ones(32))

    model, args = around(lambda x: x @ torch.eye(32), nn.Tanh(), lambda x: torch.fft.fft(x).real)
    result = conformance.audit(model, args, loss_fn=loss_fn, recipe="bf16")
    assert (len(result.raises), re.findall(r"def (safely\w*)", str(result))) == (3, ["safely", "safely_2", "safely_3"])


class Attention(nn.Module):
    def forward(self, *inputs):
        return F.scaled_dot_product_attention(*inputs)


def test_an_inaccurate_attention_is_sent_to_the_math_back_end():
    torch.manual_seed(0)
    inputs = [torch.randn(1, 1, rows, 16, requires_grad=True) for rows in (2**16, 32, 32)]
    result = conformance.audit(Attention(), inputs, recipe="bf16", search=False)
    assert (accused(result), result.modules[0].workaround.name) == ([""], "math_backend")
    assert "SDPBackend.MATH" in str(result)


def test_a_run_of_the_search_leaves_no_tensor_behind(monkeypatch):
    def counting(*arguments):
        error = measure(*arguments)
        alive.append(sum(each.numel() for each in gc.get_objects() if type(each) in (torch.Tensor, nn.Parameter)))
        depths.append((torch.autocast_increment_nesting(), torch.autocast_decrement_nesting()))
        return error

    alive, depths, measure = [], [], Search._measure
    monkeypatch.setattr(Search, "_measure", counting)
    gc.collect()
    with torch.autocast("cpu"):  # inside any block, autocast would keep each run's half weights
        conformance.audit(*around(*[Lossy(32, 32) for _ in range(6)]))
    assert (len(alive) > 4, max(alive) <= alive[0], set(depths)) == (True, True, {(1, 0)})
