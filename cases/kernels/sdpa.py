"""Each back end of scaled_dot_product_attention alone, so that it raises where PyTorch would pick another."""

from functools import partial
from typing import Any

from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention


def _attention(backend: SDPBackend, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
    with sdpa_kernel(backend):
        return scaled_dot_product_attention(query, key, value, **options)


math = partial(_attention, SDPBackend.MATH)
flash = partial(_attention, SDPBackend.FLASH_ATTENTION)
efficient = partial(_attention, SDPBackend.EFFICIENT_ATTENTION)
cudnn = partial(_attention, SDPBackend.CUDNN_ATTENTION)
