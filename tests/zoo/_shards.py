"""Parts shared by the sharded kernels."""

import torch
import torch.distributed as dist

from ._steps import Steps, named_after


class Sharded(Steps):
    """Steps with a `group`. The collectives leave their argument as it was."""

    @property
    def rank(self):
        return dist.get_rank(self.group)

    @property
    def ranks(self):
        return dist.get_world_size(self.group)

    def output_dtype(self):
        return self.autocast or self.dtypes[0]

    def all_reduce(self, tensor, op=dist.ReduceOp.SUM):
        total = tensor.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, op, self.group)
        return total

    def all_gather(self, tensor):
        parts = [tensor.new_empty(tensor.shape) for _ in range(self.ranks)]
        dist.all_gather(parts, tensor.contiguous(), self.group)
        return parts


def linear_drop_in(steps):
    def parallel_linear(input, weight, bias, group):
        return steps(group=group)(input, weight, bias)

    return named_after(steps, parallel_linear)


class ShardedLinear(Sharded):
    """The local part of a linear layer, whose shard may be empty."""

    def output(self, product, bias):
        return product if bias is None else product + bias

    def input_grad(self, local):
        return local

    def forward(self, x, weight, bias):
        return self.output(x @ weight.T, bias), (x, weight)

    def backward(self, grad, x, weight):
        grad_rows, x_rows = (torch.atleast_2d(t).flatten(0, -2) for t in (grad, x))
        return self.input_grad(grad @ weight), grad_rows.T @ x_rows, grad_rows.sum(0)
