"""unslothai/unsloth-zoo#593: the chunked kernel that turns hidden states into the log-probabilities of chosen tokens
soft-capped a logit by multiplying the tanh by the logit itself instead of by the cap. The fix multiplies by the cap.

Chosen: four chunks of rows; a cap of zero means none, which the example uses; the options that scale the logits are
left out, apart from the temperature. Rests on the report's text alone.
"""

import torch

from tests.reported.comparing import relative_error

CHUNKS = 4


def reference(hidden, lm_head, index, logit_softcapping=0.0, temperature=1.0):
    logits = hidden @ lm_head.T
    if logit_softcapping != 0:
        logits = torch.tanh(logits / logit_softcapping) * logit_softcapping
    return (logits.float() / temperature).log_softmax(-1).gather(-1, index[..., None])[..., 0]


def _kernel(hidden, lm_head, index, logit_softcapping, temperature, fixed):
    assert hidden.shape[:-1] == index.shape and hidden.shape[-1] == lm_head.shape[1]
    out = []
    for rows, tokens in zip(hidden.flatten(0, -2).chunk(CHUNKS), index.flatten().chunk(CHUNKS)):
        logits = rows @ lm_head.T
        if logit_softcapping != 0:
            logits = (logit_softcapping if fixed else logits) * torch.tanh(logits / logit_softcapping)
        logits = logits.float() / temperature
        out.append(logits.gather(1, tokens[:, None])[:, 0] - logits.logsumexp(1))
    return torch.cat(out).view(index.shape)


def bad(hidden, lm_head, index, logit_softcapping=0.0, temperature=1.0):
    return _kernel(hidden, lm_head, index, logit_softcapping, temperature, False)


def ok(hidden, lm_head, index, logit_softcapping=0.0, temperature=1.0):
    return _kernel(hidden, lm_head, index, logit_softcapping, temperature, True)


def example():
    torch.manual_seed(0)
    return torch.randn(2, 16, 64), torch.randn(256, 64) / 8, torch.randint(256, (2, 16))


kwargs = {"logit_softcapping": 0.0, "temperature": 1.0}


def trigger():
    hidden, lm_head, index = example()
    assert relative_error(ok(hidden, lm_head, index), reference(hidden, lm_head, index)) < 1e-5
    args = hidden * 30, lm_head, index, 30.0
    assert relative_error(ok(*args), reference(*args)) < 1e-5
    assert relative_error(bad(*args), reference(*args)) > 0.5
