"""What must hold for a fault to show, in words that follow "when"."""

import re
from collections.abc import Sequence

from conformance.results.failure import Failure
from conformance.results.model import Verdict

Sighting = tuple[Verdict, str, Failure]  # with its check

# These checks call the kernel in some special way, so a fault that only they find needs that way.
_OF_CHECKS = {
    "inputs_untouched": "the overwritten tensor is used again",
    "second_backward": "backward runs twice",
    "loss_scale": "the loss is scaled",
    "checkpoint": "it is checkpointed",
    "side_stream": "it runs on a side stream",
    "other_device": "another device is current",
    "fsdp2": "it runs under FSDP2",
    "fp16_compress": "gradients are compressed to fp16",
    "bf16_compress": "gradients are compressed to bf16",
    "grad_scaler": "it runs under GradScaler",
    "between_calls": "it is called more than once",
    "other_batches": "the batch is split or repeated",
    "nan_and_inf": "a NaN or an infinity comes in",
    "past_int32": "a tensor has more than 2³¹ elements",
}
# The search varies these too, and then names them itself.
_OF_SEARCHED_CALLS = {
    "strided": "a tensor is not contiguous",
    "no_grad": "it runs under no_grad",
    "frozen": "a tensor is frozen",
    "unread_memory": "the memory that it should not read holds garbage",
    "other_dtypes": "an argument has another dtype",
}
_OF_VARIANTS = {
    "Updated": "its tensors were updated in place since the last call",
    "Interrupted": "another call comes before its results are used",
}
_STRIDED = {"StridedInputs": "an input", "StridedWeights": "a weight", "StridedUpstream": "the upstream gradient"}
_LAYOUTS = {"heads_inside": "laid out with its heads inside its positions", "channels_last": "channels-last"}
_MOST_TOLD = 3


def condition_of(sightings: Sequence[Sighting]) -> str:
    """Of one fault. Empty if it needs nothing, or if nobody found out what it needs."""
    plain = [each for each in sightings if each[1] not in _OF_CHECKS | _OF_SEARCHED_CALLS]
    if any(failure.profile == next(iter(verdict.profiles), None) for verdict, _, failure in plain):
        return ""
    if plain and not any(failure.when for *_, failure in plain):
        return ""
    # Only one input is shrunk in a cell, so it speaks for the fault's other inputs.
    shrunk = [each for each in sightings if each[2].when]
    needs: dict[str, dict[str, None]] = {}
    for _, check, failure in shrunk or sightings:
        subject, predicate = _need(check, failure)
        needs.setdefault(subject, {})[predicate] = None
    told = [f"{subject} {' or '.join(predicates)}".strip() for subject, predicates in needs.items()]
    return ", or when ".join(told[:_MOST_TOLD]) + (", among other cases" if told[_MOST_TOLD:] else "")


def _need(check: str, failure: Failure) -> tuple[str, str]:
    """In two parts, so that the layouts of one tensor can share a clause."""
    variant, argument, *_ = [*re.split(r"[(,)]", failure.variant or ""), ""]
    if failure.when:
        return " and ".join(filter(None, [*failure.when, _OF_CHECKS.get(check)])), ""
    if check == "strided" and variant in _STRIDED:
        return f"{_STRIDED[variant]} is", _LAYOUTS.get(argument, argument)
    return _OF_VARIANTS.get(variant) or (_OF_CHECKS | _OF_SEARCHED_CALLS)[check], ""
