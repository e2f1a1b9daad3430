"""ml-explore/mlx#3800: on Metal, the input gradient of conv2d was wrong when the convolution was both grouped and
strided. That gradient is a convolution with a dilated input, and the dispatcher sent grouped convolutions to a
group-aware kernel only when their input was not dilated, so these fell through to the dense kernels.

Chosen: rests on the report's text alone. The dense kernel is taken to read as many channels per filter tap as the
incoming gradient has, through the strides of the grouped filter, with zeros after the buffer. Tensors are channels-last
as in MLX; the stride and the padding are the same along both axes.
"""

import torch

from tests.reported.comparing import is_near, with_gradients


def _nchw(t):
    return t.float().permute(0, 3, 1, 2).contiguous()


def _nhwc(t, dtype):
    return t.permute(0, 2, 3, 1).contiguous().to(dtype)


def reference(x, weight, stride=1, padding=0, groups=1):
    return _nhwc(torch.nn.functional.conv2d(_nchw(x), _nchw(weight), None, stride, padding, 1, groups), x.dtype)


def _as_dense(weight, groups):
    """The filter that a kernel unaware of groups sees in the transposed weight of the backward pass."""
    outputs, height, width, per_group = weight.shape
    swapped = weight.float().reshape(groups, outputs // groups, height, width, per_group).permute(0, 4, 2, 3, 1)
    memory = torch.cat([swapped.reshape(-1), torch.zeros(outputs)])
    tap = outputs // groups
    shape, strides = (outputs, groups * per_group, height, width), (1, height * width * tap, width * tap, tap)
    return memory.as_strided(shape, strides).contiguous()


class _Conv2d(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, stride, padding, groups, fixed):
        if x.dim() != 4 or weight.dim() != 4 or x.numel() == 0 or weight.numel() == 0:
            raise ValueError("expected non-empty four-dimensional tensors")
        if groups < 1 or x.shape[3] != weight.shape[3] * groups or weight.shape[0] % groups:
            raise ValueError("the channels do not divide into the groups")
        if stride < 1 or padding < 0 or any(x.shape[i] + 2 * padding < weight.shape[i] for i in (1, 2)):
            raise ValueError("the filter does not fit the padded input")
        ctx.save_for_backward(x, weight)
        ctx.options = (stride, padding, groups, fixed)
        return _nhwc(torch.nn.functional.conv2d(_nchw(x), _nchw(weight), None, stride, padding, 1, groups), x.dtype)

    @staticmethod
    def backward(ctx, d_out):
        (x, weight), (stride, padding, groups, fixed) = ctx.saved_tensors, ctx.options
        image, filters, d_out = _nchw(x), _nchw(weight), _nchw(d_out)
        input_dilated = stride > 1
        if groups > 1 and (fixed or not input_dilated):
            d_x = torch.nn.grad.conv2d_input(image.shape, filters, d_out, stride, padding, 1, groups)
        else:
            d_x = torch.nn.grad.conv2d_input(image.shape, _as_dense(weight, groups), d_out, stride, padding)
        d_weight = torch.nn.grad.conv2d_weight(image, filters.shape, d_out, stride, padding, 1, groups)
        return _nhwc(d_x, x.dtype), _nhwc(d_weight, weight.dtype), None, None, None, None


def bad(x, weight, stride=1, padding=0, groups=1):
    return _Conv2d.apply(x, weight, stride, padding, groups, False)


def ok(x, weight, stride=1, padding=0, groups=1):
    return _Conv2d.apply(x, weight, stride, padding, groups, True)


kwargs = {"stride": 1, "padding": 1, "groups": 2}


def example():
    torch.manual_seed(0)
    return torch.randn(2, 8, 8, 8, requires_grad=True), torch.randn(16, 3, 3, 4, requires_grad=True)


def trigger():
    args = example()
    depthwise = (args[0], torch.randn(8, 3, 3, 1, requires_grad=True))
    strided = {"stride": 2, "padding": 1, "groups": 8}
    for case, options in ((args, kwargs), (depthwise, strided)):
        got, want = (with_gradients(fn, case, **options) for fn in (ok, reference))
        assert all(is_near(a, b, 1e-5) for a, b in zip(got, want))
    assert not is_near(with_gradients(bad, depthwise, **strided)[1], want[1], 0.1)
