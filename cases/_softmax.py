"""The log-softmax that log_softmax and cross_entropy share."""

from torch import Tensor

from conformance import Store


def log_probabilities(store: Store, x: Tensor, dim: int) -> Tensor:
    exact = x - store.fp32(x.logsumexp(dim, keepdim=True))
    rounded = store(exact)
    # Backward may take the probabilities from the rounded output. This term is zero, with the gradient that does so.
    finite = x.nan_to_num(neginf=0)
    return rounded + ((finite - finite.detach()) * (exact.exp() - rounded.exp()).detach()).sum(dim, keepdim=True)
