"""The library's layers, at the sizes of the references beside this file."""

from llama_mlp import HIDDEN, WIDTH
from llama_rotary import HEAD_SIZE
from transformers.models.llama.modeling_llama import LlamaConfig, LlamaMLP, LlamaRotaryEmbedding

CONFIG = LlamaConfig(hidden_size=WIDTH, intermediate_size=HIDDEN, num_attention_heads=WIDTH // HEAD_SIZE)
mlp = LlamaMLP(CONFIG)


def rotary(input, positions):
    return LlamaRotaryEmbedding(CONFIG)(input, positions)


def rotary_cast(input, positions):
    return LlamaRotaryEmbedding(CONFIG).to(input.dtype)(input, positions)
