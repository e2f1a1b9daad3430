"""Each private part of PyTorch still does what the suite uses it for."""

import importlib
import inspect
import re
import subprocess
import sys
import traceback

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

from conformance import torch_compat as compat
from conformance.torch_state import borrowed_state

from .support import ROOT

pytestmark = pytest.mark.quick


class Functions(TorchFunctionMode):
    calls = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.calls += 1
        return function(*args, **(kwargs or {}))


class Casts(compat.TorchDispatchMode):
    calls = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.calls += operator is compat.CAST
        return operator(*args, **(kwargs or {}))


def test_a_mode_can_see_into_an_operator():
    @torch.library.custom_op("compat::halved", mutates_args=())
    def halved(x: torch.Tensor) -> torch.Tensor:
        return compat.CAST(x, dtype=torch.float16)

    class Entering(Casts):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if operator.namespace == "aten":
                return super().__torch_dispatch__(operator, types, args, kwargs)
            with self:
                return compat.call_its_kernel(operator, args, kwargs or {})

    x = torch.ones(2)
    with Entering() as inside:
        assert halved(x).dtype == torch.float16
    with Casts() as outside:
        halved(x)
    assert (inside.calls, outside.calls) == (1, 0)
    assert [*map(compat.is_an_operator, (compat.CAST, torch.ops.higher_order.cond))] == [True, False]


def test_modes_can_be_left_and_entered_again():
    x = torch.ones(1)
    with Functions() as functions, Casts() as casts:
        modes = compat.active_modes()
        compat.set_active_modes(([], [], None))
        x.half()
        assert (functions.calls, casts.calls) == (0, 0)
        compat.set_active_modes(modes)
        x.half()
        with compat.function_modes(enabled=False):
            x.neg()
            with compat.function_modes(enabled=True):
                x.neg()
    assert (functions.calls, casts.calls) == (2, 1)


def test_trees():
    doubled = compat.tree_map_only(int, lambda number: 2 * number, {"a": (1, "b"), "c": [2]})
    assert compat.tree_leaves(doubled) == [2, "b", 4]


def test_what_is_running():
    assert torch.vmap(lambda x: x + compat.under_vmap())(torch.zeros(1)).item() == 1 != compat.under_vmap()
    assert [*map(compat.is_operator, (torch.ops.aten.add, torch.ops.aten.add.Tensor, torch.add))] == [True, True, False]
    assert importlib.import_module(compat.COMPILER).config


def test_what_the_hardware_has():
    assert {compat.onednn_has("fp16"), compat.onednn_has("bf16")} <= {True, False}
    assert list(inspect.signature(torch.cuda._sleep).parameters) == ["cycles"]  # for keep_stream_busy


def test_tensors_and_nodes():
    x = torch.ones(2)
    assert compat.times_written(x) + 1 == compat.times_written(x.add_(1))
    assert compat.storage_id(x) == compat.storage_id(x[1:]) != compat.storage_id(x.clone())
    assert compat.next_node_number() == compat.node_number(x.requires_grad_().exp().grad_fn)


def test_a_modules_tensors_can_be_swapped():
    gru = nn.GRU(1, 1, bias=False)
    parameters, buffers = compat.own_tensors(gru)
    parameters.update({name: nn.Parameter(torch.zeros_like(each)) for name, each in parameters.items()})
    compat.refresh_weights(gru)
    assert (buffers, gru(torch.ones(1, 1))[0].item()) == ({}, 0)


def test_a_modules_call_can_be_intercepted():
    module = nn.ReLU()
    with compat.intercepted(module, lambda itself, x: 1 + compat.call_unintercepted(itself, x)):
        assert module(torch.tensor(-1)) == 1
    assert module(torch.tensor(-1)) == 0


@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputation_can_be_turned_off(reentrant):
    calls = []
    with compat.without_recomputation():
        x = torch.ones(1, requires_grad=True)
        checkpoint(lambda x: calls.append(x) or x.sin(), x, use_reentrant=reentrant).backward()
    assert len(calls) == 1


def test_an_operator_tells_its_name_and_what_it_writes_to():
    aten = torch.ops.aten
    assert compat.operator_name(aten.add_.Tensor) == "add_"
    written = [
        compat.written_arguments(each) for each in (aten.add.Tensor, aten.add_.Tensor, aten.add.out, aten.t.default)
    ]
    assert written == [[], [(0, "self")], [(3, "out")], []]


def test_a_hollow_tensor_has_a_shape_that_can_change_and_no_memory():
    class Reshaping(compat.TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            return compat.return_and_correct_aliasing(operator, args, kwargs or {}, args[0])

    hollow = compat.HollowTensor(torch.empty(2, 3), torch.bfloat16)
    with Reshaping():
        hollow.t_()
    assert (hollow.shape, hollow.dtype) == ((3, 2), torch.bfloat16)
    with pytest.raises(RuntimeError, match="earlier call"):
        hollow.sin()


def test_the_lazy_parts_load():
    compat.load_lazy_parts()
    assert compat.COMPILER in sys.modules


def test_it_is_their_only_home_and_each_is_tested_here():
    """ruff's SLF rule covers attributes. Workarounds are text for users, and are tested by being run."""
    private = re.compile(r"^\s*(from|import) torch\S*\._", re.MULTILINE)
    found = {path.name for path in (ROOT / "conformance").rglob("*.py") if private.search(path.read_text())}
    assert found == {"torch_compat.py", "remedies.py"}
    offered = re.findall(r"^def ([a-z]\w+)| as (\w+)$", inspect.getsource(compat), re.MULTILINE)
    tests = (ROOT / "tests/test_torch_compat.py").read_text()
    assert [name for name in map("".join, offered) if name not in tests] == []


def test_the_outermost_operators_are_listed():
    x = torch.ones(2, 2)
    with compat.operators_called() as names:
        nn.functional.linear(x.float(), x).half()
    assert names == ["aten::linear", "aten::to"]


def test_a_dispatch_mode_can_be_kept_from_seeing():
    class Refusing(compat.TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            raise AssertionError(operator)

    with Refusing(), compat.unseen_by_dispatch_modes():
        assert torch.ones(2).sum().item() == 2


def test_pytorchs_operators_are_described_without_freezing_its_flags():
    """In another process, since the import changes the generators and more."""
    code = "import torch, conformance.torch_compat as c; print(c.op_infos()['div.floor_rounding'].name)"
    code += "; torch.backends.cudnn.benchmark = True"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "div\n"


def test_calls_of_compiled_code_are_noticed():
    model, x = nn.ReLU(), torch.ones(2)
    compiled = torch.compile(model, backend="eager")
    with torch.compiler.set_stance("force_eager"), compat.compiled_calls(model) as found:
        model(x)
        assert not found
        compiled(x)
        assert found


def test_a_call_of_an_operator_can_be_read():
    with pytest.raises(RuntimeError) as raised:
        torch.ops.aten.mm(torch.ones(2), torch.ones(2))
    assert [compat.operator_in(frame) for frame, _ in traceback.walk_tb(raised.tb)][::-1][:2] == ["aten::mm", None]
    topk, args = torch.ops.aten.topk.default, (torch.ones(2), 1)
    assert [compat.argument_named(topk, name, args, {"dim": 0}) for name in ("k", "dim", "largest")] == [1, 0, True]


def test_the_switches_of_tf32_can_be_reached():
    with borrowed_state([]):
        compat.set_fp32_precision(("cuda", "matmul"), "tf32")
        assert compat.fp32_precision(("cuda", "matmul")) == torch.backends.cuda.matmul.fp32_precision == "tf32"
        compat.allow_tf32_in_cudnn(True)
        with compat.cudnn_switched_off():
            assert not torch.backends.cudnn.enabled
        assert (torch.backends.cudnn.enabled, torch.backends.cudnn.allow_tf32) == (True, True)


def test_an_absent_devices_autocast_can_be_followed():
    x = torch.ones(2, 2, dtype=torch.float16)
    with compat.autocast_switched("cuda", torch.float16):
        assert torch.is_autocast_enabled("cuda")
    with compat.autocast_rules_of("cuda", lambda: torch.float16):
        assert (x.exp().dtype, (x.float() @ x).dtype) == (torch.float32, torch.float16)
    assert (torch.is_autocast_enabled("cuda"), x.exp().dtype) == (False, torch.float16)


def test_what_a_module_and_a_tensor_are_made_of():
    compat.forbid_own_tensors(module := nn.Linear(1, 1))
    with pytest.raises(LookupError):
        module(torch.ones(1))
    tensors = compat.HollowTensor(torch.ones(1), torch.float16), nn.Parameter(torch.ones(1))
    assert [*map(compat.has_own_operators, tensors)] == [True, False]


def test_dynamo_can_be_kept_compiling():
    graphs, calls = [], []
    compiled = torch.compile(lambda x: x.sin(), backend=lambda graph, _: graphs.append(graph) or graph, dynamic=False)
    with torch._dynamo.config.patch(recompile_limit=1), compat.never_falling_back_to_eager():
        for length in (2, 3, 2):
            compiled(torch.ones(length))
    assert len(graphs) == 2
    with compat.compiling_afresh(), compat.before_compiled_calls(lambda: calls.append(None)):
        compiled(torch.ones(2))
    assert (len(graphs), bool(calls)) == (3, True)


def test_empty_tensors_are_filled_only_meanwhile():
    with compat.filling_empty_tensors():
        assert torch.empty(64).isnan().all()
    assert not torch.are_deterministic_algorithms_enabled()


def test_compiled_graphs_are_counted():
    before = compat.graphs_compiled()
    torch.compile(lambda x: x.sin() + 1, backend="eager")(torch.ones(2))
    assert compat.graphs_compiled() == before + 1


def test_flex_attention_calls_the_function_that_stands_for_it():
    q, calls = torch.ones(1, 1, 4, 16), []
    with compat.flex_attention_as(lambda *args, **kwargs: calls.append(args) or (2 * q, q[..., 0], q[..., 0])):
        assert torch.equal(torch.nn.attention.flex_attention.flex_attention(q, q, q), 2 * q)
    assert len(calls) == 1


def test_a_backward_pass_is_noticed():
    x, seen = torch.ones((), requires_grad=True), [compat.in_backward()]
    x.register_hook(lambda _: seen.append(compat.in_backward()))
    x.backward()
    assert seen == [False, True]
