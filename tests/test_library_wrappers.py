"""The catalogue and its wrappers. Libraries that need a GPU or a build are stood in for, by their real signatures."""

import contextlib
import functools
import importlib.util
import runpy
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from conformance import DtypeRule, Profile, cases
from conformance.cases import layer_norm, rnnt_loss, rope, varlen_attention
from conformance.checking.engine import check_kernel
from conformance.checking.task import Task
from conformance.checking.verdict import CheckConfig
from conformance.devices import device_named
from conformance.loading import load_op
from conformance.matrix.expand import check_supports
from conformance.matrix.known_issues import check_names, mark_known
from conformance.matrix.load import load_matrix
from conformance.results.model import CellResult
from conformance.running.survey import kernel_absence, missing_packages, summarise_op
from conformance.spec.cell import Cell
from conformance.spec.precision import Precision
from conformance.spec.profiles import Limits
from conformance.torch_compat import never_falling_back_to_eager

from .support import ONLY_ONE, ROOT, messages

FOLDER = cases.FOLDER / "kernels"
CATALOG = load_matrix(cases.DEFAULT_MATRIX)


@pytest.fixture
def wrapper(monkeypatch):
    """Runs a wrapper's file afresh over stand-in modules, so that no import of it outlives them."""

    def load(name, modules=()):
        for module, attributes in dict(modules).items():
            monkeypatch.setitem(sys.modules, module, SimpleNamespace(**attributes))
        return SimpleNamespace(**runpy.run_path(str(FOLDER / f"{name}.py")))

    return load


def assert_same(got, expected, inputs):
    assert_close(got, expected)
    upstream = torch.randn_like(expected)
    assert_close(torch.autograd.grad(got, inputs, upstream), torch.autograd.grad(expected, inputs, upstream))


def test_the_catalogue_names_only_what_exists():
    ops = {name: summarise_op(source) for name, source in CATALOG.ops.items()}
    for kernel in CATALOG.kernels:
        check_supports(kernel, ops[kernel.op])
        if kernel.source and kernel.source.module.startswith("conformance."):
            assert (FOLDER / f"{kernel.source.module.rpartition('.')[2]}.py").is_file()
    for issue in CATALOG.known_issues:
        check_names(issue, ops)


def lattice(log_probs, labels, frames, lengths, blank, reduction):
    """The loss by its recursion. It does not normalise, so logits give another answer."""
    losses = []
    for scores, row, last_t, last_u in zip(log_probs, labels, frames.tolist(), lengths.tolist(), strict=True):
        alpha = {}
        for t in range(last_t):
            for u in range(last_u + 1):
                ways = [alpha[t - 1, u] + scores[t - 1, u, blank]] if t else []
                ways += [alpha[t, u - 1] + scores[t, u - 1, row[u - 1]]] if u else []
                alpha[t, u] = torch.stack(ways).logsumexp(0) if ways else scores.new_zeros(())
        losses.append(-alpha[last_t - 1, last_u] - scores[last_t - 1, last_u, blank])
    return {"none": lambda each: each, "mean": torch.mean, "sum": torch.sum}[reduction](torch.stack(losses))


def warp_rnnt_loss(
    log_probs, labels, frames_lengths, labels_lengths, average_frames=False, reduction="none", blank=0, gather=False
):
    assert log_probs.dtype == torch.float32, "xs must be a Float tensor"
    assert {labels.dtype, frames_lengths.dtype, labels_lengths.dtype} == {torch.int32}
    assert (average_frames, gather) == (False, False)
    return lattice(log_probs, labels, frames_lengths, labels_lengths, blank, reduction)


def fast_rnnt_loss(
    logits, symbols, termination_symbol, boundary=None, rnnt_type="regular", delay_penalty=0.0, reduction="mean"
):
    assert logits.dtype == torch.float32, "not implemented for a dtype that is not Float"
    assert {symbols.dtype, boundary.dtype} == {torch.int64}
    assert (rnnt_type, delay_penalty) == ("regular", 0)
    begin_symbol, begin_frame, end_symbol, end_frame = boundary.T
    assert not (begin_symbol | begin_frame).any()
    return lattice(logits.log_softmax(-1), symbols, end_frame, end_symbol, termination_symbol, reduction)


@pytest.fixture(params=["warp", "fast"])
def transducer(request, wrapper):
    modules = {"warp_rnnt": {"rnnt_loss": warp_rnnt_loss}, "fast_rnnt": {"rnnt_loss": fast_rnnt_loss}}
    return wrapper(f"{request.param}_transducer", modules).rnnt_loss


def ragged_batch(blank):
    sizes = {"batch": 3, "frames": 5, "labels": 3, "classes": 6, "fewest_frames": 2, "fewest_labels": 1}
    return rnnt_loss.inputs(Profile("ragged", blank=blank, mean=1, std=1, **sizes)).values()


@pytest.mark.parametrize(("blank", "reduction"), [(0, "mean"), (5, "sum"), (5, "none")])
def test_a_transducer_loss_gets_its_own_conventions(transducer, blank, reduction):
    logits, *rest = ragged_batch(blank)
    logits.requires_grad_()
    expected = lattice(logits.log_softmax(-1), *rest, blank, reduction)
    assert_same(transducer(logits, *rest, blank=blank, reduction=reduction), expected, logits)


def test_half_logits_reach_a_transducer_loss_as_they_are(transducer):
    logits, *rest = ragged_batch(0)
    with pytest.raises(AssertionError, match="Float"):
        transducer(logits.half(), *rest, blank=0)


def flash_attn_func(q, k, v, dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1)):
    """Takes (batch, sequence, heads, size), and aligns its causal mask to the last key."""
    assert q.dtype == k.dtype == v.dtype
    assert (dropout_p, window_size) == (0, (-1, -1))
    k, v = (each.repeat_interleave(q.shape[2] // k.shape[2], 2) for each in (k, v))
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k) * (softmax_scale or q.shape[-1] ** -0.5)
    hidden = torch.ones(scores.shape[-2:], dtype=torch.bool).triu(k.shape[1] - q.shape[1] + 1) & causal
    return torch.einsum("bhqk,bkhd->bqhd", scores.masked_fill(hidden, -torch.inf).softmax(-1), v)


def flash_attn_varlen_func(
    q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, dropout_p=0.0, softmax_scale=None, causal=False
):
    assert cu_seqlens_q.dtype == cu_seqlens_k.dtype == torch.int32
    queries, keys = cu_seqlens_q.diff().tolist(), cu_seqlens_k.diff().tolist()
    assert (max_seqlen_q, max_seqlen_k) == (max(queries), max(keys))
    sequences = zip(q[None].split(queries, 1), k[None].split(keys, 1), v[None].split(keys, 1), strict=True)
    return torch.cat([flash_attn_func(*each, dropout_p, softmax_scale, causal)[0] for each in sequences])


def apply_rotary_emb(x, cos, sin, interleaved=False, inplace=False):
    """Takes (batch, sequence, heads, size), and tables with one column for each pair."""
    assert (cos.shape, inplace) == ((x.shape[1], x.shape[3] // 2), False)
    pairs = (x[..., ::2], x[..., 1::2]) if interleaved else x.chunk(2, -1)
    turned = torch.view_as_real(torch.complex(*pairs) * torch.complex(cos, sin)[:, None])
    return (turned if interleaved else turned.mT).flatten(-2)


FLASH = {
    "flash_attn": {"flash_attn_func": flash_attn_func, "flash_attn_varlen_func": flash_attn_varlen_func},
    "flash_attn.layers.rotary": {"apply_rotary_emb": apply_rotary_emb},
}


@pytest.fixture
def flash(wrapper):
    return wrapper("flash", FLASH).attention


@pytest.mark.parametrize(
    ("file", "case", "name"),
    [
        *(("flash", varlen_attention, name) for name in ("cross", "causal_cross", "empty", "grouped")),
        *(("flash_rotary", rope, name) for name in ("typical", "interleaved")),
    ],
)
def test_flash_attn_gets_its_own_conventions_for_packs_and_tables(wrapper, file, case, name):
    kernel = getattr(wrapper(file, FLASH), case.__name__.rpartition(".")[2])
    (profile,) = (Limits().fit(case.OP, each) for each in case.OP.profiles if each.name == name)
    operands = {key: getattr(each, "value", each) for key, each in case.inputs(profile).items()}
    first = next(iter(operands.values())).requires_grad_()
    assert_same(case.OP.call_function(kernel, profile, **operands), case.reference(profile, **operands), first)


def test_flash_attn_groups_heads_only_when_asked(flash):
    tensors = [torch.randn(2, heads, 5, 8, dtype=torch.float64, requires_grad=True) for heads in (6, 2, 2)]
    assert_same(flash(*tensors, enable_gqa=True), F.scaled_dot_product_attention(*tensors, enable_gqa=True), tensors)
    with pytest.raises(ValueError, match="enable_gqa"):
        flash(*tensors)


@pytest.mark.parametrize(
    ("queries", "options"), [(9, {}), (4, {"scale": 0.7}), (7, {"is_causal": True}), (4, {"is_causal": True})]
)
def test_flash_attn_gets_its_own_layout_and_causal_mask(flash, queries, options):
    tensors = [torch.randn(2, 3, length, 8, dtype=torch.float64, requires_grad=True) for length in (queries, 7, 7)]
    assert_same(flash(*tensors, **options), F.scaled_dot_product_attention(*tensors, **options), tensors)


def test_flash_attn_refuses_a_mask_that_it_cannot_express(flash):
    query, key = torch.randn(1, 1, 5, 8), torch.randn(1, 1, 3, 8)
    with pytest.raises(ValueError, match="causal"):
        flash(query, key, key, is_causal=True)
    with pytest.raises(TypeError, match="attn_mask"):
        flash(query, key, key, attn_mask=torch.zeros(5, 3))


def test_every_profile_that_apex_supports_fits_its_classes(wrapper):
    class Fused:
        def __init__(self, normalized_shape, eps=1e-5, elementwise_affine=True, memory_efficient=False):
            self.eps = eps

    classes = {name: type(name, (Fused,), {}) for name in ("FusedLayerNorm", "FusedRMSNorm")}
    norms = wrapper("apex_norms", {"apex": {}, "apex.normalization": classes})
    for kernel in (kernel for kernel in CATALOG.kernels if kernel.name == "apex"):
        op, target = load_op(CATALOG.ops[kernel.op]), getattr(norms, kernel.source.target.rpartition(":")[2])
        assert target.__name__.lower() == f"fused{kernel.op.replace('_', '')}"
        for profile in (kernel.limits_on("cuda").fit(op, each) for each in op.profiles):
            assert op.build_module(target, profile).eps == profile.eps


@pytest.mark.parametrize(
    ("dtype", "autocast", "known"), [("fp32", "fp16", True), ("fp16+fp32", "bf16", True), ("bf16+fp32", "bf16", False)]
)
def test_apex_casting_down_under_autocast_is_a_known_issue(dtype, autocast, known):
    def like_apex(x, shape, weight, bias, eps):
        low = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else x.dtype
        x, weight, bias = (each.to(low).float() for each in (x, weight, bias))
        return F.layer_norm(x, shape, weight, bias, eps).to(low)

    as_on_cuda = replace(layer_norm.OP, dtypes=DtypeRule(autocast={"cpu": layer_norm.OP.dtypes.autocast["cuda"]}))
    task = Task(as_on_cuda, CheckConfig(Precision.named(dtype, autocast), Limits(**ONLY_ONE)))
    verdict = check_kernel(like_apex, task, device_named("cpu"), advise=False)
    cell = CellResult.of(Cell("layer_norm", "apex", dtype, autocast, "cuda", 1), verdict)
    mark_known(cell, CATALOG.known_issues)
    assert (cell.failing, cell.unexpected) == (known, False), messages(cell)


def test_warp_rnnt_without_pkg_resources_says_how_to_get_it(project, monkeypatch):
    monkeypatch.syspath_prepend(project.write("warp_rnnt.py", "import pkg_resources").parent)
    monkeypatch.setitem(sys.modules, "pkg_resources", None)
    (absence,) = missing_packages([kernel for kernel in CATALOG.kernels if kernel.name == "warp_rnnt"])
    assert absence.startswith("pkg_resources is not installed; install it with: pip install 'setuptools<82'")


def test_a_torch_without_the_fused_functions_does_not_run_them(monkeypatch):
    monkeypatch.delattr(F, "grouped_mm", raising=False)
    monkeypatch.delattr(torch.nn, "LinearCrossEntropyOptions", raising=False)
    for kernel in (kernel for kernel in CATALOG.kernels if kernel.name == "torch_fused"):
        monkeypatch.delitem(sys.modules, kernel.source.module, raising=False)
        assert "cannot import name" in kernel_absence(kernel, CATALOG.ops[kernel.op])


@pytest.mark.parametrize("name", ["liger", "transformers", "fused"])
def test_a_librarys_matrix_names_only_what_exists(name):
    matrix = load_matrix(ROOT / f"reports/matrices/{name}.yaml")
    ops = {op: summarise_op(matrix.ops[op]) for op in {kernel.op for kernel in matrix.kernels}}
    for kernel in matrix.kernels:
        check_supports(kernel, ops[kernel.op])
    for issue in matrix.known_issues:
        check_names(issue, ops)


def test_the_unrelated_apex_on_pypi_does_not_count(project, monkeypatch):
    if importlib.util.find_spec("fused_layer_norm_cuda"):
        pytest.skip("NVIDIA's apex is installed")
    project.write("apex/__init__.py", "")
    project.write("apex-0.9.dist-info/METADATA", "Name: apex\nVersion: 0.9\n")
    monkeypatch.syspath_prepend(project.folder)
    for kernel in (kernel for kernel in CATALOG.kernels if kernel.name == "apex"):
        assert missing_packages([kernel])[0].startswith("fused_layer_norm_cuda is not installed; install it with: APEX")


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_sdpa_back_end_never_stands_in_for_another(wrapper):
    sdpa, x = wrapper("sdpa"), torch.randn(1, 2, 4, 8, requires_grad=True)
    assert "FlashAttentionForCpu" in sdpa.flash(x, x, x).grad_fn.name()
    assert "Attention" not in sdpa.math(x, x, x).grad_fn.name()
    for cuda_only in (sdpa.efficient, sdpa.cudnn):
        with pytest.raises(RuntimeError, match="No viable backend"):
            cuda_only(x, x, x)


def test_compile_outlasts_the_recompile_limits_and_never_runs_eagerly(wrapper, monkeypatch):
    graphs = []

    def counting(graph, inputs):
        graphs.append(graph)
        return graph.forward

    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=counting))
    compiled = wrapper("compiled")
    with torch._dynamo.config.patch(recompile_limit=1, accumulated_recompile_limit=1), never_falling_back_to_eager():
        for width in (2, 3, 4):
            compiled.log_softmax(torch.ones(width), dim=0)
    assert len(graphs) == 3
    with torch.compiler.set_stance("force_eager"), pytest.raises(RuntimeError, match="fell back to eager"):
        compiled.log_softmax(torch.ones(2), dim=0)


def test_the_triton_example_passes_under_the_interpreter(lab):
    pytest.importorskip("triton")
    matrix = load_matrix(ROOT / "docs/examples/triton.yaml")
    matrix.kernels[-1].supports.skip_profiles = ["wide", "tall", "many_rows"]  # the slowest
    (cell,) = lab.run(matrix, kernel="triton_interpreted", dtype="fp16+fp32", autocast="fp16", world_size=1)
    assert cell.status == "pass"


def test_the_triton_example_launches_on_its_tensors_device(monkeypatch):
    pytest.importorskip("triton")
    norm = runpy.run_path(str(ROOT / "docs/examples/triton_norm.py"))["rms_norm"]
    guards, launches = [], []

    @contextlib.contextmanager
    def device_of(tensor):
        guards.append(tensor.device)
        yield
        guards.pop()

    monkeypatch.setattr(torch.cuda, "device_of", device_of)
    monkeypatch.setattr("triton.JITFunction.run", lambda *_, **__: launches.append([*guards]))
    x = torch.ones(2, 4, requires_grad=True)
    norm(x, (4,)).sum().backward()
    assert launches == [[x.device]] * 2


def test_a_slow_kernel_is_one_flag_away(lab):
    def kernels(**flags):
        return {cell.kernel for cell in lab.plan(CATALOG, op="rms_norm", device="cpu", **flags).cells}

    assert kernels() == {"torch", "liger", "apex"}
    assert kernels(kernel="liger_interpreted") == {"liger_interpreted"}


def test_a_matrix_narrows_a_built_in_kernel_and_keeps_its_limits(project):
    file = project.write("m.yaml", "kernels: {name: liger, op: rms_norm, supports: {dtypes: fp16}}")
    (kernel,) = load_matrix(file).kernels
    assert (kernel.built_in, kernel.supports.dtypes, kernel.supports.options) == (True, ["fp16"], {"dims": [1]})


def test_a_users_kernel_of_the_same_name_inherits_no_known_issue(project):
    file = project.write("m.yaml", "kernels: {name: returnn, op: lstm, target: 'torch.nn:LSTM'}")
    assert load_matrix(file).known_issues == []


def test_a_wrappers_repro_needs_no_suite(lab, project):
    axes = {"dtype": "fp32", "autocast": "off", "world_size": 1}
    (cell,) = lab.run(CATALOG, kernel="sdpa_flash_cpu", out=project.folder, **axes)
    done = project.script(cell.repro, fresh=True)
    assert (done.returncode, "rounding allows" in done.stdout) == (1, True), done.stderr
