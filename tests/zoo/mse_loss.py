"""Drop-ins for F.mse_loss."""

import torch

from ._losses import Fused, as_function, autocast_dtype, blocks, resolve_reduction
from .registry import faulty, sound


class MSELoss(Fused):
    def __call__(self, input, target, size_average=None, reduce=None, reduction="mean"):
        self.reduction = resolve_reduction(size_average, reduce, reduction)
        input, target = torch.broadcast_tensors(input, target)
        self.count = input.numel() if self.reduction == "mean" else 1
        return self.apply(input, target)

    def forward(self, ctx, x, target):
        ctx.save_for_backward(x, target)
        return self.loss(x, target)

    def backward(self, ctx, grad):
        x, target = ctx.saved_tensors
        dx = (x.float() - target.float()) * self.factor(x) * grad
        return self.route(ctx, dx, x, target)

    def loss(self, x, target):
        squares = self.squares(x, target)
        return squares if self.reduction == "none" else self.total(squares) / self.count

    def squares(self, x, target):
        return (x.float() - target.float()).square()

    def total(self, squares):
        return squares.sum()

    def factor(self, x):
        return 2 / self.count

    def route(self, ctx, dx, x, target):
        return dx.to(x.dtype), -dx.to(target.dtype)


@sound("mse_loss")
@as_function
class AlwaysFp32(MSELoss):
    """Hand-written backward; the loss is always fp32."""


@sound("mse_loss")
@as_function
class SplitSum(MSELoss):
    """Autograd through a two-level sum; with autocast off the loss has the promoted dtype."""

    def apply(self, x, target):
        loss = self.loss(x, target)
        return loss if autocast_dtype(x) else loss.to(torch.result_type(x, target))

    def total(self, squares):
        return blocks(squares.flatten(), 256).sum(-1).sum()


@faulty("mse_loss", "forward", dtype="fp16")
@as_function
class SquaredInHalf(MSELoss):
    """Squares before widening, so differences above 256 overflow fp16."""

    def squares(self, x, target):
        return (x - target).square().float()


@faulty("mse_loss", "forward")
@as_function
class TailDropped(MSELoss):
    """The number of blocks is rounded down, so the sum misses a ragged last block."""

    def total(self, squares):
        return squares.flatten()[: max(squares.numel() // 256, 1) * 256].sum()


@faulty("mse_loss", "loss_scale", dtype="fp16")
@as_function
class FactorInHalf(MSELoss):
    """2 / N is held in fp16 for fp16 inputs, where it is subnormal for a large mean."""

    def factor(self, x):
        exact = super().factor(x)
        return x.new_tensor(exact).float() if x.dtype == torch.float16 else exact


@faulty("mse_loss", "grad_dtype", dtype="bf16+fp32")
@as_function
class OneGradientBuffer(MSELoss):
    """The target's gradient is the negated input gradient, in the input's dtype."""

    def route(self, ctx, dx, x, target):
        return dx.to(x.dtype), -dx.to(x.dtype)


@faulty("mse_loss", "frozen")
@as_function
class TargetNeedsInput(MSELoss):
    """The target's gradient is read from a buffer that is filled only if the input needs one."""

    def route(self, ctx, dx, x, target):
        return super().route(ctx, dx if ctx.needs_input_grad[1] else dx.zero_(), x, target)


@faulty("mse_loss", "runs", dtype="bf16+fp32", autocast="bf16")
@as_function
class BackwardWantsOneDtype(MSELoss):
    """Forward accepts mixed dtypes, but backward has no kernel for them."""

    def route(self, ctx, dx, x, target):
        if x.dtype != target.dtype:
            raise RuntimeError(f"Found dtype {target.dtype} but expected {x.dtype}")
        return super().route(ctx, dx, x, target)


@faulty("mse_loss", "forward", dtype="bf16+fp32")
@as_function
class TargetNarrowed(MSELoss):
    """The target is cast to the input's dtype, which swamps small residuals."""

    def squares(self, x, target):
        return super().squares(x, target.to(x.dtype))


@faulty("mse_loss", "between_calls")
@as_function
class OneWorkspace(MSELoss):
    """Forward leaves the differences in a workspace that all calls share."""

    def forward(self, ctx, x, target):
        type(self).differences = x.float() - target.float()
        return super().forward(ctx, x, target)

    def backward(self, ctx, grad):
        x, target = ctx.saved_tensors
        return self.route(ctx, type(self).differences * self.factor(x) * grad, x, target)


_RESULTS = {}


@faulty("mse_loss", "between_calls")
@as_function
class OneOutputBuffer(MSELoss):
    """Every call of a shape writes its result to the same memory."""

    def forward(self, ctx, x, target):
        loss = super().forward(ctx, x, target)
        return _RESULTS.setdefault(loss.shape, torch.empty_like(loss)).data.copy_(loss).data


@faulty("mse_loss", "nan_and_inf")
@as_function
class SkipsNaN(MSELoss):
    """A comparison that guards the sum lets NaN count as zero."""

    def squares(self, x, target):
        squares = super().squares(x, target)
        return squares.where(squares > 0, 0)


@faulty("mse_loss", "nan_and_inf", dtype="fp16")
@as_function
class SaturatesGradients(MSELoss):
    """Stores gradients with a saturating cast, so GradScaler never sees an overflow."""

    def route(self, ctx, dx, x, target):
        return super().route(ctx, dx.clamp(-65504, 65504), x, target)
