"""The reference follows the autocast rules of the cell's device, which torch's own dispatcher supplies."""

import pytest
import torch
import torch.nn.functional as F

from conformance.deriving.example import Plain
from conformance.deriving.op import Derivation
from conformance.oracle.expected import Expected
from conformance.oracle.problem import Problem
from conformance.spec.formats import dtype_name
from conformance.spec.precision import Precision
from conformance.spec.profiles import Limits

from .plain_kernels import randn
from .support import op_named

pytestmark = [pytest.mark.quick, pytest.mark.usefixtures("seeded")]


def expected(reference, device, dtype="fp32", autocast="bf16"):
    op = Derivation(Plain(reference, (randn(8, 8),), stress=False)).op(device)
    return Expected(Problem.draw(op, Limits().fit(op, op.profiles[0]), Precision.named(dtype, autocast), device, 0))


def dtypes(*arguments, **settings):
    return [dtype_name(each.dtype) for each in expected(*arguments, **settings).summary.outlines.values()]


@pytest.mark.parametrize(
    ("device", "allowed"),
    [
        ("cpu", ["bf16", "bf16", "bf16", "bf16", "fp32"]),
        ("cuda", ["bf16", "fp32", "fp32", "bf16", "bf16"]),
        ("mps", ["bf16", "fp32", "fp32", "fp32", "bf16"]),
    ],
)
def test_each_device_has_its_own_rules(device, allowed):
    def reference(x):
        y = x @ x
        return y, y.softmax(-1), y.exp(), F.batch_norm(y, None, None, training=True), y.trace()

    assert dtypes(reference, device) == allowed
    assert dtypes(reference, device, autocast="off") == ["fp32"] * 5


def test_the_floor_is_tighter_where_the_device_stays_in_fp32():
    def floor(device):
        return expected(lambda x: (x.exp() + 50) - 50, device, "bf16").floor["output", "output"].variance.mean().sqrt()

    assert floor("cpu") > 5 * floor("cuda")


def test_the_reference_may_turn_autocast_off_under_either_name():
    def reference(x):
        with torch.autocast(x.device.type, enabled=False):
            first = x @ x
        with torch.autocast("cuda", enabled=False):
            second = x @ x
        return first, second, x @ x

    assert dtypes(reference, "cuda") == ["fp32", "fp32", "bf16"]
    assert not torch.is_autocast_enabled("cuda")


def test_whether_an_op_is_lowered_depends_on_the_device():
    policies = [expected(lambda x: torch.mv(x, x[0]), each).problem.allowance.policy for each in ("cpu", "cuda")]
    assert policies == ["input", "lower"]


STOCK = {
    "layer_norm": lambda x: F.layer_norm(x, (8,)),
    "group_norm": lambda x: F.group_norm(x, 2),
    "batch_norm": lambda x: F.batch_norm(x, None, None, training=True),
    "softmax": lambda x: x.softmax(-1),
    "log_softmax": lambda x: x.log_softmax(-1),
    "gelu": F.gelu,
    "linear": lambda x: F.linear(x, x),
    "conv1d": lambda x: F.conv1d(x[None], x[None]),
    "attention": lambda x: F.scaled_dot_product_attention(x[None], x[None], x[None]),
    "mse_loss": lambda x: F.mse_loss(x, 2 * x),
    "rms_norm": lambda x: F.rms_norm(x, (8,)),
}


@pytest.mark.parametrize("device", ["cpu", "cuda", "mps", "xpu"])
def test_the_built_in_ops_state_torchs_own_policies(device):
    for name, function in STOCK.items():
        results = (*dtypes(function, device, "fp32"), *dtypes(function, device, "bf16"))
        seen = {("bf16", "bf16"): "lower", ("fp32", "fp32"): "fp32", ("fp32", "bf16"): "input"}[results]
        is_newer_rule = name == "rms_norm" and device in ("cuda", "xpu") and seen == "input"
        assert op_named(name).dtypes.policy_on(device) == seen or is_newer_rule, name
