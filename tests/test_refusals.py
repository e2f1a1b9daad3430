"""Only a deliberate refusal leaves an input out, and compiled code stays compiled."""

import gc

import pytest
import torch
import torch.nn.functional as F

from conformance import verify

from .support import alone, checks_of, text_of

pytestmark = [pytest.mark.quick, pytest.mark.usefixtures("seeded")]
ONLY_SHORT = ["usual", "odd", "long", "many", "cancel", "large", "huge", "tiny", "minute", "subnormal", "far_below"]
ONLY_SHORT += ["far_above", "offset", "negative", "zero_rows", "nan_and_inf", "between_calls", "other_batches"]


def judged(ragged, wrap=lambda kernel: kernel):
    """Of a kernel that does that when its width is no multiple of 8."""

    def kernel(x):
        if x.shape[-1] % 8:
            ragged(x)
        return x.sin()

    return verify(wrap(kernel), torch.sin, (torch.randn(4, 16),), skip=[*ONLY_SHORT, "strided"], effort=0.2)


def raising(error, words="the width must be a multiple of 8"):
    def refuse(x):
        raise error(words)

    return refuse


@torch.library.custom_op("conformance_tests::checks", mutates_args=())
def checks(x: torch.Tensor) -> torch.Tensor:
    assert x.shape[-1] % 8 == 0
    return x.clone()


@torch.library.custom_op("conformance_tests::views", mutates_args=())
def views(x: torch.Tensor) -> torch.Tensor:
    return x.view(len(x), -1, 8).clone()


REFUSALS = {
    "raise": raising(NotImplementedError),
    "raise of an overflow": raising(OverflowError),
    "raise that names the device": raising(RuntimeError, "the CUDA kernel takes only multiples of 8"),
    "torch._check": lambda x: torch._check(x.shape[-1] % 8 == 0),
    "assert in a custom op": checks,
    # Stands for an extension's TORCH_CHECK: an operator in C++ that is not ATen's.
    "TORCH_CHECK": lambda x: torch.ops.quantized.embedding_bag_4bit_prepack(x),
    "a specialised kernel's limit": lambda x: torch._weight_int8pack_mm(x, x, x),
}
ACCIDENTS = {
    "view": lambda x: x.view(len(x), -1, 8),
    "unflatten": lambda x: x.unflatten(-1, (-1, 8)),
    "broadcast": lambda x: x + torch.ones(2, 8),
    "product": lambda x: F.linear(x, torch.ones(8, 8)),
    "einsum": lambda x: torch.einsum("ab,bc,cd", x, x, torch.ones(8, 8)),
    "cat": lambda x: torch.cat([x, torch.ones(1, 8)]),
    "through torch.ops": lambda x: torch.ops.aten.stack([x, torch.ones(1, 8)]),
    "through a module": torch.nn.LayerNorm(8),
    "in a custom op": views,
    "a failed launch": raising(RuntimeError, "norm failed with error code invalid configuration argument"),
    "Python's own": lambda x: max(range(x.shape[-1] // 8)),
    "unpacking": lambda x: [first for first, _ in [x.split(8, -1)]],
}


@pytest.mark.parametrize("name", REFUSALS)
def test_a_deliberate_refusal_is_listed(name):
    assert (verdict := judged(REFUSALS[name])).ok, verdict
    assert "narrow_width: the kernel raised" in text_of(verdict)


@pytest.mark.parametrize("name", ACCIDENTS)
def test_an_accident_fails_and_is_told_how_to_declare_a_limit(name):
    verdict = judged(ACCIDENTS[name])
    assert ("runs", "narrow_width") in {(each.check, each.profile) for each in verdict.failures}
    assert "have it raise or assert that" in text_of(verdict)


def test_a_view_that_breaks_on_strides_fails_and_an_assertion_does_not():
    def asserts(x):
        assert x.is_contiguous(), "contiguous only"
        return x.view(-1).sin().view_as(x)

    assert checks_of(alone(lambda x: x.view(-1).sin().view_as(x), torch.sin, (torch.randn(4, 16),))) == {"strided"}
    verdict = alone(asserts, torch.sin, (torch.randn(4, 16),))
    assert (verdict.ok, "strided is not judged with transposed inputs" in text_of(verdict)) == (True, True)


def test_a_view_that_breaks_the_reference_too_is_left_out():
    verdict = verify(lambda x: x.view(-1).float().sin(), lambda x: x.view(-1).sin(), (torch.randn(4, 16),), effort=0.1)
    assert (verdict.ok, "strided is not judged with transposed inputs" in text_of(verdict)) == (True, True), verdict


def test_a_refusal_that_prints_a_tensor_leaves_vmap_working():
    def kernel(x):
        if x.shape[-1] % 8:
            raise ValueError(f"cannot take {x}")
        return torch.vmap(torch.vmap(lambda each: each.unsqueeze(-1).sin()))(x).squeeze(-1)

    gc.disable()  # or a collection would hide what is kept
    try:
        assert (verdict := verify(kernel, torch.sin, (torch.randn(4, 16),), skip=ONLY_SHORT)).ok, verdict
    finally:
        gc.enable()


def test_a_compiled_kernel_is_held_to_the_same_rule():
    def declining(graph, inputs):
        if inputs[0].shape[-1] % 8:
            raise NotImplementedError("no tiling fits")
        return graph

    def compiled(backend):
        return lambda kernel: torch.compile(kernel, backend=backend, dynamic=False)

    assert judged(REFUSALS["raise"], compiled("eager")).ok
    assert judged(lambda x: None, compiled(declining)).ok
    assert checks_of(judged(ACCIDENTS["view"], compiled("eager"))) == {"runs"}


def test_a_function_that_dynamo_has_given_up_on_is_judged_compiled():
    def wrong_on_seven_rows(graph, inputs):
        return (lambda *args: [2 * each for each in graph(*args)]) if len(inputs[0]) == 7 else graph

    kernel = torch.compile(lambda x: x.sin(), backend=wrong_on_seven_rows, dynamic=False)
    with torch._dynamo.config.patch(recompile_limit=1):
        for width in (2, 3):
            kernel(torch.ones(2, width))
        verdict = verify(kernel, torch.sin, (torch.randn(4, 16),), skip=ONLY_SHORT)
        assert {each.profile for each in verdict.failures} == {"narrow_rows"}
        assert kernel(x := torch.ones(7, 5)).equal(2 * x.sin())  # and the caller's calls are still compiled
