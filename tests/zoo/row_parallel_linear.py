"""Linear layers whose input features are split among the ranks."""

from ._shards import ShardedLinear, linear_drop_in
from .registry import faulty, sound


class RowParallel(ShardedLinear):
    def output(self, product, bias):
        return super().output(self.all_reduce(product), bias)


@sound("row_parallel_linear")
@linear_drop_in
class ReducesInFp32(RowParallel):
    """Adds the ranks' products in fp32, then the bias, and rounds once."""


@faulty("row_parallel_linear", "forward", world_size=2)
@linear_drop_in
class BiasOnEveryRank(ShardedLinear):
    """Adds the bias before the reduction, so once per rank."""

    def output(self, product, bias):
        return self.all_reduce(super().output(product, bias))


@faulty("row_parallel_linear", "forward", dtype="bf16", world_size=3)
@linear_drop_in
class ReducesInHalf(RowParallel):
    """Sends and adds the ranks' products in the output's dtype, which shows when they cancel."""

    def all_reduce(self, tensor):
        return super().all_reduce(tensor.to(self.output_dtype())).to(tensor.dtype)


@faulty("row_parallel_linear", "backward", world_size=2)
@linear_drop_in
class ReducesWholeBiasGrad(RowParallel):
    """Reduces the bias's gradient, which every rank already has whole."""

    def backward(self, grad, x, weight):
        dx, dw, db = super().backward(grad, x, weight)
        return dx, dw, self.all_reduce(db)
