"""The five reports that this project starts from: each fault gets the right diagnosis, and its fix passes."""

import pytest

from conformance.report.diagnosis import diagnose

from .support import failed_checks


@pytest.fixture
def judge(lab, project):
    def run(op, name, dtype, autocast="off", world_size=1):
        target = name if ":" in name else f"tests.founding_kernels:{name}"
        return lab.cell(op, target, dtype=dtype, autocast=autocast, world_size=world_size, out=project.folder)

    return run


def test_returnn_an_lstm_answers_in_a_dtype_that_nobody_asked_for(judge):
    assert "output is fp16, expected bf16 or fp32" in diagnose(judge("lstm", "DeclaredDtypeLSTM", "fp32", "bf16"), None)
    first_fix = judge("lstm", "OutputFixedLSTM", "fp32", "bf16")
    assert {failure.tensor for failure in first_fix.checks["dtype"].failures} == {"h_n", "c_n"}
    assert judge("lstm", "FixedLSTM", "fp32", "bf16").status == "pass"


def test_xla_everything_in_bf16(judge):
    assert "not implemented for bf16" in diagnose(judge("dropout", "dropout_without_bf16", "bf16"), None)
    assert judge("dropout", "torch.nn.functional:dropout", "bf16").status == "pass"
    diagnosis = diagnose(judge("layer_norm", "norm_in_its_inputs_dtype", "bf16"), None)
    assert "statistics rounded" in diagnosis
    assert "when run in fp32" in diagnosis
    assert judge("layer_norm", "norm_in_fp32", "bf16").status == "pass"


def test_warp_rnnt_the_loss_is_zero_off_rank_0(judge):
    diagnosis = diagnose(judge("rnnt_loss", "rnnt_without_a_device_guard", "fp32", world_size=2), None)
    assert "holds on rank 0 and fails on rank 1" in diagnosis
    assert "lengths" in diagnose(judge("rnnt_loss", "rnnt_with_its_lengths_swapped", "fp32"), None)
    assert judge("rnnt_loss", "tests.zoo.rnnt_loss:ForwardBackward", "fp32", world_size=2).status == "pass"


def test_atmorep_half_only_attention_and_then_a_crash_in_backward(judge):
    attention = judge("attention", "half_only_attention", "fp32", "bf16")
    assert (failed_checks(attention), attention.workaround.name) == ({"runs"}, "cast_in_and_out")
    loss = judge("mse_loss", "mse_that_mixes_dtypes_in_forward_only", "fp16+fp32")
    assert "backward raised RuntimeError: Found dtype Float but expected Half" in diagnose(loss, None)
    assert judge("mse_loss", "mse_in_fp32", "fp16+fp32").status == "pass"


def test_apex_half_input_with_fp32_weights(judge):
    mixed = judge("layer_norm", "norm_that_refuses_mixed_dtypes", "fp16+fp32", "fp16")
    assert "forward raised RuntimeError: expected scalar type Half" in diagnose(mixed, None)
    assert mixed.workaround is not None
    assert judge("layer_norm", "norm_that_refuses_mixed_dtypes", "fp16", "fp16").status == "pass"
    assert judge("layer_norm", "norm_in_fp32", "fp16+fp32", "fp16").status == "pass"
