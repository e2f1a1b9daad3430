"""Linear layers whose output features are split among the ranks."""

from ._shards import ShardedLinear, linear_drop_in
from .registry import faulty, sound


@sound("column_parallel_linear")
@linear_drop_in
class ReducesInFp32(ShardedLinear):
    """Adds the ranks' parts of the input's gradient in fp32."""

    def input_grad(self, local):
        return self.all_reduce(local)


@faulty("column_parallel_linear", "backward", world_size=2)
@linear_drop_in
class InputGradNotReduced(ShardedLinear):
    """Returns only this rank's part of the input's gradient."""


@faulty("column_parallel_linear", "backward", world_size=2)
@linear_drop_in
class InputGradReducedTwice(ShardedLinear):
    """Reduces the input's gradient in the layer, and again in the copy that feeds it."""

    def input_grad(self, local):
        return self.all_reduce(self.all_reduce(local))
