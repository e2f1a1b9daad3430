"""Kernels for silu(gate) * up."""

from ._steps import Steps, as_if_contiguous, named_after, rounded, widen
from .registry import faulty, sound


def drop_in(steps):
    def swiglu(gate, up):
        return steps()(gate, up)

    return named_after(steps, swiglu)


class SwiGlu(Steps):
    def sigmoid(self, gate):
        return 1 / (1 + (-gate).exp())

    def silu(self, gate):
        return gate * self.sigmoid(gate)

    def forward(self, gate, up):
        return self.silu(gate) * up, (gate, up)

    def silu_grad(self, grad, up):
        return grad * up

    def backward(self, grad, gate, up):
        slope = self.sigmoid(gate) * (1 + gate * self.sigmoid(-gate))
        return self.silu_grad(grad, up) * slope, grad * self.silu(gate)


@sound("swiglu")
@drop_in
class RoundsOnce(SwiGlu):
    """Works in fp32, and recomputes the activation in backward."""


@sound("swiglu")
@drop_in
class RoundsActivation(SwiGlu):
    """Rounds the activation before forward's product, as Liger and vLLM do."""

    def sigmoid(self, gate):
        return gate.sigmoid()

    def forward(self, gate, up):
        return rounded(self.silu(gate), self.dtypes[0]) * up, (gate, up)


@faulty("swiglu", "forward")
@drop_in
class ExpOverflows(SwiGlu):
    """Takes the sigmoid as e / (1 + e), which is NaN for a gate over 88."""

    def sigmoid(self, gate):
        return gate.exp() / (1 + gate.exp())


@faulty("swiglu", "backward", dtype="fp16")
@drop_in
class GradientViaBf16(SwiGlu):
    """Keeps grad * up in bf16 for either 16-bit dtype, so that it cannot overflow."""

    def silu_grad(self, grad, up):
        product = grad * up
        return widen(product.bfloat16()) if self.dtypes[0].itemsize == 2 else product


@faulty("swiglu", "inputs_untouched")
@drop_in
class GradientsOverInputs(SwiGlu):
    """Saves memory by writing the gradients over a contiguous gate and up."""

    def __call__(self, *tensors):
        self.buffers = [t.data for t in tensors]
        return super().__call__(*tensors)

    def store_grads(self, grads, needed):
        for buffer, grad in zip(self.buffers, grads, strict=True):
            buffer.contiguous().copy_(grad)
        return super().store_grads(grads, needed)


@faulty("swiglu", "strided")
@drop_in
class RowStrideIgnored(SwiGlu):
    """Checks only the last stride, and so misreads the two halves of a fused projection."""

    def load(self, tensor):
        return widen(as_if_contiguous(tensor) if tensor.stride(-1) == 1 else tensor)
