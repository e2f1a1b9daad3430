"""Releases before 0.3 wrote failures, skips and untimed sizes as sentences alone. Only this module reads those."""

import re
from typing import Any

from conformance.results.failure import gist

_RAISED = r" raised (?P<type>\w+): ?(?P<text>.*)"
_HOW = r"(?:(?P<variant>.*?), )??"
_VALUES = _HOW + r"[^\s,]+?(?P<gradient>\.grad)?(?:, against the mean of the ranks' own,)? is "
# The first that matches a failure's message gives its kind.
_FAILURES = {
    "raised": r"(?P<phase>(?:forward|backward|step)\S*) ?(?P<variant>.*?)" + _RAISED,
    "hang": r"(?:rank \d+|the worker) was still running.*",
    "crash": r"(?:rank \d+|the worker) (?:was killed by (?P<signal>SIG\w+)?|exited|stopped|left its).*",
    "not_a_drop_in": r"the kernel is not a drop-in: .*",
    "wrong_shape": r"\S+ has shape .*",
    "wrong_device": r"\S+ is on \S+, due \S+",
    "not_floating": r"\S+ holds \S+, due floating-point values",
    "wrong_values": _VALUES + r"\S+ the rounding floor.*",
    "not_finite": _VALUES + r"not finite where .*",
    "no_gradient": r"\S+(?P<gradient>\.grad) is None: .*",
    "wrong_dtype": _HOW + r"\S+ is \w+, due \w+(?: or \w+)*",
    "dtypes_disagree": _HOW + r"outputs and states disagree: .*",
    "overwritten": r"(?P<phase>\w+) overwrites \S+",
    "silent_cast": r"(?P<phase>backward) returns \S+ in .*",
    "missed_overflow": r"the optimiser steps although .*",
    "skipped_step": r"the step is skipped although .*",
    "off_rank_0": r"\w+ holds on rank 0 .*",
    "other": r"(?P<remark>.*)",
}


def migrate(results: dict[str, Any]) -> None:
    """In place, add the fields that a file lacks. Its text stays as it is."""
    for cell in results["cells"]:
        for check in cell.get("checks", {}).values():
            for failure in (each for each in check.get("failures", ()) if "kind" not in each):
                failure |= _failure(failure["message"])
        if "skips" not in cell:
            cell["skips"] = [_skip(text) | {"message": text} for text in cell.get("skipped", ())]
            cell["not_timed"] = [_untimed(*each) for each in cell.get("untimed", {}).items()]
            cell["fallbacks"] = re.findall(r"(\S+) falls back to the CPU", "\n".join(cell.get("notes", ())))
            reason = cell["reason"] if cell.get("status") == "unsupported" and cell.get("reason") else ""
            cell["ruled_out"] = next(iter(re.findall(r"^its supports rules out (?:this )?(\w+)", reason)), None)
            cell["refusal"] = _failure(reason)["raised"]


def reworded(quoted: str) -> str:
    """A part of a message from before 0.5, in the words that replaced it."""
    return re.sub(r"\bdue\b", "expected", quoted)


def _failure(message: str) -> dict[str, Any]:
    matches = ((kind, re.fullmatch(pattern, message, re.DOTALL)) for kind, pattern in _FAILURES.items())
    kind, parts = next((kind, match.groupdict()) for kind, match in matches if match)
    if "gradient" in parts:
        parts["phase"] = "backward" if parts["gradient"] else "forward"
    return {
        "kind": kind,
        "variant": gist(parts.get("variant") or "") or None,
        "raised": {"type": parts["type"], "text": parts["text"]} if kind == "raised" else None,
        **{name: parts.get(name) for name in ("phase", "signal", "remark")},
    }


def _skip(text: str) -> dict[str, Any]:
    if named := re.fullmatch(r"(profile|check) (.*?)(?: \((.*)\))?", text, re.DOTALL):
        refusal = _failure(named[3] or "")["raised"]
        return {"kind": named[1], "name": named[2], "reason": None if refusal else named[3], "refusal": refusal}
    setting, _, used = text.partition(" (ran with ")
    name, _, wanted = setting.partition("=")
    return {"kind": "setting", "name": name, "wanted": wanted, "used": used.removesuffix(")")}


def _untimed(place: str, text: str) -> dict[str, Any]:
    size, _, phase = place.partition(" ")
    kind = "too_slow" if text.startswith("a call would take") else "failed"
    return {"kind": kind, "size": size, "phase": phase, "message": text}
