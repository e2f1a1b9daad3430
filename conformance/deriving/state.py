"""Which parameters and buffers a kernel shares with its reference. docs/method/references.md has the rules."""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from conformance.deriving.modules import Holder, is_plain, state_of

Tensors = Mapping[str, Tensor]
_RELATED = 0.9  # a correlation, which weights that were drawn apart do not reach
_FEWEST_TO_CORRELATE = 32


@dataclass
class State:
    """The operands that come from modules, and how each side's module gets them."""

    operands: dict[str, Tensor] = field(default_factory=dict)
    reference: Holder = field(default_factory=Holder)
    kernel: Holder = field(default_factory=Holder)
    fixed: set[str] = field(default_factory=set)  # one side would not follow a change of their values
    keep_dtype: set[str] = field(default_factory=set)
    unshared: list[str] = field(default_factory=list)  # the reference's weights that the kernel is not lent
    differences: list[str] = field(default_factory=list)
    unjudged: list[str] = field(default_factory=list)  # parameters whose gradients have nothing to be compared with
    kernel_learns_others: bool = False
    gradient_from: dict[Tensor, str] = field(default_factory=dict)  # the operand that a kernel's own leaf stands for


def state_of_one(module: nn.Module, name_of: Callable[[str], str]) -> State:
    """Both sides use this module's tensors."""
    own = state_of(module)
    paths = {name_of(path): path for path, each in own.items() if _may_be_operand(each)}
    holder = Holder(module, {path: name for name, path in paths.items()}, paths=paths)
    operands = {name: own[path] for name, path in paths.items()}
    return State(operands, holder, holder, _frozen(operands, [module]))


def state_of_two(reference: nn.Module, kernel: nn.Module, name_of: Callable[[str], str]) -> State:
    theirs, ours = state_of(reference), state_of(kernel)
    pairs = _pairs(theirs, ours)
    shared = {path: other for path, other in pairs.items() if _is_same(theirs[path], ours[other])}
    found = dict(_parts_found(theirs, ours, shared))
    if not found and _may_overwrite(theirs, ours, pairs, shared):
        shared |= {path: other for path, other in pairs.items() if _is_plain_weight(theirs[path])}

    state, lent, lent_to_kernel = State(), {}, {}
    for path, tensor in ((path, each) for path, each in theirs.items() if _may_be_operand(each)):
        if path in found:
            own = ours[other := found[path][0]]
            lent[path] = lent_to_kernel[other] = name = f"kernel.{other}"
            state.operands[name] = nn.Parameter(own.detach(), tensor.requires_grad and own.requires_grad)
            state.unjudged += [path] * (tensor.requires_grad and not own.requires_grad)
            continue
        lent[path] = name = name_of(path)
        own = ours[pairs[path]] if path in pairs else tensor.detach()
        if path in shared:
            lent_to_kernel[shared[path]] = name
            if own.itemsize < tensor.itemsize:
                tensor = nn.Parameter(tensor.detach().to(own.dtype), tensor.requires_grad)
        elif tensor.requires_grad and own.requires_grad and not is_plain(own):
            state.gradient_from[own] = name
        elif tensor.requires_grad:
            tensor = nn.Parameter(tensor.detach(), requires_grad=False)
            state.unjudged.append(path)
        state.operands[name] = tensor

    kept = {path: each for path, each in ours.items() if path not in lent_to_kernel}
    state.fixed = state.operands.keys() - lent_to_kernel.values()
    alone = {name: each for name, each in state.operands.items() if name in state.fixed}
    state.unshared = [name for name, each in alone.items() if isinstance(each, nn.Parameter)]
    counterparts = {lent[path]: other for path, other in pairs.items() if path in lent and path not in found}
    state.reference = Holder(
        reference,
        lent,
        {path: view for path, (_, view) in found.items()},
        paths={name: path for path, name in lent.items() if path not in found},
    )
    state.kernel = Holder(kernel, lent_to_kernel, {}, dict(_cast_like(kept, alone, counterparts)), counterparts)
    state.fixed |= _frozen(state.operands, [reference, kernel], has_others=bool(kept))
    state.kernel_learns_others = any(each.requires_grad and each not in state.gradient_from for each in kept.values())
    state.differences = list(_differences({p: t for p, t in theirs.items() if p not in shared | found}, kept, pairs))
    return state


def has_same_values(one: Tensor, other: Tensor) -> bool:
    """As far as the narrower of the two holds them."""
    if one.shape != other.shape or not (is_plain(one) and is_plain(other)):
        return False
    narrower = min(one.dtype, other.dtype, key=lambda each: each.itemsize)
    one, other = (each.detach().to(other.device if one.is_cpu else one.device, narrower) for each in (one, other))
    return torch.equal(*(each.contiguous().view(-1).view(torch.uint8) for each in (one, other)))


def _may_be_operand(tensor: Tensor) -> bool:
    return is_plain(tensor) and (tensor.requires_grad or not tensor.is_complex())


def _is_plain_weight(tensor: Tensor) -> bool:
    return type(tensor) is nn.Parameter and is_plain(tensor) and tensor.is_floating_point() and tensor.itemsize > 1


def _is_same(one: Tensor, other: Tensor) -> bool:
    """A weight may have been rounded. A buffer may not, since that can be the very fault."""
    return (one.dtype == other.dtype or (_is_plain_weight(one) and _is_plain_weight(other))) and has_same_values(
        one, other
    )


def is_constant(tensor: Tensor) -> bool:
    return not tensor.numel() or bool((tensor == tensor.flatten()[0]).all())


def _frozen(operands: Tensors, modules: Sequence[nn.Module], *, has_others: bool = False) -> set[str]:
    """Those that keep their values, since another tensor may have been worked out from them once and for all."""
    attributes = (value for module in modules for each in module.modules() for value in vars(each).values())
    if has_others or any(map(torch.is_tensor, attributes)) or not all(map(_holds_only_what_is_learned, modules)):
        return {name for name, each in operands.items() if not each.requires_grad}
    return set()


def _holds_only_what_is_learned(module: nn.Module) -> bool:
    """Weights, and statistics that are still fresh, which a checkpoint would replace."""
    others = {path: each for path, each in state_of(module).items() if not _is_plain_weight(each)}
    return all(is_plain(each) and is_constant(each) for each in others.values()) and (
        not others or others.keys() <= module.state_dict().keys()
    )


def _pairs(reference: Tensors, kernel: Tensors) -> dict[str, str]:
    """The kernel's path for each of the reference's: by name, by values, by the name's ending, or by order."""

    def alike(one: Tensor, other: Tensor) -> bool:
        kinds = ((isinstance(each, nn.Parameter), each.is_floating_point()) for each in (one, other))
        return len(set(kinds)) == 1

    rules: list[Callable[[str, str], bool]] = [
        lambda path, other: path == other,
        lambda path, other: _is_same(reference[path], kernel[other]) and not is_constant(reference[path]),
        lambda path, other: other.endswith(f".{path}") or path.endswith(f".{other}"),
        lambda path, other: alike(reference[path], kernel[other]),
    ]
    found: dict[str, str] = {}
    for rule, path in itertools.product(rules, reference):
        spare = (other for other in kernel if kernel[other].shape == reference[path].shape)
        if path not in found and (other := next((o for o in spare if o not in found.values() and rule(path, o)), None)):
            found[path] = other
    return found


def _may_overwrite(reference: Tensors, kernel: Tensors, pairs: Mapping[str, str], same: Mapping[str, str]) -> bool:
    """Whether both have the same plain weights, and differ only in how those were initialised."""
    theirs, ours = ([path for path in side if isinstance(side[path], nn.Parameter)] for side in (reference, kernel))
    return sorted(pairs.get(path, "") for path in theirs) == sorted(ours) and all(
        _is_plain_weight(one := reference[path])
        and _is_plain_weight(own := kernel[pairs[path]])
        and not _is_made_from(own, one)
        for path in theirs
        if path not in same
    )


def _is_made_from(own: Tensor, original: Tensor) -> bool:
    """By putting its elements in another order or, if it is frozen, also by scaling or rounding them."""
    if has_same_values(*(each.detach().flatten().sort().values for each in (own, original))):
        return True
    if own.requires_grad or own.numel() < _FEWEST_TO_CORRELATE:
        return False
    layouts = (original, original.transpose(0, -1))
    rows = torch.stack([each.detach().flatten().to(own.device).float() for each in (own, *layouts)])
    return bool((torch.corrcoef(rows)[0, 1:].abs() > _RELATED).any())


def _parts_found(
    reference: Tensors, kernel: Tensors, same: Mapping[str, str]
) -> Iterator[tuple[str, tuple[str, Callable[[Tensor], Tensor]]]]:
    """The reference's weights that one of the kernel's holds transposed, padded or joined to others."""
    wholes = {path: each for path, each in kernel.items() if path not in same.values() and _is_plain_weight(each)}
    for path, part in reference.items():
        if path not in same and _is_plain_weight(part) and not is_constant(part):
            views = ((other, view) for other, whole in wholes.items() for view in _views_like(part.detach(), whole))
            if found := next((each for each in views if has_same_values(each[1](wholes[each[0]]), part)), None):
                yield path, found


def _views_like(part: Tensor, whole: Tensor) -> Iterator[Callable[[Tensor], Tensor]]:
    """Those of the part's shape that start with its first element."""
    narrower = min(part.dtype, whole.dtype, key=lambda each: each.itemsize)
    first = part.flatten()[0].to(narrower).item()
    for order in itertools.permutations(range(part.dim())) if part.dim() == whole.dim() else ():
        turned = whole.detach().permute(order)
        room = [have - need for have, need in zip(turned.shape, part.shape, strict=True)]
        if min(room) >= 0:
            corners = turned[tuple(slice(each + 1) for each in room)].to(narrower) == first
            for corner in corners.nonzero().tolist():
                spans = tuple(slice(start, start + length) for start, length in zip(corner, part.shape, strict=True))
                yield functools.partial(_view, order, spans)


def _view(order: tuple[int, ...], spans: tuple[slice, ...], whole: Tensor) -> Tensor:
    return whole.permute(order)[spans]


def _cast_like(kept: Tensors, alone: Tensors, counterparts: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    """A tensor of the kernel's own is cast with the operand that it stands for. A scale or a table stands for none."""
    for path, own in kept.items():
        weights = (name for name, each in alone.items() if isinstance(each, nn.Parameter))
        paired = [name for name, other in counterparts.items() if other == path]
        packed = [name for name in weights if own.requires_grad or own.numel() >= alone[name].numel()]
        if name := next((name for name in paired or packed if name in alone and alone[name].dtype == own.dtype), None):
            yield path, name


def _differences(reference: Tensors, kernel: Tensors, pairs: Mapping[str, str]) -> Iterator[str]:
    for path, tensor in reference.items():
        if (own := kernel.get(pairs.get(path, path))) is None:
            yield f"only the reference has {path}"
        elif type(own) is not type(tensor) and not is_plain(own):
            yield f"{path} is of the class {type(own).__name__} in the kernel"
        elif (own.dtype, own.shape) != (tensor.dtype, tensor.shape):
            yield f"{path} is {_outline(own)} in the kernel, and {_outline(tensor)} in the reference"
        elif is_plain(own) and not has_same_values(own, tensor):
            yield f"{path} has other values in the kernel"
    yield from (f"only the kernel has {path}" for path in kernel if path not in {*reference, *pairs.values()})


def _outline(tensor: Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')} {list(tensor.shape)}"
