"""What is forgiven at kinks and near ties."""

import torch

from ._tools import NOT_JUDGED, Pin, bf16, judge, layer_norm, softmax, softmax_by_log, stored, with_gradient


def mask_of_an_unfused_norm():
    """Where a LayerNorm that stores every step exceeds 1."""

    def kernel(x):
        centred = stored(x.float() - stored(x.float().mean(-1, keepdim=True)))
        scale = stored(torch.rsqrt(stored(stored(centred.square()).mean(-1, keepdim=True)) + 1e-5))
        return stored(centred * scale) > 1

    return judge(kernel, lambda x: layer_norm(x) > 1, bf16(512, 64, seed=12) + 1)


def wrong_threshold():
    """Where a LayerNorm exceeds 1.02, for 1."""
    return judge(lambda x: layer_norm(x.float()) > 1.02, lambda x: layer_norm(x) > 1, bf16(512, 64))


def _maximum(x):
    return x.max(-1).values


def last_of_equal_maxima():
    """A maximum whose gradient goes to the last of a row of zeros, and not to the first."""
    x = bf16(256, 32)
    x[:72] = 0
    return judge(lambda x: _maximum(x.flip(-1)), _maximum, x.requires_grad_())


def _stray_gradients(tied_rows, wrong):
    """Each tied row has two elements that the draws change. The errors cancel, or their total would show them."""
    x = bf16(512, 8).clamp(max=2)
    x[:, 0], x[:tied_rows, 1] = 3, 3
    error = torch.zeros_like(x)
    error[:wrong:2, -1], error[1:wrong:2, -1] = 1, -1
    return judge(lambda x: _maximum(with_gradient(x, error.add)), _maximum, x.requires_grad_())


def strays_beside_few_ties():
    """A maximum that gives a gradient to 12 wrong elements, where ties change 32."""
    return _stray_gradients(tied_rows=16, wrong=12)


def strays_beside_many_ties():
    """A maximum that gives a gradient to 1.4% of its elements wrongly, where ties change 12%."""
    return _stray_gradients(tied_rows=256, wrong=56)


def _token(probabilities, tokens):
    return tokens.gather(-1, probabilities.argmax(-1, keepdim=True))


def _likeliest_token(kernel):
    tokens = torch.rand(2048, 64, generator=torch.Generator().manual_seed(1)).argsort(-1)
    return judge(kernel, lambda x, tokens: _token(softmax(x), tokens), bf16(2048, 64, seed=1) * 0.3, tokens)


def token_by_stored_log_probabilities():
    """The likeliest token, chosen by log-probabilities in bf16."""
    return _likeliest_token(lambda x, tokens: _token(softmax_by_log(x), tokens))


def wrong_tokens():
    """The likeliest token, except in the first 7 rows of 2,048, which get the least likely."""
    return _likeliest_token(lambda x, tokens: _token(torch.cat([-x[:7], x[7:]]), tokens))


def _selected(kernel):
    return judge(kernel, lambda x, y: x[(x * y).sigmoid() > 0.8], bf16(16384, seed=3) * 2, bf16(16384, seed=12))


def selection_by_a_stored_score():
    """The elements whose score exceeds 0.8, where both are in bf16."""
    threshold = stored(torch.tensor(0.8))
    return _selected(lambda x, y: x[stored(stored(x.float() * y.float()).sigmoid()) > threshold])


def selection_that_ends_early():
    """The elements whose score exceeds 0.8, less the last 60."""
    return _selected(lambda x, y: x[(x.float() * y.float()).sigmoid() > 0.8][:-60])


PINS = {
    "KINK_REACH": Pin(3, 12, mask_of_an_unfused_norm, wrong_threshold),
    "STRAY_VALUES": Pin(0.0625, 0.5, last_of_equal_maxima, strays_beside_few_ties),
    "STRAY_INTEGERS": Pin(0.01, 0.04, token_by_stored_log_probabilities, wrong_tokens),
    "MOST_STRAYS": Pin(0.005, 0.02, last_of_equal_maxima, strays_beside_many_ties),
    # A result of another size cannot be compared, so at best it is not judged.
    "SIZE_OVER_DRAWS": Pin(
        1.5, 6, selection_by_a_stored_score, selection_that_ends_early, cleared=NOT_JUDGED, missed=NOT_JUDGED
    ),
}
