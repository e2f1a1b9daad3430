"""rwth-i6/returnn#1529, and LayerNorm's faults. Each test asserts what is expected of the installed release."""

import contextlib
import importlib.metadata

import pytest
import torch
from packaging.version import Version

from conformance import cases
from conformance.matrix.load import load_matrix

from .support import messages

rf = pytest.importorskip("returnn.frontend")
wrappers = pytest.importorskip("conformance.cases.kernels.returnn_frontend")  # selects the back end and behaviour

RELEASE = Version(importlib.metadata.version("returnn"))
OLD = Version("1.20240606.203725") >= RELEASE
DTYPE_ERROR = "raw.tensor dtype"


def test_lstm_after_linear_raises_under_autocast_in_the_old_release_only():
    batch, features = rf.Dim(2), rf.Dim(4)
    # Unequal lengths keep it off oneDNN, so the processor does not matter.
    time = rf.Dim(rf.convert_to_tensor(torch.tensor([3, 2], dtype=torch.int32), dims=[batch]))
    x = rf.convert_to_tensor(torch.randn(3, 2, 4), dims=[time, batch, features])
    linear = rf.Linear(features, rf.Dim(5), with_bias=False)
    lstm = rf.LSTM(linear.out_dim, rf.Dim(6))
    expected = pytest.raises((ValueError, AssertionError), match=DTYPE_ERROR) if OLD else contextlib.nullcontext()
    with torch.autocast("cpu", torch.bfloat16), expected:
        lstm(linear(x), state=lstm.default_initial_state(batch_dims=[batch]), spatial_dim=time)


def test_the_matrix_finds_that_error_in_the_old_release_only(lab):
    catalog = load_matrix(cases.DEFAULT_MATRIX)
    (cell,) = lab.run(catalog, kernel="returnn", op="lstm", dtype="bf16+fp32", autocast="bf16", world_size=1)
    assert cell.checks["runs"].status == ("fail" if OLD else "pass")
    assert ("raw tensor dtype" in messages(cell).replace("_", " ")) == OLD


@pytest.mark.skipif(not OLD and Version("1.20261022") > RELEASE, reason="the releases that fixed these are not known")
def test_layer_norm_works_in_its_inputs_dtype_in_the_old_release_only():
    def norm(row, dtype):
        x, dim = torch.tensor([row, row], dtype=dtype), rf.Dim(len(row))
        return rf.LayerNorm(dim)(rf.convert_to_tensor(x, dims=[rf.Dim(2), dim])).raw_tensor[0]

    assert norm([0, 1], torch.bfloat16).dtype == (torch.float32 if OLD else torch.bfloat16)
    assert norm([100, 100.5], torch.bfloat16).tolist() == pytest.approx([0, 2**0.5] if OLD else [-1, 1], abs=0.02)
    assert norm([-300, 300], torch.float16).tolist() == pytest.approx([0, 0] if OLD else [-1, 1], abs=0.02)


@pytest.mark.skipif(Version("1.20261022") > RELEASE, reason="older releases round every mean")
def test_layer_norm_rounds_the_mean_of_an_input_without_a_batch():
    x, dim = torch.tensor([100, 100.5], dtype=torch.bfloat16), rf.Dim(2)
    assert rf.LayerNorm(dim)(rf.convert_to_tensor(x, dims=[dim])).raw_tensor.tolist() == [0, 2]  # for [-1, 1]
