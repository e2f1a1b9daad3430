"""Training tiny models under each recipe. `models` and `loop` run in a worker, and only they import torch."""
