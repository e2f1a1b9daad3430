"""What the convolutions share."""

import torch
import torch.nn.functional as F

from ._steps import Lowered, SplitsProducts, Steps, named_after


def drop_in(steps):
    def conv(input, weight, bias=None, stride=1, padding=0, dilation=1, groups=1):
        return steps(stride=stride, padding=padding, dilation=dilation, groups=groups)(input, weight, bias)

    return named_after(steps, conv)


class Conv(Steps):
    """Gathers the input's windows into columns, and multiplies once per group."""

    def output_dtype(self):
        return self.autocast or self.dtypes[0]

    def matmul(self, a, b):
        return a @ b

    def pad(self, x):
        return F.pad(x, [self.padding] * 2 * (x.dim() - 2))

    def windows(self, padded, weight):
        """Where each tap reads in a flattened channel, as [taps, *output positions]."""
        sizes = padded.shape[2:]
        index = torch.arange(sizes.numel(), device=padded.device).view(sizes)
        for dim, taps in enumerate(weight.shape[2:]):
            index = index.unfold(dim, (taps - 1) * self.dilation + 1, self.stride)[..., :: self.dilation]
        return index.flatten(len(sizes)).movedim(-1, 0)

    def columns(self, padded, index):
        """[groups, channels of a group * taps, batch * output positions]"""
        gathered = padded.flatten(2)[:, :, index.flatten(1)].movedim(0, 2)
        return gathered.reshape(self.groups, -1, len(padded) * index[0].numel())

    def filters(self, weight):
        return weight.reshape(self.groups, len(weight) // self.groups, -1)

    def forward(self, x, weight, bias):
        padded = self.pad(x)
        index = self.windows(padded, weight)
        y = self.matmul(self.filters(weight), self.columns(padded, index)).reshape(len(weight), -1)
        if bias is not None:
            y = y + bias[:, None]
        return y.view(len(weight), len(x), *index.shape[1:]).transpose(0, 1).contiguous(), (padded, weight, index)

    def input_grad(self, grad, padded, weight, index):
        columns = self.matmul(self.filters(weight).mT, grad).view(padded.shape[1], len(index), len(padded), -1)
        dx = padded.new_zeros(padded.flatten(2).shape)
        return dx.index_add_(2, index.flatten(), columns.movedim(2, 0).flatten(2)).view(padded.shape)

    def weight_grad(self, grad, columns):
        return self.matmul(grad, columns.mT)

    def bias_grad(self, grad):
        return grad.sum(2).flatten()

    def backward(self, grad, padded, weight, index):
        grad = grad.transpose(0, 1).reshape(self.groups, len(weight) // self.groups, -1)
        inside = [slice(self.padding, size - self.padding) for size in padded.shape[2:]]
        dx = self.input_grad(grad, padded, weight, index)[(..., *inside)]
        return dx, self.weight_grad(grad, self.columns(padded, index)).reshape(weight.shape), self.bias_grad(grad)


class SplitK(Lowered, SplitsProducts, Conv):
    pass


class SplitKForward:
    """Gives one of PyTorch's convolution modules a forward that lowers the operands and splits each product."""

    def forward(self, input):
        options = {name: getattr(self, name)[0] for name in ("stride", "padding", "dilation")}
        return SplitK(groups=self.groups, **options)(input, self.weight, self.bias)
