"""What a reader must know to take an audit's figures rightly."""

from collections.abc import Iterator, Sequence

import torch
from torch import nn

from conformance.auditing.baseline import Baseline
from conformance.auditing.casting import HALVES, Casting
from conformance.auditing.workarounds import Patched
from conformance.results.audit import ModuleAudit, label
from conformance.results.record import count
from conformance.spec.formats import dtype_name


def notes_on_model(casting: Casting, recipe: str, *, is_compiled: bool) -> Iterator[str]:
    stored = casting.originals
    halves = [name for name, tensor in stored.items() if tensor.dtype in HALVES]
    if halves and (changed := [name for name, each in stored.items() if casting.dtype_of(each) != each.dtype]):
        stored_in = " and ".join(dict.fromkeys(dtype_name(tensor.dtype) for tensor in stored.values()))
        before, after = (dtype_name(each) for each in (stored[changed[0]].dtype, casting.dtype_of(stored[changed[0]])))
        as_is = f"as-is-autocast-{dtype_name(casting.autocast)}" if casting.autocast else "as-is"
        yield (
            f"The model is in {stored_in}, and the recipe {recipe} casts {count(len(changed), 'tensor')} of it, such as"
            f" {changed[0]} from {before} to {after}. To audit the model that you gave, use the recipe {as_is}."
        )
    if buffers := [name for name in halves if not isinstance(stored[name], nn.Parameter)]:
        yield (
            f"The model came with {count(len(buffers), 'buffer')} in half precision, such as {buffers[0]}. The fp32 run"
            " starts from the same values, so what an earlier cast lost is not seen. To see it, audit the fp32 model."
        )
    if is_compiled:
        yield "The model uses torch.compile, and was run eagerly. The compiled code was not audited."


def notes_on_reference(fp32: Patched[Baseline], *, is_recipe: bool) -> Iterator[str]:
    if fp32.run.breakdown:
        yield "The model does not run in fp32, so there is nothing to measure its errors against."
    for each in () if is_recipe else fp32.raises:
        if each.workaround:
            yield f"In the fp32 run, {each.apply_to} raises, and passes {each.workaround.description}. It was run so."


def notes_on_result(
    casting: Casting, baseline: Baseline, modules: Sequence[ModuleAudit], over_budget: bool
) -> Iterator[str]:
    trained = {casting.dtype_of(casting.originals[name]) for name in baseline.gradients if name in casting.originals}
    if not baseline.gradients:
        yield "The loss has no gradient, so only the forward pass was audited."
    elif trained & set(HALVES):
        harm = "AdamW's state underflows and gives NaN" if torch.float16 in trained else "small updates are lost"
        yield f"The optimizer's step is not audited. With these weights {harm}, so train on fp32 master weights."
    if over_budget and not any(module.accused for module in modules):
        yield (
            "No module is at fault: the model or its loss amplifies ordinary rounding. A gradient near zero does that,"
            " as at convergence, and so do ReLU, max and top-k, where a rounding can flip the choice."
        )
    if unjudged := [module for module in modules if module.reason]:
        example = f"{label(unjudged[0].name)}: {unjudged[0].reason}"
        yield f"Calls of {count(len(unjudged), 'module')} were not judged, such as {example}"
