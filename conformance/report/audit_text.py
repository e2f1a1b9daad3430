"""An audit in sentences, for the terminal and for the page."""

import math
import textwrap
from collections.abc import Iterator

from tabulate import tabulate

from conformance.report.audit_cures import Cures, cured_ratio
from conformance.report.escape import plain
from conformance.results.audit import (
    LIMIT,
    LOSS,
    STATE_LIMIT,
    AuditRecord,
    FirstNotFinite,
    ModuleAudit,
    Peak,
    Raise,
    TotalError,
    label,
)
from conformance.results.record import count, share, times

_ROWS = 8


def as_text(audit: AuditRecord) -> Iterator[tuple[str, str]]:
    """Paragraphs, with their styles."""
    yield f"{title(audit)}\n", "bold"
    cures = Cures()
    for each in audit.raises:
        yield raise_in_words(each), "bold red"
        yield (
            textwrap.indent("\n".join(filter(None, [each.message, each.location and f"at {each.location}"])), "  "),
            "",
        )
        words, code = cures.of_raise(each)
        yield from ((f"  {words}", "yellow"), (_code(code), ""))
    yield from ((sentence, "bold red" if bad else "") for sentence, bad in findings(audit))
    for words, code in cures.of_modules(audit):
        yield from ((words, "yellow"), (_code(code), ""))
    if cured := cured_in_words(audit):
        yield cured, ""
    listed = [each for each in audit.modules if each.verdict != "not_judged"]
    listed = listed[: max(_ROWS, min(3 * _ROWS, sum(each.accused for each in listed)))]
    if listed:
        rows = [
            [
                *(plain(label(each.name)), plain(each.type), dtype_flow(each)),
                *(ratio(each), own_error(each), peaks(each), each.verdict),
            ]
            for each in listed
        ]
        yield f"\nThe worst {len(listed)} of {count(len(audit.modules), 'module')}, by their own error:", "bold"
        headers = ["module", "type", "dtypes", "× floor", "own error", "peak, gradient's", "verdict"]
        yield tabulate(rows, headers, disable_numparse=True) + "\n", ""
    for cell in audit.cells:
        yield from ((f"Known issue of {cell.id}: {known.reason} {known.because}.", "yellow") for known in cell.known)
    yield from ((note, "yellow") for note in audit.notes)
    if keep := audit.keep_in_fp32:
        yield keep_in_words(audit), "bold"
        yield _code(keep.code) if keep.code else "", ""
    yield verdict(audit), "bold green" if audit.ok else "bold red"


def title(audit: AuditRecord) -> str:
    return f"{audit.model} · {audit.recipe} · {audit.device} · torch {audit.environment.packages['torch']}"


def verdict(audit: AuditRecord) -> str:
    if audit.ok:
        unjudged = sum(each.reason is not None for each in audit.modules)
        doubts = [f"{count(unjudged, 'module')} could not be judged"] if unjudged else []
        doubts += [f"little room is left in {label(each.module)}" for each in audit.little_room[:1]]
        but = f" But {', and '.join(doubts)}." if doubts else ""
        return f"The audit passes: nothing raises, no module is accused, and the error is within the budget.{but}"
    accused = [label(each.name) for each in audit.modules if each.accused]
    causes = [f"{label(each.module)} raises in {each.recipe}" for each in audit.raises[:1]]
    if accused:
        causes.append(f"{accused[0]} is accused" + (f", with {len(accused) - 1} more" if accused[1:] else ""))
    if audit.error and not audit.error.within(audit.budget):
        causes.append("the error is over the budget" if audit.error.worse < math.inf else "the results are not finite")
    return f"The audit fails: {'; '.join(causes)}."


def findings(audit: AuditRecord) -> Iterator[tuple[str, bool]]:
    """Sentences, each with whether it is bad news."""
    if audit.not_finite:
        yield _not_finite_in_words(audit.not_finite), audit.not_finite.reaches_result
    if audit.error:
        against = f"Against fp32: {errors_in_words(audit.error)}. The budget is {share(audit.budget)}."
        yield f"{against} The loss is {audit.loss}.", not audit.error.within(audit.budget)
    if lost := audit.underflow:
        scaled = f"{share(lost.scaled)} with a scale of {lost.loss_scale:g}"
        yield f"Gradients that underflow to zero: {share(lost.unscaled)} without a loss scale, and {scaled}.", False
    for each in audit.little_room:
        reached = f"reaches {each.peak.value:,.6g} in {each.phase}, which is {share(each.peak.share)} of what"
        yield f"Little room is left: {label(each.module)} {reached} {each.peak.dtype} holds.", True
    for module in [each for each in audit.modules if each.accused][:3]:
        yield f"{label(module.name)} ({module.type}), replayed alone: {_fault_in_words(module)}.{_blame(module)}", True
    for module in [each for each in audit.modules if each.culprits and not each.accused][:1]:
        near = f"is within the limit, but {module.tensor} is {ratio(module)} the rounding floor"
        cured = (
            f" Replayed {module.workaround.description}, it is at {cured_ratio(module)}." if module.workaround else ""
        )
        yield f"{label(module.name)} ({module.type}) {near}.{_blame(module)}{cured}", False


def _fault_in_words(module: ModuleAudit) -> str:
    if module.verdict == "overflows":
        return f"{module.rounded or module.tensor} is too large for the dtype"
    if module.times_floor is None:
        return f"{module.tensor} is not finite, though its true value fits"
    if state := module.half_state:
        return (
            f"{module.tensor} is {times(module.times_floor)} the rounding floor. A loop keeps its state in"
            f" {state.dtype} over {state.steps:,} steps, which alone costs {times(state.times_floor)}, and the limit"
            f" for that is {STATE_LIMIT:g}×"
        )
    cause = f"with {module.rounded} rounded to half precision, " if module.rounded else ""
    return f"{cause}{module.tensor} is {times(module.times_floor)} the rounding floor, and the limit is {LIMIT:g}×"


def _blame(module: ModuleAudit) -> str:
    calls = [
        each.function + (f" in {each.caller} ({each.location})" if each.caller else "") for each in module.culprits
    ]
    return f" The error comes from {' and '.join(calls)}." if calls else ""


def cured_in_words(audit: AuditRecord) -> str:
    if audit.cured_error is None:
        return ""
    if audit.cured_error.worse == math.inf:
        return "With the accused modules so cured, the whole step raises or is not finite."
    return f"With the accused modules so cured, the whole step has {errors_in_words(audit.cured_error)}."


def raise_in_words(each: Raise) -> str:
    place = f"{label(each.module)} ({each.type})" + (f", in {each.function}" if each.function else "")
    met = f" It had {' and '.join(each.dtypes)}" if each.dtypes else " It had no floating-point tensor"
    met += f" under {each.autocast} autocast" if each.autocast else ""
    met += f", and a gradient in {' and '.join(each.gradient_dtypes)}" if each.gradient_dtypes else ""
    return f"In {each.recipe}, {each.phase} raises in {place}.{met}."


def keep_in_words(audit: AuditRecord) -> str:
    keep = audit.keep_in_fp32
    assert keep is not None
    runs = count(keep.runs, "run")
    if keep.found:
        modules = list(map(label, keep.modules)) if len(keep.modules) <= 6 else [count(len(keep.modules), "module")]
        which = ", ".join(
            [*(keep.tensors if len(keep.tensors) <= 6 else [count(len(keep.tensors), "tensor")]), *modules]
        )
        also = " and the workarounds above" if any(each.recipe == audit.recipe for each in audit.raises) else ""
        also += ", and with in_fp32 around loss_fn" if LOSS in keep.modules else ""
        confirmed = f"Run with this code{also}, the model has {errors_in_words(keep.error)}"
        return f"Keep {which} in fp32 ({share(keep.parameter_share)} of the parameters; {runs}). {confirmed}:"
    if keep.error.within(audit.budget):
        return f"No set short of the whole model meets the budget ({runs})."
    best = (
        f"The best gave {errors_in_words(keep.error)}; the inputs and the model's own code stay as the recipe has them."
    )
    return f"No set of modules in fp32 meets the budget ({runs}). {best}"


def errors_in_words(error: TotalError) -> str:
    gradient = f"gradient error {share(error.gradient)}" if error.has_gradient else "no gradient"
    return f"output error {share(error.output)}, {gradient}"


def ratio(module: ModuleAudit) -> str:
    return "" if module.verdict == "not_judged" else "inf" if module.times_floor is None else times(module.times_floor)


def own_error(module: ModuleAudit) -> str:
    return f"{share(module.own_error)} in {plain(module.tensor)}" if module.tensor else ""


def peak(reached: Peak | None) -> str:
    """With its share of the dtype's limit, where that is worth a look."""
    if reached is None:
        return "–"
    return f"{reached.value:.3g}" + (f" ({share(reached.share)} of {reached.dtype})" if reached.share > 0.01 else "")


def peaks(module: ModuleAudit) -> str:
    return f"{peak(module.forward_peak)}, {peak(module.backward_peak)}"


def dtype_flow(module: ModuleAudit) -> str:
    dtypes = module.dtypes
    weights = f" ({', '.join(dtypes.parameters)})" if dtypes.parameters else ""
    return f"{', '.join(dtypes.inputs)}{weights} → {', '.join(dtypes.outputs)}".strip()


def _not_finite_in_words(seen: FirstNotFinite) -> str:
    text = f"The first {seen.kind} is in {label(seen.module)}, in {seen.phase}: {seen.tensor}, in {seen.dtype}."
    text += " It is there in fp32 too." if seen.in_fp32_too else ""
    return text + ("" if seen.reaches_result else " It reaches neither the outputs nor the gradients.")


def _code(code: str) -> str:
    return "\n" + textwrap.indent(code, "    ") if code else ""
