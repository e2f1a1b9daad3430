"""What a verdict must say about a plain reference: what is not judged or not varied, and what may explain a failure."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from conformance.deriving.arguments import differing_defaults
from conformance.deriving.calls import Effects
from conformance.deriving.modules import module_of
from conformance.deriving.operands import Operands
from conformance.deriving.options import code_of
from conformance.deriving.trees import tensors_in

_MOST_NAMED = 6


def notes(operands: Operands, effects: Effects, uncompared: Sequence[str]) -> Iterator[str]:
    if scratch := sorted(operands.declared_in_place - set(effects.written)):
        yield (
            f"{_listed(scratch)} counts as scratch space, since the reference leaves it alone: what the kernel writes"
            " there is not judged, unless the kernel returns it or returns nothing"
        )
    if uncompared:
        yield f"the reference's updates of {_listed(uncompared)} are not judged, since the kernel has no such buffer"
    if operands.state.unjudged:
        yield f"the gradients of {_listed(operands.state.unjudged)} are not judged, since the two do not share them"


def untried(operands: Operands, effects: Effects) -> Iterator[tuple[str, str]]:
    """What stays as in the example, though it is no argument that could vary."""
    yield "ndim", "each tensor kept its number of dimensions, and broadcast as in the example; assert again with others"
    places = defaultdict(list)
    for path, operand in operands.example.operand_at.items():
        places[operand].append(path)
    for paths in (each for each in places.values() if each[1:]):
        yield " and ".join(paths), "they are always one tensor, so mixing them up would pass; give separate ones"
    for name, value in operands.example.arguments.items():
        if isinstance(value, list) and tensors_in(value, ""):
            yield f"len({name})", f"the list always has a length of {len(value)}; assert again with a longer one"
    modules = [part for each in map(module_of, operands.callables) if each is not None for part in each.modules()]
    names = ((each, name) for each in modules for name in getattr(code_of(each), "co_names", ()))
    read = {name: getattr(each, name, ...) for each, name in names if not hasattr(type(each), name)}  # no property
    if type(is_training := read.pop("training", None)) is bool:
        own, other = ("train", "eval") if is_training else ("eval", "train")
        yield "mode", f"the module is always in {own} mode; assert again after {other}()"
    if settings := [f"{name}={it!r}" for name, it in read.items() if isinstance(it, bool | float | str | None)]:
        yield "attributes", f"the module always has {_listed(settings)}; assert again with another module"
    if effects.changes_its_module:
        yield "state", "each call starts from the module's state as it was given; assert again after a few calls"


def gaps(operands: Operands, effects: Effects) -> Iterator[tuple[str, str]]:
    """By check, why no kernel can pass it."""
    if effects.unreadable:
        yield "forward", f"the suite cannot look into {_listed(effects.unreadable, '; ')}; return the tensors in it"
    if operands.state.unjudged and operands.state.kernel_learns_others:
        yield (
            "backward",
            (
                f"the kernel holds {_listed(operands.state.unjudged)} in a form of its own, so their gradients cannot"
                " be compared; write the reference as a function of the kernel's parameters, or skip backward"
            ),
        )


def leads(operands: Operands, effects: Effects) -> Iterator[tuple[str, str]]:
    if differences := operands.state.differences:
        yield "state", f"the kernel ran on its own state, which is not the reference's: {_listed(differences, '; ')}"
        if operands.state.unshared:
            yield (
                "example",
                "if its weights are quantised, give the reference the dequantised ones (docs/method/quantised.md)",
            )
    if defaults := differing_defaults(operands):
        yield "defaults", f"the kernel's are not the reference's: {_listed(defaults, '; ')}"
    declared = {*operands.declared_in_place, *operands.state.operands}
    if undeclared := [name for name in effects.written if name not in declared]:
        yield (
            "writes",
            (
                f"the reference writes into {_listed(undeclared)}, so the kernel must do so too; if that is not meant,"
                " have the reference work on a clone"
            ),
        )


def _listed(items: Iterable[str], between: str = ", ") -> str:
    items = list(items)
    more = len(items) - _MOST_NAMED
    return between.join(items[:_MOST_NAMED]) + (f" and {more} more" if more > 0 else "")
