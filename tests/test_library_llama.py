"""The known issues of Llama's layers in transformers, shown without the suite."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from .test_library_faults import off_by

LAYER = SimpleNamespace(num_key_value_groups=1, training=False)


@pytest.fixture(scope="module")
def llama():
    return pytest.importorskip("transformers.models.llama.modeling_llama")


def attend(llama, q, k, v, mask=None):
    return llama.eager_attention_forward(LAYER, q, k, v, mask, q.shape[-1] ** -0.5)[0].transpose(1, 2)


def test_an_fp32_weight_promotes_the_norms_output(llama):
    assert llama.LlamaRMSNorm(4)(torch.ones(4).half()).dtype == torch.float32


def test_rotate_half_refuses_the_other_half_dtype_under_autocast(llama):
    with torch.autocast("cpu", torch.bfloat16), pytest.raises(RuntimeError, match="Unexpected floating ScalarType"):
        llama.rotate_half(torch.ones(4).half())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_cast_of_the_model_spoils_the_angles_of_far_positions(llama, dtype):
    tables = llama.LlamaRotaryEmbedding(llama.LlamaConfig(hidden_size=32, num_attention_heads=1))
    x, position = torch.ones(1, dtype=dtype), torch.tensor([[4000]])
    expected = (4000 * 10000 ** (-torch.arange(16.0).double() / 16)).repeat(2).cos()
    assert off_by(tables(x, position)[0], expected) < 0.005
    assert off_by(tables.to(dtype)(x, position)[0], expected) > 0.05


def test_a_query_with_no_key_attends_to_all(llama):
    eager_mask = pytest.importorskip("transformers.masking_utils").eager_mask
    mask = eager_mask(batch_size=1, q_length=2, kv_length=2, attention_mask=torch.tensor([[False, True]]))
    x = torch.ones(1, 1, 2, 4)
    assert attend(llama, x, x, x, mask)[0, 0, 0].all()
    assert not F.scaled_dot_product_attention(x, x, x, mask == 0)[0, 0, 0].any()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_attention_rounds_its_scores(llama, dtype):
    q, k, v = (6 * torch.randn(3, 1, 4, 32, 64, generator=torch.Generator().manual_seed(0))).to(dtype)
    expected = F.scaled_dot_product_attention(q.double(), k.double(), v.double())
    assert off_by(attend(llama, q, k, v), expected) > 10 * off_by(expected.to(dtype), expected)


def test_attention_overflows_its_scores_before_it_scales_them(llama):
    x = torch.full((1, 1, 2, 64), 40.0).half()
    assert attend(llama, x, x, x).isnan().all()
    assert F.scaled_dot_product_attention(x, x, x).equal(x)
