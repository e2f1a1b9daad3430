"""Which of the matrix's ops the audit takes a model's calls for."""

import pytest
import torch
import torch.nn.functional as F
import torchaudio
from conformance.cases.kernels import eager
from torch import nn

import conformance
from conformance import cases

from .test_audit import Lambda
from .test_audit_answers import known

pytestmark = pytest.mark.filterwarnings("ignore")
IDS, STARTS = torch.arange(4), torch.tensor([0, 4])


def transducer(x):
    numbers = [torch.tensor(each, dtype=torch.int32) for each in ([[1]], [2], [1])]
    return torchaudio.functional.rnnt_loss(x.view(1, 2, 2, 8), *numbers, blank=0)


# The ways in which a model calls each op, on a 4 × 8 input.
CALLS = {
    "attention": [lambda x: F.scaled_dot_product_attention(*[x[None, None]] * 3)],
    "batch_norm": [nn.BatchNorm1d(8), lambda x: torch.batch_norm(x, None, None, None, None, True, 0.1, 1e-5, False)],
    "conv1d": [nn.Conv1d(4, 2, 3)],
    "conv2d": [lambda x: F.conv2d(x[None], x[None, None])],
    "cross_entropy": [lambda x: F.cross_entropy(x, IDS), lambda x: nn.CrossEntropyLoss()(x, IDS)],
    "ctc_loss": [lambda x: F.ctc_loss(x, IDS[1:3], [4], [2])],
    "dropout": [nn.Dropout(), lambda x: torch.dropout(x, 0.5, True)],
    "embedding": [lambda x: F.embedding(IDS, x), lambda x: torch.embedding(x, IDS)],
    "gelu": [nn.GELU(), torch.ops.aten.gelu, torch.ops.aten.gelu.default],
    "group_norm": [nn.GroupNorm(2, 8)],
    "gru": [nn.GRU(8, 8)],
    "kl_div": [lambda x: F.kl_div(x, x.abs())],
    "layer_norm": [nn.LayerNorm(8), lambda x: torch.layer_norm(x, [8])],
    "linear": [nn.Linear(8, 8)],
    "log_softmax": [nn.LogSoftmax(-1), lambda x: x.log_softmax(-1), lambda x: torch.special.log_softmax(x, -1)],
    "lstm": [nn.LSTM(8, 8)],
    "lstm_cell": [nn.LSTMCell(8, 8)],
    "mse_loss": [lambda x: F.mse_loss(x, x.abs())],
    "rms_norm": [nn.RMSNorm(8)],
    "rnnt_loss": [transducer],
    "softmax": [nn.Softmax(-1), lambda x: x.softmax(-1), lambda x: torch.softmax(x, -1)],
}
# The suite composes these of stock functions, which keep their own ops.
COMPOSED = {
    "add_rms_norm": (lambda x: eager.add_rms_norm(x, x, x[0], 1e-5), {"rms_norm"}),
    "grouped_linear": (lambda x: eager.grouped_linear(x, x.view(2, 2, 8), torch.tensor([1, 4])), {"linear"}),
    "linear_cross_entropy": (lambda x: eager.linear_cross_entropy(x, x, IDS), {"linear", "cross_entropy"}),
    "rope": (lambda x: eager.rope(x, x, x), set()),
    "top_k_routing": (lambda x: eager.top_k_routing(x, 2, renormalize=True)[0], {"softmax"}),
    "swiglu": (lambda x: eager.swiglu(x, x), set()),
    "varlen_attention": (
        lambda x: eager.varlen_attention(*[x[:, None]] * 3, STARTS, STARTS),
        {"attention"},
    ),
}
# An audit has one process and no optimizer, and takes a step of training and not of serving.
NEVER = {"adamw", "column_parallel_linear", "row_parallel_linear", "ring_attention", "vocab_parallel_cross_entropy"}
NEVER |= {"paged_attention", "quantize", "quantized_linear"}


def ops_of(call):
    model = call if isinstance(call, nn.Module) else Lambda(call)
    result = conformance.audit(model, torch.randn(4, 8), recipe="fp32", search=False)
    assert result.raises == []
    return {cell.id.partition("-")[0] for cell in result.cells}


def test_every_op_is_listed():
    assert sorted([*CALLS, *COMPOSED, *NEVER]) == sorted(cases.op_names())


@pytest.mark.parametrize(("op", "call"), [(op, call) for op, calls in CALLS.items() for call in calls])
def test_a_stock_call_belongs_to_its_own_op(op, call):
    assert ops_of(call) == {op}


@pytest.mark.parametrize("op", COMPOSED)
def test_a_composed_op_shows_as_its_parts(op):
    assert ops_of(COMPOSED[op][0]) == COMPOSED[op][1]


def test_another_librarys_operator_is_no_stock_op():
    library = torch.library.Library("elsewhere", "DEF")
    for name in ("swiglu", "softmax"):
        library.define(f"{name}(Tensor x) -> Tensor")
        library.impl(name, torch.tanh, "CompositeImplicitAutograd")
    assert ops_of(lambda x: torch.ops.elsewhere.softmax(torch.ops.elsewhere.swiglu(x))) == set()


@pytest.mark.parametrize(("shape", "because"), [((8192, 4), "rows = 8,192"), ((4, 2**17), "is accused")])
def test_cross_entropy_has_its_known_issues(shape, because):
    model = Lambda(lambda x: F.cross_entropy(x, torch.arange(len(x)) % 4))
    result = conformance.audit(model, torch.zeros(shape, requires_grad=True), recipe="fp16", search=False)
    assert [cell.id for cell in result.cells] == ["cross_entropy-torch-fp16-off-cpu-1"]
    assert any(because in each.because for each in known(result))
