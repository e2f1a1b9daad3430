"""Running ordinary PyTorch code in a wider dtype than it believes.

Each floating-point tensor shows the dtype that it would have in the cell, so that `x.dtype`, casts, type promotion,
autocast and autograd all behave as they would there. Its values are held in the wide dtype, and are never rounded to
the one that it shows. It also shows the CPU as its device, wherever they are held, so that PyTorch takes the same path
everywhere. Integers, and pairs of float4, are ordinary tensors.

A cast to float8 is the exception, since it is there to quantise: its values are really rounded.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import torch
from torch import Tensor

from conformance.oracle.operators import (
    ENCODE,
    EQUALITIES,
    PAIRWISE,
    PROBABILITIES,
    SOFTMAXES,
    STAIRS,
    Traits,
    at_thresholds,
    is_matrix_product,
    require_safe_on_a_device,
    traits_of,
)
from conformance.oracle.place import HOST
from conformance.oracle.spelled_out import SPELLED_OUT
from conformance.spec import policy
from conformance.spec.formats import E8M0, FP32, is_narrow
from conformance.torch_compat import (
    CAST,
    HollowTensor,
    TorchDispatchMode,
    active_modes,
    return_and_correct_aliasing,
    set_active_modes,
    storage_id,
    tree_leaves,
)

COST_OF_A_CALL = 5000  # in elements that could be worked on in the same time
_ABOUT_DTYPES = ("promote_types", "can_cast")  # they answer for the dtypes that are shown
_ENCODING = replace(traits_of(CAST), name=ENCODE, decides=True)
_ALIKE = 0.1  # the relative difference up to which a custom operator has done the same in the wide dtype
_UNFOLDED_PER_ELEMENT = 8
_SUMS = ("add", "sub", "rsub")
_OVERWRITING = ("index_put", "index_copy", "scatter")


@dataclass
class Origin:
    """Where a tensor's values come from. Its views share this."""

    given: bool = False  # they are those of operands, merely moved about
    statistic: bool = False  # they are made of reductions' results and constants alone
    live: bool = False  # they depend on an operand that has a gradient
    rounded: bool = False  # to the working precision
    whole: bool = False  # they were rounded to whole numbers, and have at most been added to since
    computed: bool = False  # there is arithmetic behind them, on more than statistics and scalars


class Wide(HollowTensor):
    def __init__(self, wide_data: Tensor, dtype: torch.dtype, origin: Origin) -> None:
        self.wide_data, self.origin = wide_data, origin

    def __repr__(self, *, tensor_contents: object = None) -> str:  # type: ignore[override]
        return repr(self.wide_data)

    def tolist(self) -> Any:
        return self.wide_data.tolist()

    def data_ptr(self) -> NoReturn:
        raise RuntimeError("only PyTorch's own operators can be given its tensors")


class Widening(TorchDispatchMode):
    """Subclasses change what enters an operator, how it is run, and what becomes of its results."""

    rounds_thresholds = False  # to the dtype of what is compared with them, as PyTorch does

    def __init__(self, dtype: torch.dtype, device: str = "cpu") -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.dtype, self.device = dtype, device  # random numbers are drawn on that device
        self.home = HOST  # where the values are held
        self.in_backward = False
        self.work = self.halves = 0  # the elements that it has made, and the tensors that show a half dtype
        self.draws: list[Tensor] = []
        self.exponents, self.largest_exponent = torch.zeros(()), 0.0  # the last softmax's, by row, and of all
        self.masks_whole_rows = False  # of a softmax, with a finite number such as -1e9, which is no exponent
        self.scored: set[int] = set()  # the widths of the tensors that went into a softmax or a log-sum-exp
        self.ambiguous = False  # several values were written to one place, of which any may stay
        self.rounds_codes = True  # or else float8 is held wide, as the other dtypes are
        self.has_codes = self.multiplies_codes = False  # it has cast to float8, and a matrix product has followed
        self.unwidened: dict[str, set[int]] = {}  # the operators that ran as they are, with their tensors' lengths
        self._write_backs: dict[int, Callable[[], object]] = {}  # by the memory of a view of bits

    def widen(self, tensor: Tensor, nominal: torch.dtype | None = None, *, live: bool = False) -> Tensor:
        if not _is_inexact(tensor.dtype):
            return tensor.to(self.home, copy=True)
        wide_data = tensor.detach().to_dense().to(self.home, self._wide(tensor.dtype), copy=True)
        return Wide(wide_data, nominal or tensor.dtype, Origin(given=True, live=live))

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        modes = active_modes()
        set_active_modes(([], [], None))
        try:
            yield
        finally:
            set_active_modes(modes)

    def entering(self, traits: Traits, tensor: Wide, operands: Sequence[Wide], *, written: bool) -> Tensor:
        return tensor.wide_data

    def run(self, operator: Any, traits: Traits, args: list[Any], kwargs: dict[str, Any], live: bool) -> Any:
        return operator(*args, **kwargs)

    def on_integers(self, operator: Any, traits: Traits, args: list[Any], kwargs: dict[str, Any], result: Any) -> None:
        """An operator has run that has no floating-point operand."""

    def encoding(self, tensor: Wide) -> Tensor:
        """The values that are cast to float8."""
        return tensor.wide_data

    def leaving(self, traits: Traits, result: Wide, operands: Sequence[Wide], *, is_statistic: bool) -> None:
        """It may change `result.wide_data` in place."""

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        traits, given = traits_of(operator), (args, kwargs or {})
        # Most calls of a reference that loops are such views, and nothing below concerns them.
        if traits.is_plain_view and type(source := args[0]) is Wide and type(args[-1]) is not torch.dtype:
            self.work += COST_OF_A_CALL
            viewed = self.run(operator, traits, [source.wide_data, *args[1:]], given[1], source.origin.live)
            return _map(lambda each: Wide(each, source.dtype, source.origin), viewed)
        if traits.name in _ABOUT_DTYPES:
            return operator(*args, **given[1])
        if traits.name == "div" and not traits.written and (rounding := given[1].get("rounding_mode")):
            with self:  # in two steps, so that the quotient is seen to be near a whole number
                if torch.result_type(*args).is_floating_point:
                    return getattr(torch, rounding)(torch.div(*args))
        operands: list[Wide] = []
        asked_for: list[torch.dtype] = []
        meet, makes_floats = (False, False) if self.home == HOST else _placement(traits, *given)

        def adopt(value: Any) -> Any:
            if type(value) is Wide:
                operands.append(value)
                return value
            if isinstance(value, Tensor):
                if not _is_inexact(value.dtype):
                    return value.to(self.home) if meet or value.device not in (HOST, self.home) else value
                operands.append(self.widen(value, live=value.requires_grad))  # type: ignore[arg-type]
                return operands[-1]
            if isinstance(value, torch.dtype) and _is_inexact(value):
                asked_for.append(value)
                return self._wide(value)
            if isinstance(value, torch.device):
                # PyTorch may read integers that it has asked the host for through a pointer.
                return HOST if value == HOST and not makes_floats else self.home
            return value

        args, kwargs = _map(adopt, args), _map(adopt, given[1])
        written = [kwargs.get(name) if name in kwargs else args[at] for at, name in traits.written]
        targets = set(map(id, written))
        if traits.name == "view" and isinstance(args[1], torch.dtype) and (operands or asked_for):
            return self._bits(args[0], given[0][1])

        def wide_data(value: Any) -> Any:
            if type(value) is not Wide:
                return value
            return self.entering(traits, value, operands, written=id(value) in targets)

        nominal = asked_for[0] if asked_for else _nominal_dtype(traits, operands)
        widely = functools.partial(
            self._result, operator, traits, _map(wide_data, args), _map(wide_data, kwargs), operands, nominal
        )
        result, dtypes = self._widely_or_as_it_is(operator, traits, widely, (args, kwargs), asked_for)
        if not operands:
            self.on_integers(operator, traits, args, kwargs, result)
        if not written:
            return self._wrap(traits, result, operands, nominal, dtypes)
        on_the_host = {}
        for (at, name), target in zip(traits.written, written, strict=True):
            original = given[1][name] if name in given[1] else given[0][at]
            self._note_written(traits, original, target, operands)
            if type(target) is Tensor and target is not original:
                on_the_host[id(target)] = original.copy_(target)
            if self._write_backs and isinstance(target, Tensor):
                self._write_backs.get(storage_id(narrow(target)), tuple)()
        if traits.changes_shape:
            return return_and_correct_aliasing(operator, args, kwargs, written[0])
        originals = {id(t.wide_data) if isinstance(t, Wide) else id(t): t for t in written} | on_the_host
        return _map(
            lambda each: (
                originals.get(id(each)) if id(each) in originals else self._wrap(traits, each, operands, nominal)
            ),
            result,
        )

    def _bits(self, source: Tensor, dtype: torch.dtype) -> Tensor:
        """What is written to the view reaches its source."""
        real = source
        if isinstance(source, Wide):
            is_exact = source.origin.given or is_narrow(source.dtype)
            real = (source.wide_data if is_exact else self._encoded(source.wide_data, source.dtype)).to(source.dtype)
        view = self.widen(real.view(dtype))
        self._write_backs[storage_id(narrow(view))] = lambda: narrow(source).copy_(
            narrow(view).to(dtype).view(source.dtype)
        )
        return view

    def _encoded(self, values: Tensor, dtype: torch.dtype) -> Tensor:
        encoded: Tensor = self.run(CAST, _ENCODING, [values], {"dtype": dtype}, live=False)
        return encoded.to(self.dtype)

    def _finish(self, traits: Traits, result: Wide, operands: Sequence[Wide], *, is_statistic: bool) -> None:
        is_code = is_narrow(result.dtype) and not self.in_backward
        if not (is_code and (self.rounds_codes or result.dtype == E8M0.dtype)):
            self.leaving(traits, result, operands, is_statistic=is_statistic)
        elif any(each.dtype != result.dtype for each in operands) or not (operands and traits.exact):
            self.has_codes |= result.dtype != E8M0.dtype
            result.wide_data.copy_(self._encoded(self.encoding(result), result.dtype))
            result.origin.rounded = True

    def _widely_or_as_it_is(
        self,
        operator: Any,
        traits: Traits,
        widely: Callable[[], Any],
        call: tuple[Any, Any],
        asked_for: Sequence[torch.dtype],
    ) -> tuple[Any, list[torch.dtype]]:
        """With the results' dtypes, if a real run has shown them. A custom operator must agree with its real run."""
        errors: list[Exception] = []
        if not traits.is_custom:
            try:
                return widely(), []
            except Exception as error:
                errors.append(error)
        dtypes = iter(asked_for)

        def in_nominal_dtype(value: Any) -> Any:
            if isinstance(value, Tensor):
                return narrow(value).to(value.dtype, copy=True)
            return next(dtypes) if isinstance(value, torch.dtype) and _is_inexact(value) else value

        def written(args: Any, kwargs: Any) -> list[Tensor]:
            return _tensors(traits.written_among(args, kwargs))

        real_call = _map(in_nominal_dtype, call)
        try:
            if self.home != HOST and not self.in_backward:
                require_safe_on_a_device(traits.name, real_call[0])
            real = operator(*real_call[0], **real_call[1])
        except Exception:
            if errors:
                raise errors[0] from None
            return widely(), []
        expected, targets = [*_tensors(real), *written(*real_call)], [*map(narrow, written(*call))]
        nominal = [each.dtype for each in _tensors(real) if _is_inexact(each.dtype)]
        with contextlib.suppress(Exception):
            wide = None if errors else widely()
            if not errors and all(
                _is_widened(*pair, self.dtype) for pair in zip([*_tensors(wide), *targets], expected, strict=True)
            ):
                return wide, nominal
        lengths = (length for each in _tensors(real_call) for length in each.shape)
        self.unwidened.setdefault(str(operator.overloadpacket), set()).update(lengths)
        for target, value in zip(targets, written(*real_call), strict=True):
            target.copy_(value)
        originals = {id(value): target for target, value in zip(targets, written(*real_call), strict=True)}
        return _map(
            lambda each: originals.get(id(each), narrow(self.widen(each))) if isinstance(each, Tensor) else each, real
        ), nominal

    def _result(
        self,
        operator: Any,
        traits: Traits,
        args: list[Any],
        kwargs: dict[str, Any],
        operands: list[Wide],
        nominal: torch.dtype,
    ) -> Any:
        self.work += COST_OF_A_CALL + hidden_work(traits, args)
        if self.home != HOST and not self.in_backward:
            require_safe_on_a_device(traits.name, args)
        if traits.random:
            return self._random(operator, traits, args, kwargs, nominal)
        operator = SPELLED_OUT.get(traits.name, operator)
        self.multiplies_codes |= self.has_codes and not self.in_backward and is_matrix_product(traits.name)
        for at in PROBABILITIES.get(traits.name, ()) if self.dtype != torch.float64 else ():
            args = [*args[:at], args[at].clamp(0, 1), *args[at + 1 :]]
        if traits.name == "nan_to_num":  # its defaults are the ends of the dtype that is shown
            given, largest = [*args[1:], None, None, None], torch.finfo(nominal).max
            args = [
                args[0],
                given[0],
                *(end if it is None else it for it, end in zip(given[1:], (largest, -largest), strict=False)),
            ]
        if traits.decides and operands and not traits.written:
            is_as_shown = self.rounds_thresholds or traits.name in EQUALITIES
            args = at_thresholds(traits, args, nominal if is_as_shown else torch.float32)
        if traits.name in _OVERWRITING and not self.in_backward:
            self.ambiguous |= _overwrites_itself(operator, traits, args, kwargs)
        if traits.name in SOFTMAXES or traits.name in ("logsumexp", "logaddexp"):
            self.scored.add(args[0].numel() and args[0].shape[-1:].numel())
        if traits.name in SOFTMAXES and args[0].numel():
            self._note_scores(*args[:2])
        if operands:
            return self.run(operator, traits, args, kwargs, any(each.origin.live for each in operands))
        torch.set_default_dtype(self.dtype)
        try:
            return operator(*args, **kwargs)
        finally:
            torch.set_default_dtype(torch.float32)

    def _note_scores(self, scores: Tensor, dim: int) -> None:
        top = scores.amax(dim, keepdim=True).nan_to_num(0, 0, 0)
        self.exponents = top.abs()
        if (largest := self.exponents.max().item()) > policy.LARGEST_SCORE:
            is_fill = (scores >= top * (1 + policy.FP32_JITTER * FP32.eps)) | (scores < 1.5 * top)  # or two masks
            is_masked = (top < -policy.LARGEST_SCORE) & is_fill.all(dim, keepdim=True)
            self.masks_whole_rows |= bool(is_masked.any())
            largest = self.exponents.masked_fill_(is_masked, 0).max().item()
        self.largest_exponent = max(self.largest_exponent, largest)

    def _random(
        self, operator: Any, traits: Traits, args: list[Any], kwargs: dict[str, Any], nominal: torch.dtype
    ) -> Any:
        """In the dtype and on the device where a kernel would draw them, since both change the numbers."""

        def real(value: Any) -> Any:
            if isinstance(value, Tensor):
                return value.to(self.device, nominal if value.is_floating_point() else value.dtype, copy=True)
            return (
                nominal
                if value is self.dtype
                else torch.device(self.device)
                if isinstance(value, torch.device)
                else value
            )

        real_args, real_kwargs = _map(real, (args, kwargs))
        drawn = _map(
            lambda each: each.to(self.home) if isinstance(each, Tensor) else each, operator(*real_args, **real_kwargs)
        )
        self.draws.append(drawn if isinstance(drawn, Tensor) else drawn[-1])
        if traits.written:
            return args[0].copy_(drawn)
        return _map(lambda each: each.to(self.dtype) if each.is_floating_point() else each, drawn)

    def _wrap(
        self, traits: Traits, result: Any, operands: list[Wide], nominal: torch.dtype, known: Sequence[torch.dtype] = ()
    ) -> Any:
        count, dtypes = 0, iter(known)

        def wrap(wide_data: Any) -> Any:
            nonlocal count
            if not isinstance(wide_data, Tensor):
                return wide_data
            count += 1
            if wide_data.layout != torch.strided:  # as an embedding's gradient may be
                wide_data = wide_data.to_dense()
            self.work += 0 if traits.is_view else wide_data.numel()
            if not _is_inexact(wide_data.dtype):
                return wide_data
            wide_data = wide_data.to(self.home)
            dtype = next(dtypes, None) or (
                nominal
                if wide_data.is_complex() == nominal.is_complex
                else torch.complex64
                if wide_data.is_complex()
                else torch.float32
            )
            if traits.is_view and operands:
                return Wide(wide_data, dtype, operands[0].origin)
            self.halves += dtype.itemsize == 2
            wide, is_statistic = (
                Wide(wide_data, dtype, _origin(traits, operands)),
                traits.saves_statistics and count > 1,
            )
            wide.origin.statistic |= is_statistic
            self._finish(traits, wide, operands, is_statistic=is_statistic)
            return wide

        return _map(wrap, result)

    def _note_written(self, traits: Traits, original: Any, target: Any, operands: list[Wide]) -> None:
        if not isinstance(target, Wide) or traits.changes_shape:
            return
        if target.shape != target.wide_data.shape:
            raise RuntimeError(
                f"its out= tensor has the shape {list(target.shape)}, expected {list(target.wide_data.shape)}"
            )
        vars(target.origin).update(vars(_origin(traits, operands)))
        self.work += target.numel()
        self._finish(traits, target, operands, is_statistic=False)
        if original is not target:
            original.copy_(target.wide_data)

    def _wide(self, dtype: torch.dtype) -> torch.dtype:
        return self.dtype.to_complex() if dtype.is_complex else self.dtype


def narrow(tensor: Tensor) -> Tensor:
    """The values that a tensor holds, as an ordinary one."""
    return tensor.wide_data if isinstance(tensor, Wide) else tensor.detach()


def hidden_work(traits: Traits, args: Sequence[Any]) -> int:
    """That of an operator which makes far more elements than it returns."""
    if traits.name == "convolution":  # it unfolds its input, though only once and without a floor
        return int(args[0].numel() * math.prod(args[1].shape[2:]) // _UNFOLDED_PER_ELEMENT)
    return int(args[0].numel() * math.prod(args[0].shape[-1:])) if traits.name in PAIRWISE else 0


def _is_inexact(dtype: torch.dtype) -> bool:
    return (dtype.is_floating_point or dtype.is_complex) and dtype != torch.float4_e2m1fn_x2


def _tensors(value: Any) -> list[Tensor]:
    return [each for each in tree_leaves(value) if isinstance(each, Tensor)]


def _is_widened(wide: Tensor, real: Tensor, dtype: torch.dtype) -> bool:
    if wide.shape != real.shape or (_is_inexact(real.dtype) and wide.dtype != dtype):
        return False
    wide, real = wide.double(), real.double()
    return bool((wide - real).where(real.isfinite(), 0).norm() <= _ALIKE * real.nan_to_num(0, 0, 0).norm())


def _map(change: Callable[[Any], Any], value: Any) -> Any:
    """Several times quicker than torch's pytree, which matters at one call for each operator."""
    if (kind := type(value)) is tuple or kind is list:
        return kind([each if type(each) is int else _map(change, each) for each in value])
    if kind is dict:
        return value and {name: _map(change, each) for name, each in value.items()}
    return change(value)


def _placement(traits: Traits, args: Any, kwargs: dict[str, Any]) -> tuple[bool, bool]:
    """Whether the operator's tensors must meet where the floats are held, and whether it is to make floats."""
    tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
    dtype = kwargs.get("dtype") or (tensors[0].dtype if tensors else None)
    meet = traits.name != "copy" and any(_is_inexact(each.dtype) or not each.is_cpu for each in tensors)
    return meet, dtype is not None and _is_inexact(dtype)


def _nominal_dtype(traits: Traits, operands: Sequence[Wide]) -> torch.dtype:
    if not operands:
        return torch.float32
    if not traits.promotes:
        return operands[0].dtype
    dtypes = {each.dtype for each in operands if each.dim()} or {each.dtype for each in operands}
    return functools.reduce(torch.promote_types, dtypes)


def _origin(traits: Traits, operands: Sequence[Wide]) -> Origin:
    exact, name = traits.exact, traits.name
    sources = () if name.startswith("new_") or name.endswith("_like") else operands
    given, statistic, live = exact, True, False
    rounded, whole = exact and bool(sources), (exact or name in _SUMS) and bool(sources)
    for each in sources:
        given, statistic = given and each.origin.given, statistic and each.origin.statistic
        rounded, whole = rounded and each.origin.rounded, whole and each.origin.whole
        live = live or each.origin.live
    statistic = statistic or traits.reduces or name in ("amax", "amin", "max", "min")  # these are exact reductions
    computed = any(it.origin.computed or not (exact or it.origin.statistic or it.numel() == 1) for it in operands)
    return Origin(given, statistic, live, rounded, whole or name in STAIRS, computed)


def _overwrites_itself(operator: Any, traits: Traits, args: list[Any], kwargs: dict[str, Any]) -> bool:
    """Found by writing each value's number instead, and counting those that stay."""
    at = 2 if traits.name == "index_put" else 3
    values, accumulates = args[at], kwargs.get("reduce") or (traits.name == "index_put" and list(args[3:4]) == [True])
    if accumulates or not isinstance(values, Tensor) or values.numel() < 2 or "out" in kwargs:
        return False
    numbers = torch.arange(1, values.numel() + 1, device=args[0].device).view(values.shape)
    written = operator(torch.zeros_like(args[0], dtype=torch.int64), *args[1:at], numbers)
    return len(written[written > 0].unique()) < (args[2] if traits.name == "scatter" else values).numel()
