"""Planning a run and driving it through pytest. `survey` and `handlers` run in workers, and import torch."""
