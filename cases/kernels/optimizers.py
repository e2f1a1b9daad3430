"""The other two forms of torch.optim.AdamW."""

from functools import partial

import torch

foreach = partial(torch.optim.AdamW, foreach=True)
fused = partial(torch.optim.AdamW, fused=True)
