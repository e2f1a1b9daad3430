"""What the unmarked floors need to know of each ATen operator."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from conformance.torch_compat import operator_name, tree_leaves, written_arguments


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Each element of their results is one of their inputs, a constant, or a whole number.
_EXACT = _names("""
    _to_copy _unsafe_view abs adaptive_max_pool2d adaptive_max_pool3d amax amin aminmax argmax argmin cat ceil clamp
    clamp_max clamp_min clone constant_pad_nd copy cummax cummin diag_embed diagonal_backward embedding empty
    empty_like empty_strided eq fill flip floor gather ge gt hardtanh hardtanh_backward index index_copy index_select
    kthvalue le lift_fresh lift_fresh_copy _local_scalar_dense lt masked_fill masked_scatter masked_select max
    max_pool2d_with_indices max_pool3d_with_indices maximum median min minimum nan_to_num ne neg new_empty
    new_empty_strided new_ones new_zeros ones ones_like reflection_pad1d reflection_pad2d relu repeat
    replication_pad1d replication_pad2d roll round scatter select_backward select_scatter sgn sign slice_backward
    slice_scatter sort stack take threshold threshold_backward topk tril triu trunc unsafe_split
    unsafe_split_with_sizes where zero zeros zeros_like
""")
# They take one tensor, and keep its dtype.
_PLAIN_VIEWS = _names("""
    _unsafe_view alias detach expand permute select slice split split_with_sizes squeeze t transpose unbind unsqueeze
    view
""")
_PRODUCTS = _names("""
    _addmm_activation _grouped_mm _trilinear addbmm addcmul addmm addmv addr baddbmm bmm convolution dot mm mul mv
""")
_TORCHS_OWN = _names("_c10d_functional aten c10d prim prims profiler")  # namespaces
SCALINGS = _names("addcdiv addcmul div elu leaky_relu mul native_dropout")  # they may apply a constant factor
# Their weights are constants too.
INTERPOLATIONS = _names("upsample_bicubic2d upsample_bilinear2d upsample_linear1d upsample_trilinear3d")
MATRIX_PRODUCTS = _names("addmm bmm convolution dot mm mv")
# The positions of each matrix product's operands, with the dimension that it sums over.
PRODUCT_OPERANDS = {
    **{name: {0: -1, 1: -2} for name in ("mm", "bmm")},
    **{name: {1: -1, 2: -2} for name in ("addmm", "addbmm", "baddbmm", "_addmm_activation")},
    **{name: {0: -1, 1: -1} for name in ("mv", "dot")},
    "addmv": {1: -1, 2: -1},
    "convolution": {0: 1, 1: 1},
    "convolution_backward": {0: 1, 1: 1, 2: 1},
}
_REDUCTIONS = _names("linalg_vector_norm logsumexp mean nansum norm prod std std_mean sum var var_mean")
_PROMOTING = _names("cat stack") | _PRODUCTS
# Sound kernels compute these through a sum with 1, so they are off by fp32's roundoff however small they are.
THROUGH_ONE = _names("asinh atanh celu elu expm1 log1p log_sigmoid_forward sinh softplus tanh")
# And these are their first argument times such a function.
TIMES_THROUGH_ONE = _names("gelu gelu_backward mish mish_backward sigmoid_backward")
# Sound kernels keep only a log-sum-exp, in fp32, and work these out again from it.
SOFTMAXES = _names("_log_softmax _safe_softmax _softmax")

PAIRWISE = _names("multilabel_margin_loss_forward")  # its time grows with the square of a row's length

# The positions of the arguments that they require to lie from 0 to 1. Real rounding never carries a value past 1.
PROBABILITIES = {
    "binary_cross_entropy": (0, 1),
    "binary_cross_entropy_backward": (1, 2),
    "multilabel_margin_loss_backward": (4,),
}

# On an accelerator, a wrong index or probability leaves the device unusable. These take a dimension and then indices.
_INDEXING = _names(
    "gather index_add index_copy index_fill index_reduce index_select scatter scatter_add scatter_reduce"
)
_UNGUARDED = _names("""
    _assert_async _ctc_loss _embedding_bag _embedding_bag_forward_only binary_cross_entropy masked_scatter
    max_unpool2d max_unpool3d multi_margin_loss multilabel_margin_loss_forward multinomial put segment_reduce take
""")

# A small change in their inputs can change their results by a step.
COMPARISONS = _names("ge gt le lt sgn sign")
ENCODE = "encode"  # no operator's name: a cast whose very bits count
STAIRS = _names("bucketize ceil floor round searchsorted trunc") | {ENCODE}
EQUALITIES = _names("eq ne")
SELECTIONS = _names("""
    adaptive_max_pool2d adaptive_max_pool3d argmax argmin cummax cummin kthvalue max max_pool2d_with_indices
    max_pool3d_with_indices median min sort topk
""")
# For each: the position of the argument that has kinks, and where they are.
KINKS: dict[str, tuple[int, Callable[[Sequence[Any]], Sequence[float]]]] = {
    "relu": (0, lambda args: [0]),
    "_prelu_kernel_backward": (1, lambda args: [0]),
    "elu_backward": (5, lambda args: [0]),
    "hardshrink": (0, lambda args: [-args[1], args[1]] if args[1:] else [-0.5, 0.5]),
    "hardshrink_backward": (1, lambda args: [-args[2], args[2]]),
    "hardsigmoid_backward": (1, lambda args: [-3, 3]),
    "hardswish_backward": (1, lambda args: [-3, 3]),
    "hardtanh_backward": (1, lambda args: args[2:4]),
    "leaky_relu_backward": (1, lambda args: [0]),
    "softshrink_backward": (1, lambda args: [-args[2], args[2]]),
    "threshold": (0, lambda args: args[1:2]),
    # ReLU's gets the result, in which every negative input has become 0.
    "threshold_backward": (1, lambda args: args[2:3] if args[2] else []),
}


@dataclass(frozen=True)
class Traits:
    name: str  # that of its out-of-place form
    written: Sequence[tuple[int, str]]  # the arguments that it writes to
    is_view: bool
    is_plain_view: bool
    changes_shape: bool  # of the tensor that it writes to
    exact: bool
    pointwise: bool
    promotes: bool  # or else its results have the dtype of its first argument
    multiplies: bool
    decides: bool
    reduces: bool
    saves_statistics: bool  # as further results, for its backward
    updates_state: bool  # running statistics, which its schema does not admit
    random: bool
    is_custom: bool  # a library's own, which may take any dtype for the one that it was written for

    def written_among(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        """What a call writes to, with the members of any list."""
        return tree_leaves([kwargs.get(name, args[at : at + 1]) for at, name in self.written])


@functools.cache
def traits_of(operator: Any) -> Traits:
    name, tags = operator_name(operator).removesuffix("_"), operator.tags
    reshapes = torch.Tag.inplace_view in tags
    exact = operator.is_view or reshapes or name in _EXACT
    is_backward = "backward" in name
    return Traits(
        name=name,
        written=written_arguments(operator),
        is_view=operator.is_view or name.startswith(("unsafe_split", "_unsafe_view")),
        is_plain_view=name in _PLAIN_VIEWS and operator.namespace == "aten" and not written_arguments(operator),
        changes_shape=reshapes,
        exact=exact,
        pointwise=torch.Tag.pointwise in tags,
        promotes=torch.Tag.pointwise in tags or name in _PROMOTING,
        multiplies=name in _PRODUCTS or (is_backward and not exact),
        decides=name in {*COMPARISONS, *STAIRS, *EQUALITIES, *SELECTIONS, *KINKS},
        reduces=name in _REDUCTIONS,
        saves_statistics=not is_backward and any(part in name for part in ("_norm", "_forward", "_ctc_")),
        updates_state=not is_backward and "batch_norm" in name,
        random=torch.Tag.nondeterministic_seeded in tags,
        is_custom=operator.namespace not in _TORCHS_OWN,
    )


def at_thresholds(traits: Traits, args: list[Any], dtype: torch.dtype) -> list[Any]:
    """Its arguments, in which a value that is as near to a threshold as that dtype can be has become the threshold."""
    at, thresholds = KINKS.get(traits.name, (0, lambda args: args[1:2] * (traits.name in COMPARISONS | EQUALITIES)))
    for each in thresholds(args) if isinstance(args[at], torch.Tensor) and args[at].is_floating_point() else ():
        is_a_number = not isinstance(each, torch.Tensor) or each.dim() == 0 < args[at].dim()
        if is_a_number and (nearest := torch.tensor(float(each)).to(dtype).item()) != each and math.isfinite(nearest):
            args = [*args[:at], args[at].masked_fill(args[at] == nearest, each), *args[at + 1 :]]
    return args


def is_matrix_product(name: str) -> bool:
    return name in PRODUCT_OPERANDS or "_mm" in name


def require_safe_on_a_device(name: str, args: Sequence[Any]) -> None:
    """Raises where the operator might assert, as the CPU would."""
    if name in _UNGUARDED:
        raise NotImplementedError(f"{name} checks its arguments only on the CPU")
    if name == "repeat_interleave" and args[0].numel() and args[0].min() < 0:
        raise ValueError("a count of repeats is negative")
    for indices, least, length in _indices(name, args):
        if indices.numel() and not ((indices >= least) & (indices < length)).all():
            raise IndexError(f"an index of {name} is out of bounds for a dimension of size {length}")


def _indices(name: str, args: Sequence[Any]) -> Iterator[tuple[torch.Tensor, int, int]]:
    """Each tensor of them, with the least that it may hold, and the length that it indexes."""
    if name in _INDEXING:
        length = args[0].shape[args[1]] if args[0].dim() else 1
        yield args[2], -length * (name == "index_fill"), length
    elif name == "embedding":
        yield args[1], 0, len(args[0])
    elif name in ("nll_loss_forward", "nll_loss2d_forward"):
        yield args[1].masked_fill(args[1] == args[4], 0), 0, args[0].shape[args[0].dim() > 1]
    elif name.lstrip("_") in ("index", "index_put", "index_put_impl", "unsafe_index", "unsafe_index_put"):
        dim = 0
        for each in args[1]:
            is_mask = each is not None and each.dtype in (torch.bool, torch.uint8)
            if each is not None and not is_mask:
                yield each, -args[0].shape[dim], args[0].shape[dim]
            dim += each.dim() if is_mask else 1
