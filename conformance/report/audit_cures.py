"""An audit's workarounds as sentences and code, which can all be pasted into one file."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from conformance.results.audit import CALLS_IN_FP32, LOSS, AuditRecord, ModuleAudit, Raise, label
from conformance.results.model import Workaround
from conformance.results.record import count, times

# These only call what they are given, so they can go around a module's forward. The others need the module itself.
_AROUND_FORWARD = ("cast_result", "cache_off", "backend_off", "math_backend", CALLS_IN_FP32)


def cured_ratio(module: ModuleAudit) -> str:
    return f"{times(module.cured_times_floor or 0)} the floor"


class Cures:
    """Each function is defined once, under a name of its own."""

    def __init__(self) -> None:
        self._names: dict[str, str] = {}

    def of_raise(self, each: Raise) -> tuple[str, str]:
        if each.workaround is None:
            return "None of the workarounds gets the model through.", ""
        name, code = self._listing(each.workaround, each.modules)
        passes = f"It passes {each.workaround.description}, and the audit went on so."
        if each.modules and each.module not in each.modules:
            passes = f"The audit went on by calling {each.apply_to} {each.workaround.description}."
        return f"{passes} Call {each.apply_to} through {name}{':' if code else '.'}", code

    def of_modules(self, audit: AuditRecord) -> Iterator[tuple[str, str]]:
        cured = defaultdict(list)
        for module in audit.modules:
            if module.accused and module.workaround:
                cured[module.workaround.code].append((module, module.workaround))
        for (first, workaround), *others in cured.values():
            name, code = self._listing(workaround, [first.name, *(other.name for other, _ in others)])
            who, verb = label(first.name), "are" if others else "is"
            who += f" and {count(len(others), 'other module')}" if others else ""
            at = f", at {cured_ratio(first)}" if first.cured_times_floor is not None and not others else ""
            use = "Make that change in the source, or use" if workaround.name == CALLS_IN_FP32 else "Use"
            yield f"Replayed {workaround.description}, {who} {verb} sound{at}. {use} {name}{':' if code else '.'}", code

    def _listing(self, workaround: Workaround, modules: Sequence[str]) -> tuple[str, str]:
        is_new = workaround.code not in self._names
        name = self._names.setdefault(workaround.code, f"safely_{len(self._names) + 1}" if self._names else "safely")
        parts = [workaround.code.replace("def safely(", f"def {name}(")] if is_new else []
        if workaround.name in _AROUND_FORWARD and modules and LOSS not in modules:
            listed = "".join(f"    {module!r},\n" for module in modules)
            parts.append(
                f"import functools\n\nfor name in [\n{listed}]:\n    module = model.get_submodule(name)\n"
                f"    module.forward = functools.partial({name}, module.forward)\n"
            )
        return name, "\n\n".join(parts)
