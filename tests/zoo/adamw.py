"""Drop-ins for torch.optim.AdamW."""

import torch

from ._steps import as_if_contiguous, widen
from .registry import faulty, sound


class AdamW(torch.optim.Optimizer):
    """Computes a step in fp32. Subclasses give `move(param, state, decay, update)`, which takes both off the weight."""

    def __init__(self, params, lr=1e-3, betas=(0.9, 0.999), eps=1e-8, weight_decay=1e-2):
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay})

    def zeros(self, param):
        return torch.zeros_like(widen(param))

    def load_grad(self, grad):
        return widen(grad)

    def square(self, grad):
        return grad * grad

    def denominator(self, second, correction, eps):
        return (second / correction).sqrt() + eps

    @torch.no_grad()
    def step(self, closure=None):
        with torch.enable_grad():
            loss = None if closure is None else closure()
        for group in self.param_groups:
            for param in group["params"]:
                if param.grad is not None:
                    self.step_one(param, self.state[param], group)
        return loss

    def step_one(self, param, state, group):
        if not state:
            state.update(step=0, exp_avg=self.zeros(param), exp_avg_sq=self.zeros(param))
        state["step"] += 1
        step, lr, (beta1, beta2) = state["step"], group["lr"], group["betas"]
        grad = self.load_grad(param.grad)
        first = widen(state["exp_avg"]).lerp(grad, 1 - beta1)
        second = widen(state["exp_avg_sq"]).lerp(self.square(grad), 1 - beta2)
        state["exp_avg"].copy_(first)
        state["exp_avg_sq"].copy_(second)
        update = lr / (1 - beta1**step) * first / self.denominator(second, 1 - beta2**step, group["eps"])
        self.move(param, state, lr * group["weight_decay"], update)

    def load_state_dict(self, state_dict):
        """Restores the state in the dtype it was saved in, where the base class casts it to the weight's."""
        super().load_state_dict(state_dict)
        for group, saved in zip(self.param_groups, state_dict["param_groups"], strict=True):
            for param, index in zip(group["params"], saved["params"], strict=True):
                for name, value in state_dict["state"].get(index, {}).items():
                    if torch.is_tensor(value):
                        self.state[param][name] = value.to(param.device, copy=True)


class Bf16State(AdamW):
    """Keeps the state of bf16 weights in bf16. fp16 has too little range for it."""

    def zeros(self, param):
        return torch.zeros_like(param) if param.dtype == torch.bfloat16 else super().zeros(param)


@sound("adamw")
class MasterWeights(AdamW):
    """Updates an fp32 copy of each weight."""

    def move(self, param, state, decay, update):
        if "master" not in state:
            state["master"] = widen(param).clone()
        master = state["master"]
        param.copy_(master.sub_(decay * master + update))


@sound("adamw")
class StochasticRounding(Bf16State):
    """Rounds the new weight to either neighbour, with the odds that leave it unbiased."""

    def uniform(self, like):
        return torch.rand_like(like)

    def move(self, param, state, decay, update):
        exact = widen(param) - (decay * widen(param) + update)
        near = exact.to(param.dtype)
        error = exact - near
        far = near.nextafter(torch.full_like(near, torch.inf).where(error > 0, -torch.inf))
        param.copy_(far.where(self.uniform(exact) < error / (widen(far) - near), near))


@sound("adamw")
class Kahan(Bf16State):
    """Carries what rounding took from one step into the next."""

    def move(self, param, state, decay, update):
        if "compensation" not in state:
            state["compensation"] = self.zeros(param)
        before = widen(param).clone()
        change = state["compensation"] - (decay * before + update)
        param.copy_(before + change)
        state["compensation"].copy_(change - (param - before))


@faulty("adamw", "forward")
class MovesNoWeight(MasterWeights):
    """Updates the master weights and never copies them back."""

    def move(self, param, state, decay, update):
        super().move(param.clone(), state, decay, update)


@faulty("adamw", "forward", dtype="bf16")
class RoundsToNearest(AdamW):
    """Rounds the new weight to nearest, which loses any update under half its spacing."""

    def move(self, param, state, decay, update):
        param.copy_(widen(param) * (1 - decay) - update)


@faulty("adamw", "forward", dtype="bf16")
class DecayOutsideKahan(Kahan):
    """Decays the weight in place, outside the compensated sum."""

    def move(self, param, state, decay, update):
        super().move(param.mul_(1 - decay), state, 0.0, update)


@faulty("adamw", "forward", dtype="bf16")
class ReusesRandomBits(StochasticRounding):
    """Draws from the same seed at every step, so that each weight always rounds at the same threshold."""

    def uniform(self, like):
        return torch.empty_like(like).uniform_(generator=torch.Generator(like.device).manual_seed(0))


@faulty("adamw", "forward")
class EpsInsideRoot(MasterWeights):
    """Adds eps before taking the square root."""

    def denominator(self, second, correction, eps):
        return (second / correction + eps).sqrt()


@faulty("adamw", "forward")
class SecondMomentUncorrected(MasterWeights):
    """Leaves out the bias correction of the second moment."""

    def denominator(self, second, correction, eps):
        return super().denominator(second, 1.0, eps)


@faulty("adamw", "strided")
class IgnoresGradStrides(MasterWeights):
    """Reads a sliced gradient as if it were contiguous."""

    def load_grad(self, grad):
        return widen(as_if_contiguous(grad))


@faulty("adamw", "forward", dtype="fp16")
class SquaresInFp16(MasterWeights):
    """Squares the gradient in fp16, where 1e-4 gives zero and 1e3 gives inf."""

    def square(self, grad):
        return grad.half().square().to(grad.dtype)
