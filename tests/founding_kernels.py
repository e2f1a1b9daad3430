"""Kernels that behave as in the five reports that this project starts from, and their fixes."""

import torch
import torch.nn.functional as F

from .zoo import attention, lstm, rnnt_loss


class DeclaredDtypeLSTM(lstm.Fp32Inside):
    """As cuDNN's did, it answers in fp16 under bf16 autocast. `fixes` says what is cast back."""

    fixes = ()

    def forward(self, *args):
        output, states = super().forward(*args)
        if torch.is_autocast_enabled("cpu"):
            output = output if "output" in self.fixes else output.half()
            states = states if "states" in self.fixes else tuple(state.half() for state in states)
        return output, states


class OutputFixedLSTM(DeclaredDtypeLSTM):
    fixes = ("output",)


class FixedLSTM(DeclaredDtypeLSTM):
    fixes = ("output", "states")


def dropout_without_bf16(x, p, training):
    if x.dtype == torch.bfloat16:
        raise RuntimeError("bernoulli is not implemented for bf16")
    return F.dropout(x, p, training)


def norm_in_its_inputs_dtype(x, shape, weight, bias, eps):
    dims = tuple(range(-len(shape), 0))
    centred = x - x.mean(dims, keepdim=True)
    y = centred * torch.rsqrt(centred.square().mean(dims, keepdim=True) + eps)
    y = y if weight is None else y * weight
    return y if bias is None else y + bias


def norm_in_fp32(x, shape, weight, bias, eps):
    return F.layer_norm(x.float(), shape, *(t if t is None else t.float() for t in (weight, bias)), eps).to(x.dtype)


def norm_that_refuses_mixed_dtypes(x, shape, weight, bias, eps):
    if weight is not None and weight.dtype != x.dtype:
        raise RuntimeError("expected scalar type Half but found Float")
    return norm_in_fp32(x, shape, weight, bias, eps)


def rnnt_without_a_device_guard(*args, **options):
    loss = rnnt_loss.ForwardBackward(*args, **options)
    return loss * (torch.distributed.get_rank() == 0)


def rnnt_with_its_lengths_swapped(logits, targets, logit_lengths, target_lengths, **options):
    return rnnt_loss.ForwardBackward(logits, targets, target_lengths, logit_lengths, **options)


def half_only_attention(query, key, value, **options):
    if query.dtype == torch.float32:
        raise RuntimeError("only fp16 and bf16 are supported")
    return attention.RoundsOnce(query, key, value, **options)


def mse_that_mixes_dtypes_in_forward_only(input, target, reduction):
    def backward(gradient):
        if input.dtype != target.dtype:
            raise RuntimeError("Found dtype Float but expected Half")

    loss = mse_in_fp32(input, target, reduction)
    if loss.requires_grad:
        loss.register_hook(backward)
    return loss


def mse_in_fp32(input, target, reduction):
    return F.mse_loss(input.float(), target.float(), reduction=reduction)
