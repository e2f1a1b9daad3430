"""Codes of e2m1, two in a byte with the first in its low half."""

import torch


def packed(values):
    numbers = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    codes = torch.bucketize(values.abs().contiguous(), (numbers[1:] + numbers[:-1]) / 2) + 8 * (values < 0)
    codes = codes.flatten(1).to(torch.uint8)
    return (codes[:, ::2] | codes[:, 1::2] << 4).view(torch.float4_e2m1fn_x2)
