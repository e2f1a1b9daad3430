"""What the three norms share."""

import math

import torch

from ._steps import Steps, rounded


class Norm(Steps):
    """Two-pass normalisation of each row of a matrix. Takes the option `eps`."""

    def rows(self, tensor):
        return tensor.reshape(-1, math.prod(self.normalized_shape))

    def unrows(self, matrix):
        return matrix.reshape(self.shape)

    def parameter(self, tensor):
        return tensor.reshape(1, -1)

    def moments(self, x):
        mean = x.mean(1, keepdim=True)
        mean = mean + (x - mean).mean(1, keepdim=True)
        return mean, (x - mean).square().mean(1, keepdim=True)

    def inverse_std(self, variance):
        return (variance + self.eps).rsqrt()

    def normalise(self, x):
        mean, variance = self.moments(x)
        rstd = self.inverse_std(variance)
        return (x - mean) * rstd, rstd

    def forward(self, x, weight, bias):
        self.shape = x.shape
        normed, rstd = self.normalise(self.rows(x))
        y = normed.clone() if weight is None else normed * self.parameter(weight)
        if bias is not None:
            y += self.parameter(bias)
        return self.unrows(y), (normed, rstd, weight, bias)

    def row_mean(self, terms):
        return terms.mean(1, keepdim=True)

    def input_grad(self, grad, normed, rstd):
        return (grad - self.row_mean(grad) - normed * self.row_mean(grad * normed)) * rstd

    def parameter_sum(self, terms):
        return terms.sum(0)

    def backward(self, grad, normed, rstd, weight, bias):
        grad = self.rows(grad)
        dx = self.input_grad(grad if weight is None else grad * self.parameter(weight), normed, rstd)
        dweight = None if weight is None else self.parameter_sum(grad * normed).view(weight.shape)
        dbias = None if bias is None else self.parameter_sum(grad).view(bias.shape)
        return self.unrows(dx), dweight, dbias


class Welford:
    """Merges the moments of a row's blocks, by Chan's form of Welford's update."""

    def moments(self, x):
        count, mean, squares = 0, 0.0, 0.0
        for block in x.chunk(7, 1):
            size = block.shape[1]
            block_mean, block_variance = super().moments(block)
            delta, share = block_mean - mean, size / (count + size)
            mean = mean + delta * share
            squares = squares + block_variance * size + delta.square() * (count * share)
            count += size
        return mean, squares / count


class RoundsNormed:
    """Keeps the normalised input in the input's dtype, for the affine step and for backward."""

    def normalise(self, x):
        normed, rstd = super().normalise(x)
        return rounded(normed, self.dtypes[0]), rstd


class Fp32UnderAutocast:
    """Follows CUDA's autocast policy for layer_norm."""

    def output_dtype(self):
        return torch.float32 if self.autocast else self.dtypes[0]


def split_sum(terms, dim):
    return sum(block.sum(dim) for block in terms.chunk(13, dim))
