"""An example's tensors as an op's operands, for any sizes and values."""

import contextlib
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from conformance.deriving import values
from conformance.deriving.captured import names_in_closure
from conformance.deriving.dimensions import Axis, Dimension, locked_lengths
from conformance.deriving.example import BadExampleError, Example, Plain, signature_of, size_defaults
from conformance.deriving.integers import (
    Indices,
    Offsets,
    are_counts,
    is_in_padded_runs,
    is_index,
    is_offsets,
    is_sparse_rows,
)
from conformance.deriving.lengths import Capacity
from conformance.deriving.levels import DRAWS, Redrawn
from conformance.deriving.modules import is_plain, module_of, needs_state_of
from conformance.deriving.options import is_a_group_size, is_a_tile, shared_defaults, with_fp32_decays, words_in
from conformance.deriving.patterns import pattern_of
from conformance.deriving.ranges import SHARE, meant_ranges, range_left, ranges_holding
from conformance.deriving.relations import Extents, Order
from conformance.deriving.state import State, has_same_values, is_constant, state_of_one, state_of_two
from conformance.deriving.trees import tensors_in
from conformance.spec.formats import PACKED_BITS, is_narrow
from conformance.spec.op import Profile
from conformance.torch_state import default_generator, seed_generators

_WHOLE = (torch.int32, torch.int64)
LEAST_SIZE_AS_ARGUMENT = 5  # a smaller number is more likely an axis or a count


class Operands:
    def __init__(self, plain: Plain, kernel: Any) -> None:
        self._plain, self.reference = plain, plain.reference
        self._failed_build: Exception | None = None
        if isinstance(kernel, type):
            seed_generators(0)  # as for the reference, so that random buffers agree
            try:
                kernel = kernel(*plain.build_with)
            except Exception as error:
                kernel, self._failed_build = None, error
        self.kernel, self.callables = kernel, [plain.reference] + [kernel] * (kernel is not None)
        self.declared_sizes = size_defaults(plain.args) if callable(plain.args) else {}
        self.dimensions: dict[str, Dimension] = {}  # found, where none are declared
        self.lengths: dict[str | int, Capacity] = {}  # by operand, or by the value of a whole number
        self.example = example = self._example_at(self.declared_sizes)
        self._made: dict[tuple[int, ...], Example] = {}  # by declared sizes, for the arguments that are no tensors
        self.outputs = example.operands_under("out", {"out"} & set(plain.kwargs), ())  # they are only written to
        self.spent_upstream = [each for each in plain.in_place if str(each).endswith(".grad")]  # it may overwrite these
        arguments = [each for each in plain.in_place if each not in self.spent_upstream]
        self.declared_in_place = self.outputs | example.operands_under("in_place", arguments, self.callables)
        self.captured: dict[str, list[Tensor]] = {}  # the reference's own leaves, by the operand that stands for them
        self.fills_scores = False  # whether the first free operand may be masked with -inf
        self.unchecked: set[int] = set()  # the lengths that go into an operator which runs as it is
        self.products: Collection[str] = ()  # the reference's operators that multiply matrices
        self._ignores_module = False  # the reference does not look up the tensors of the kernel's
        self.restating: Sequence[str] = ()  # the arguments that the reference ignores and the kernel reads
        self.unvaried: dict[str, str] = {}  # the operands that keep their values and their shapes, and why
        self.unvaried_bounds: set[int] = set()  # the lengths that such indices may point into
        self.partly_written: Collection[str] = ()  # the operands that hold NaN, and only where it is not read
        self.never_one: Collection[str] = ()  # the sizes that the reference takes at 1 only by broadcasting
        self.bounds: dict[str, tuple[Sequence[str], bool]] = {}  # by option: of which lengths, and whether exactly
        # Those that the reference lets change alone, with the factors by which that seems to be meant.
        self.may_part: dict[tuple[Axis, ...], Sequence[float]] = {}
        given = {name: it for name, it in example.arguments.items() if not (tensors_in(it, "") or callable(it))}
        self.options = given | shared_defaults(self.callables, example.positional, example.arguments)
        self.words = words_in(self.callables)
        self._declared = signature_of(plain.reference).keys()
        self.kernel_only = _lacking_in(plain.reference, ["out", *signature_of(kernel)])  # keywords
        later = (it for each in self.callables for it in signature_of(each).values() if it.default is not it.empty)
        self.keywords = [each.name for each in later if each.name not in example.arguments]
        self.state = self._state()
        self._classify(())

    def instance(self) -> Any:
        """The kernel, built if it was a class."""
        if self._failed_build:
            raise self._failed_build
        return self.kernel

    def learn(self, written: Collection[str], captured: Collection[Tensor]) -> None:
        """What a first call of the reference has shown."""
        state, names = self.state, names_in_closure(self.reference) if captured else {}
        for leaf in filter(is_plain, captured):
            if (name := self.standing_for(leaf)) is None:
                name = names.get(leaf, "")
                name = name if name and name not in self.given else f"captured[{len(self.captured)}]"
                state.operands[name] = nn.Parameter(leaf.detach())
                state.keep_dtype.add(name)
            state.fixed.add(name)
            self.captured.setdefault(name, []).append(leaf)
        for name, each in state.operands.items() if self._ignores_module else ():
            if each.requires_grad and name not in self.captured:
                state.operands[name] = nn.Parameter(each.detach(), requires_grad=False)
                state.unjudged.append(name)
        self._classify(written)

    def standing_for(self, leaf: Tensor) -> str | None:
        """The operand that takes a captured tensor's gradient. Captured tensors with equal values share one."""
        weights = self.state.operands
        fixed = [name for name in weights if name in self.state.fixed and weights[name].requires_grad]
        same = [name for name in weights if weights[name] is leaf]
        equal = (name for name in fixed if has_same_values(weights[name], leaf))
        return self.state.gradient_from.get(leaf) or next(iter(same), None) or next(equal, None)

    def _state(self) -> State:
        example, reference, kernel = self.example, self.reference, self.kernel
        theirs, ours = module_of(reference), module_of(kernel)

        def name_of(path: str) -> str:
            return f"self.{path}" if path in example.tensors else path

        if theirs is not None and ours is not None:
            return state_of_two(theirs, ours, name_of)
        if (module := ours if theirs is None else theirs) is None:
            return State()
        state, function = state_of_one(module, name_of), reference if theirs is None else kernel

        def call() -> None:
            example.call(
                function, example.arguments_with({n: t.detach().clone() for n, t in example.tensors.items()}, {})
            )

        if state.operands and function is not None and not needs_state_of(module, call):
            self._ignores_module, state.fixed = theirs is None, set(state.operands)
            state.keep_dtype = set() if theirs is None else set(state.operands)
        return state

    def _classify(self, written_by_reference: Collection[str]) -> None:
        example, plain = self.example, self._plain
        self.given = {**example.tensors, **self.state.operands}
        floats = _floats_among(self.given)
        self.float8 = {name for name, each in floats.items() if is_narrow(each.dtype)}
        first = self.given[min(floats or self.given, key=lambda name: name in example.in_modules)]
        self.device = next((each.device for each in self.given.values() if not each.is_cpu), first.device)
        # Such as lengths, which a kernel wants on the CPU.
        self.on_host = {name for name, each in example.tensors.items() if each.is_cpu and self.device.type != "cpu"}
        # Such as a scale or a table in fp32, beside half or float8 inputs.
        wider = {n for n, t in floats.items() if t.itemsize > first.itemsize and not t.requires_grad}
        self.uncast = self.float8 | wider | (self.state.keep_dtype & floats.keys())
        self.keep_dtype = self.uncast | example.operands_under("dtype", list(plain.dtypes), self.callables)

        written = {*self.declared_in_place, *written_by_reference}
        self.in_place = [name for name in example.tensors if name in written]
        self.shapes = {name: each.shape for name, each in self.given.items()}
        self.fixed = example.operands_under("fixed", plain.fixed, self.callables) | self.state.fixed | {*self.unvaried}
        self.fixed |= {name for name in example.in_modules if not self.given[name].requires_grad}
        lists = (each for each in example.arguments.values() if isinstance(each, list))
        heads = {id(t): each[0] for each in lists for t in each if _are_of_a_kind(t, each[0])}
        not_weights = {*written, *self.float8}
        self.weights = {
            *self.state.operands,
            *example.in_modules,
            *(n for n, t in floats.items() if _is_weight(heads.get(id(t), t), first) and n not in not_weights),
        }
        self.kinds = {
            name: "levels" if name in self.float8 else values.kind_of(each.detach())
            for name, each in example.tensors.items()
        }
        unfixed = {name: each for name, each in self.given.items() if name not in self.fixed | self.outputs}
        self.patterns = {name: found for name, each in unfixed.items() if (found := pattern_of(name, each.detach()))}
        spared = self.fixed | self.weights | self.outputs
        self.free = [n for n, kind in self.kinds.items() if kind in ("free", "log_probabilities") and n not in spared]
        self.probabilities = [n for n, kind in self.kinds.items() if kind == "probabilities" and n not in spared]
        # Vectors beside a matrix of probabilities are thresholds or draws, and no data.
        data = self.free * any(self.given[name].dim() >= min(2, first.dim()) for name in self.free)
        self.ranges = meant_ranges({n: t.detach() for n, t in floats.items() if n not in self.outputs}, data)
        self.ranges |= {name: [SHARE] for name in self.probabilities}  # a probability may be 0
        lengths = {length for each in example.tensors.values() for length in each.shape}
        whole = {
            name: each
            for name, each in example.tensors.items()
            if self.is_whole(name) and name not in {*self.fixed, *self.outputs, *self.patterns}
        }
        self.offsets = {
            name: Offsets.of(name, each, self.shapes)
            for name, each in whole.items()
            if are_counts(name, each, lengths) or is_offsets(name, each, lengths)
        }
        self.indices = {
            name: Indices.guessed(name, each, self.shapes, are_written_to=bool(written))
            for name, each in whole.items()
            if name not in self.offsets
        }
        self.extents = list(Extents.among(whole, self.shapes))
        self.relations: list[Order | Extents] = [*Order.among(whole, self.indices), *self.extents]
        self.unstructured = [*self.free, *(n for n in self.given if n in self.weights and self._may_vary(n))]
        codes = {name for name, each in example.tensors.items() if each.itemsize == 1 and each.dtype != torch.bool}
        self.masks = [
            n for n, t in example.tensors.items() if n not in self.fixed | codes and values.is_mask(t.detach())
        ]

    @property
    def resizable(self) -> dict[str, Tensor]:
        return {name: each for name, each in self.example.tensors.items() if name not in self.example.in_modules}

    @property
    def buffers(self) -> list[str]:
        return [n for n, t in self.state.operands.items() if t.is_floating_point() and not isinstance(t, nn.Parameter)]

    @property
    def scores(self) -> str | None:
        """The operand that may be masked with -inf."""
        return self.free[0] if self.fills_scores and self.free and self.free[0] not in self.masks else None

    @property
    def has_codes(self) -> bool:
        """Whether some argument is quantised or packed."""
        return any(each.itemsize == 1 and each.dtype != torch.bool for each in self.resizable.values()) or any(
            self.is_whole(name) and each.abs().max() > PACKED_BITS for name, each in self.resizable.items()
        )

    @property
    def kernel_as_a_function(self) -> Callable[..., Any] | None:
        return None if module_of(self.kernel) else self.kernel

    def hold(self, restating: Sequence[str]) -> None:
        """Those that cannot be drawn again. Integers restate integers, floats anything, and a constant nothing."""
        self.restating, restated = restating, {*restating}
        for name in restating:
            if self.is_whole(name):
                restated |= {other for other, each in self.resizable.items() if not each.is_floating_point()}
            elif not is_constant(self.given[name].float()):
                restated |= self.given.keys()
        why = f"the kernel reads {' and '.join(restating)}, which the reference ignores and which may restate it"
        self.unvaried = dict.fromkeys(restated, why)
        for name in self.indices:
            cuts = [n for n, it in self.offsets.items() if is_sparse_rows(self.given[name], it.segments(self.given[n]))]
            if cuts or is_in_padded_runs(self.given[name]):
                self.unvaried |= dict.fromkeys([name, *cuts], f"the kernel may count on the order of {name}")
        tops = (int(self.given[name].max()) for name in self.unvaried if self.is_whole(name))
        lengths = sorted({length for shape in self.shapes.values() for length in shape})
        self.unvaried_bounds = {each for top in tops for each in [length for length in lengths if length > top][:1]}

    def holds_option(self, value: Any) -> bool:
        return self.unvaried.keys() >= self.given.keys() or (
            type(value) is int and any(map(self.is_whole, self.restating))
        )

    def hold_offsets(self) -> None:
        self.fixed, self.offsets = self.fixed | self.offsets.keys(), {}

    def outside_domain(self, tensors: Mapping[str, Tensor]) -> dict[str, str]:
        """Each argument that has left a range which its example keeps to, with that range in words."""
        left = {name: range_left(self.given[name].detach(), tensors[name]) for name in self.free}
        return {self.example.argument_with(name): words for name, words in left.items() if words}

    def keeps_its_range(self, name: str, drawn: Tensor) -> bool:
        return not self.ranges.get(name) or set(self.ranges[name]) <= set(ranges_holding(drawn))

    def other_values(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """For another call. The rows change places, which keeps what structure they have."""
        in_order = {name for each in self.relations for name in each.names}
        indices = [
            n for n, it in self.indices.items() if is_index(self.given[n]) and not (it.is_sorted or n in in_order)
        ]
        moved = [*self.free, *indices * self._plain.stress]
        other = {name: tensors[name].flip(0) for name in moved if tensors[name].dim()}
        scaled = [name for name in self.unstructured if self.kinds.get(name) != "log_probabilities"]
        other |= {name: other.get(name, tensors[name]) * 0.75 for name in scaled}
        return {name: self.patterns[name].restore(it) if name in self.patterns else it for name, it in other.items()}

    def is_learned(self, name: str) -> bool:
        """Such a tensor does not stay constant, however it starts."""
        given = self.given[name]
        is_a_weight = name in self.weights - self.fixed and given.is_floating_point()
        return is_a_weight and (given.requires_grad or name not in self.state.operands)

    def _may_vary(self, weight: str) -> bool:
        given = self.given[weight]
        is_argument = self._plain.stress and self.kinds.get(weight) == "free"
        is_learned = given.requires_grad or isinstance(given, nn.Parameter)
        return given.is_floating_point() and weight not in self.fixed and (is_learned or is_argument)

    def example_for(self, p: Profile) -> Example:
        if not self.declared_sizes:
            return self.example
        seed_generators(torch.initial_seed(), [self.device])
        example = self._example_at(
            {name: p.settings[name] for name in self.declared_sizes}, p.settings.get(f"{DRAWS}.values")
        )
        self._made[tuple(p.settings[name] for name in self.declared_sizes)] = example.without_values()
        return example

    def shapes_at(self, tensors: Mapping[str, Tensor], sizes: Mapping[str, int]) -> dict[str, torch.Size]:
        shapes = {name: list(each.shape) for name, each in tensors.items()}
        for size, dimension in self.dimensions.items():
            for (name, dim), factor in dimension.axes.items():
                if tensors[name].shape[dim] == dimension.length * factor:  # it may be a product of several
                    shapes[name][dim] = shapes[name][dim] // dimension.length * sizes[size]
                else:
                    shapes[name][dim] += (sizes[size] - dimension.length) * factor
                shapes[name][dim] -= sizes.get(f"{size}.last_block", 0) * (factor > 1)
        return {
            name: torch.Size(math.ceil(n * sizes.get(f"{name}.shape[{dim}].times", 1)) for dim, n in enumerate(shape))
            for name, shape in shapes.items()
        }

    def arguments_at(self, p: Profile, tensors: Mapping[str, Tensor]) -> dict[str, Any]:
        """With the profile's options, and with the whole numbers that follow a length."""
        example = self._made.get(tuple(p.settings[name] for name in self.declared_sizes), self.example)
        arguments = example.arguments_with(tensors, self._following(p.settings))
        arguments |= {name: example.arguments[name] for name in self.own_sizes}
        for name in (name for name, each in arguments.items() if isinstance(each, torch.Generator)):
            arguments[name] = default_generator(arguments[name].device)  # which the suite seeds for each call
        for name, (sources, is_exact) in self.bounds.items():
            spans = self.spans_in(tensors)
            longest = max(int(spans[each].max()) for each in sources)
            arguments[name] = longest if is_exact else max(example.arguments[name], longest)
        for name, value in (
            (key.removesuffix(".option"), it) for key, it in p.settings.items() if key.endswith(".option")
        ):
            capacity = self.lengths.get(own) if type(own := self.options.get(name)) is int else None
            arguments[name] = min(value, capacity.at(p.settings)) if capacity else value
        for name, own in self.options.items() if p.has_fp32_options else ():
            value = arguments.get(name, own)
            if (rounded := with_fp32_decays(value)) is not value and (name in arguments or name in self._declared):
                arguments[name] = rounded
        return arguments | {name: tensors[name] for name in p.invented}

    def _following(self, sizes: Mapping[str, int]) -> dict[int, int]:
        numbers: dict[int, int] = {}
        for name, dimension in reversed(self.dimensions.items()):
            for factor in set(dimension.axes.values()):
                if dimension.length * factor >= LEAST_SIZE_AS_ARGUMENT:
                    numbers.setdefault(dimension.length * factor, sizes[name] * factor)
        for number, capacity in self.lengths.items():
            if isinstance(number, int):
                numbers.setdefault(number, min(number, capacity.at(sizes)))
        return numbers

    @cached_property
    def own_sizes(self) -> list[str]:
        """The whole numbers among the arguments that are as long as an axis only by chance."""
        has_pages = any(map(self.is_whole, self.resizable))
        return [
            name
            for name, it in self.example.arguments.items()
            if type(it) is int and not self.declared_sizes
            if name in self._plain.choices or is_a_group_size(name, it, self.shapes) or is_a_tile(name, it, has_pages)
        ]

    def follows_a_size(self, name: str, value: int) -> bool:
        if not self.declared_sizes:
            lengths = {each.length for each in self.dimensions.values()}
            return value >= LEAST_SIZE_AS_ARGUMENT and value in lengths and name not in self.own_sizes
        return any(each.arguments.get(name, value) != value for each in self.doubled.values())

    def spans_in(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The lengths that each tensor of lengths or of offsets stands for."""
        spans = {name: each.segments(tensors[name]) for name, each in self.offsets.items()}
        return spans | {name: tensors[name] for name in self.lengths if isinstance(name, str)}

    def mask_values(self, name: str) -> tuple[float, float] | None:
        """Where it is set and where it is not, if it is a mask."""
        tensor = self.given[name].detach()
        if tensor.dtype == torch.bool:
            return True, False
        if self.kinds.get(name) != "levels" or name in self.float8 or tensor.is_complex() or not tensor.numel():
            return None
        least, most = (each.item() for each in tensor.aminmax())
        if name in self.masks and tensor.is_floating_point() and most > least:
            return most, least
        is_meant = "mask" in name.lower() or name in self.patterns
        return (1, 0) if most == 1 and ((tensor == 0) | (tensor == 1)).all() and is_meant else None

    def is_whole(self, name: str) -> bool:
        return self.given[name].dtype in _WHOLE and self.given[name].numel() > 0

    def locked_lengths(self) -> set[int]:
        return locked_lengths(self.resizable, self.fixed)

    @cached_property
    def doubled(self) -> dict[str, Example]:
        """The example with each declared size doubled in turn. Its tensors have shapes alone."""
        found = {}
        for size, length in self.declared_sizes.items():
            with contextlib.suppress(BadExampleError):
                example = self._example_at(self.declared_sizes | {size: 2 * length})
                shapes = {name: torch.empty_like(t, device="meta") for name, t in example.tensors.items()}
                found[size] = Example(example.arguments_with(shapes, {}), example.positional)
        return found

    def device_of(self, tensors: Mapping[str, Tensor]) -> torch.device:
        return next(each.device for name, each in tensors.items() if name not in self.on_host)

    def _example_at(self, sizes: Mapping[str, int], level: str | None = None) -> Example:
        made = self._plain.args
        try:
            if callable(made):
                with self._plain.surrounding(), Redrawn(level) if level else contextlib.nullcontext():
                    made = made(**sizes)
        except Exception as error:
            raise BadExampleError(
                f"the function that makes the arguments raised {type(error).__name__}: {error}"
            ) from error
        return Example.of(made, self._plain.kwargs, self.callables).cast(self._plain.dtypes, self.callables)


def _lacking_in(function: Any, names: Collection[str]) -> list[str]:
    parameters = signature_of(function)
    takes_any = not parameters or any(each.kind == each.VAR_KEYWORD for each in parameters.values())
    return [name for name in names if not (takes_any or name in parameters)]


def _floats_among(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    for name, each in tensors.items():
        too_narrow = is_narrow(each.dtype) and each.requires_grad
        if too_narrow or each.layout != torch.strided or each.is_meta or (each.is_complex() and each.requires_grad):
            raise BadExampleError(
                f"{name} is a {each.layout} tensor of {each.dtype} on {each.device}, which cannot be judged"
            )
    if not tensors:
        raise BadExampleError("there is no tensor among the arguments or the parameters")
    return {name: each for name, each in tensors.items() if each.is_floating_point()}


def _are_of_a_kind(one: object, other: object) -> bool:
    """Of two members of a list. The first then says whether both are weights or data."""
    return isinstance(one, Tensor) and type(one) is type(other) and one.dtype == getattr(other, "dtype", None)


def _is_weight(tensor: Tensor, first: Tensor) -> bool:
    """One that is declared so, has another dtype than the first input, or lacks that input's batch dimension."""
    if isinstance(tensor, nn.Parameter) or (tensor.dtype != first.dtype and tensor.requires_grad):
        return True
    is_batched = tensor.shape[:1] == first.shape[:1] and (
        tensor.dim() != 1 or first.dim() == 1 or len(tensor) != first.shape[-1]
    )
    return tensor is not first and not is_batched
