"""Models from other libraries, as an audit's factories, and faults to plant in them. Only `real=True` downloads."""

import ast
import inspect

import torch
from torch import nn

TEXT = (
    "The ferry left the harbour at six, before the fog had lifted, and the pilot steered by the bell on the sea wall. "
    "Most of the passengers were asleep. A woman in the bow counted the buoys aloud, and wrote each number in a book. "
    "By noon the islands were in sight, low and brown, with a row of white houses along the only road. "
    "Nobody met the boat, so the crew stacked the mail and the flour on the pier, and covered them against the rain. "
)


def tokens(name, real):
    if not real:
        return torch.randint(0, 100, (2, 16))
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(name)(TEXT * 3, return_tensors="pt").input_ids[0, :256].view(2, 128)


def gpt2(real=False):
    from transformers import GPT2Config, GPT2LMHeadModel

    name, small = "openai-community/gpt2", {"n_layer": 2, "n_embd": 32, "n_head": 2, "vocab_size": 100}
    small |= {"bos_token_id": 0, "eos_token_id": 0}
    model = GPT2LMHeadModel.from_pretrained(name) if real else GPT2LMHeadModel(GPT2Config(**small))
    ids = tokens(name, real)
    return model.train(), (ids,), {"labels": ids}, None


def bert(real=False, **changes):
    from transformers import BertConfig, BertForMaskedLM

    name = "google-bert/bert-base-uncased"
    small = {"num_hidden_layers": 2, "hidden_size": 32, "num_attention_heads": 2, "intermediate_size": 64}
    if real:
        model = BertForMaskedLM.from_pretrained(name, **changes)
    else:
        model = BertForMaskedLM(BertConfig(vocab_size=110, **small | changes))
    ids = tokens(name, real)
    hidden, visible = torch.rand(ids.shape) < 0.15, torch.ones_like(ids)
    visible[1, -5:] = 0
    labels = ids.masked_fill(~hidden, -100)
    return model.train(), (ids.masked_fill(hidden, 103),), {"attention_mask": visible, "labels": labels}, None


def emformer(real=False):
    """The real one has the published architecture and random weights."""
    from torchaudio.functional import rnnt_loss
    from torchaudio.models import emformer_rnnt_base, emformer_rnnt_model

    small = {
        **dict.fromkeys(["encoding_dim", "transformer_ffn_dim", "symbol_embedding_dim"], 32),
        "input_dim": 80,
        "num_symbols": 30,
        "segment_length": 16,
        "right_context_length": 4,
        "time_reduction_input_dim": 8,
        "time_reduction_stride": 4,
        "transformer_num_heads": 2,
        "transformer_num_layers": 2,
        "transformer_dropout": 0.1,
        "transformer_activation": "gelu",
        "transformer_left_context_length": 30,
        "transformer_max_memory_size": 0,
        "transformer_weight_init_scale_strategy": "depthwise",
        "transformer_tanh_on_mem": True,
        "num_lstm_layers": 1,
        "lstm_layer_norm": True,
        "lstm_layer_norm_epsilon": 1e-3,
        "lstm_dropout": 0.3,
    }
    model = emformer_rnnt_base(1025) if real else emformer_rnnt_model(**small)
    frames, labels = (132, 12) if real else (36, 4)
    targets = torch.randint(1, 30, (2, labels), dtype=torch.int32)
    lengths = torch.tensor([labels, labels - 1], dtype=torch.int32)
    args = (
        torch.randn(2, frames, 80),
        torch.tensor([frames - 4, frames - 12]),
        nn.functional.pad(targets, (1, 0)),
        lengths,
    )

    def loss_fn(output):
        logits, logit_lengths, *_ = output
        return rnnt_loss(logits.float(), targets, logit_lengths.int(), lengths, blank=0)

    return model.train(), args, None, loss_fn


def working_dtype(x):
    return torch.get_autocast_dtype(x.device.type) if torch.is_autocast_enabled(x.device.type) else x.dtype


class ShiftedAndBack(torch.autograd.Function):
    """Exact in exact arithmetic. In half precision it loses about five bits, in one direction only."""

    @staticmethod
    def forward(ctx, x, dtype, in_backward):
        ctx.lose = lambda t: ((t + (shift := 48 * t[t != 0].float().square().mean().sqrt())).to(dtype) - shift).to(
            t.dtype
        )
        ctx.in_backward = in_backward
        return x.clone() if in_backward else ctx.lose(x)

    @staticmethod
    def backward(ctx, gradient):
        return ctx.lose(gradient) if ctx.in_backward else gradient, None, None


def plant(model, name, in_backward=False):
    """In the module's own code, on its first result."""
    module = model.get_submodule(name)
    sound = module.forward

    def faulty(*args, **kwargs):
        result = sound(*args, **kwargs)
        first, *rest = result if isinstance(result, tuple) else (result,)
        first = ShiftedAndBack.apply(first, working_dtype(first), in_backward)
        return (first, *rest) if isinstance(result, tuple) else first

    module.forward = faulty


# A leaf, a norm, and a module with children.
PLACES = {
    gpt2: ["transformer.h.1.mlp.c_fc", "transformer.h.0.ln_2", "transformer.h.1.attn"],
    bert: [
        "bert.encoder.layer.1.intermediate.dense",
        "bert.embeddings.LayerNorm",
        "bert.encoder.layer.0.attention.self",
    ],
    emformer: [
        "transcriber.transformer.emformer_layers.1.pos_ff.1",
        "predictor.input_layer_norm",
        "transcriber.transformer.emformer_layers.0.attention",
    ],
}


SMALL = {"vocab_size": 128, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 2, "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}


def causal_lm(kind, length=32, **changes):
    """A small one of transformers' architectures with random weights, and a batch for it."""
    from transformers import AutoConfig, AutoModelForCausalLM

    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **SMALL | changes))
    ids = torch.randint(1, 128, (2, length))
    return model.train(), {"input_ids": ids, "labels": ids, "use_cache": False}


def flan_t5():
    from transformers import AutoModelForSeq2SeqLM

    name = "google/flan-t5-small"
    ids = tokens(name, real=True)[:, :64].contiguous()
    return AutoModelForSeq2SeqLM.from_pretrained(name).train(), (ids,), {"labels": ids[:, :32].contiguous()}, None


EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2}
VISION = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 128}
# The audit's false alarms are counted on these.
ARCHITECTURES = {
    "qwen2": {},
    "qwen3_moe": {**EXPERTS, "moe_intermediate_size": 32, "head_dim": 16},
    "olmoe": EXPERTS,
    "granitemoe": {"num_local_experts": 8},
    "gemma2": {"head_dim": 16},
    "phi3": {},
    "gpt_neox": {},
    "opt": {"ffn_dim": 128, "word_embed_proj_dim": 64},
    "bloom": {},
    "vit": {**VISION, "image_size": 32, "patch_size": 8},
    "convnext": {"num_stages": 2, "hidden_sizes": [16, 32], "depths": [1, 1]},
    "swin": {"image_size": 32, "embed_dim": 16, "depths": [2, 2], "num_heads": [2, 2], "window_size": 4},
}


def architecture(kind):
    from transformers import AutoConfig, AutoModelForImageClassification

    if kind not in ("vit", "convnext", "swin"):
        return causal_lm(kind, **ARCHITECTURES[kind])
    model = AutoModelForImageClassification.from_config(
        AutoConfig.for_model(kind, num_labels=10, **ARCHITECTURES[kind])
    )
    return model.train(), {"pixel_values": torch.randn(4, 3, 32, 32), "labels": torch.randint(10, (4,))}


def keep_mamba_state_in_half(patch):
    """`patch` is as `setattr`. The stock scan carries its state in fp32."""
    from transformers.models.mamba import modeling_mamba

    stock = "ssm_state = discrete_A[:, :, index] * ssm_state + deltaB_u[:, :, index]"
    functions = {getattr(each, "name", None): each for each in ast.parse(inspect.getsource(modeling_mamba)).body}
    source = ast.unparse(functions["mamba_selective_scan"]).partition("\n")[2]  # less its decorator
    assert stock in source
    namespace = dict(vars(modeling_mamba))
    exec(source.replace(stock, f"{stock}; ssm_state = ssm_state.to(B.dtype)"), namespace)
    patch(modeling_mamba, "mamba_selective_scan", namespace["mamba_selective_scan"])
