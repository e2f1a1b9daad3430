"""The frame of every repro script. `assemble` copies `main` and what it needs, with the case's facts filled in."""

import faulthandler
import os
import sys
import tempfile
from operator import attrgetter
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from conformance.oracle.problem import draw_upstream
from conformance.oracle.rounding import within_range
from conformance.repro.case import Case

Tensors = dict[str, Tensor]
_BLANK: Any = None
# A script has its own of each of these: the facts, the profile, the kernel, the variant, and the op's functions.
case: Case = _BLANK
p = recipe = kernel = variant = torch_xla = _BLANK
op_inputs = op_reference = op_recover = op_checks = op_call_function = op_build_module = op_call_module = _BLANK
PROVIDED = [name for name, value in globals().items() if value is _BLANK]


def upstream(name: str, output: Tensor, rank: int) -> Tensor:
    return draw_upstream(case.upstream_seeds[name] + case.rank_stride * rank, output.shape, recipe).to(output)


def another(rank: int) -> Tensors:
    torch.manual_seed(case.other_seed + case.rank_stride * rank)
    return {name: t.to(case.dtypes.get(name, t.dtype)) for name, t in op_inputs(p).items()}


def shards_of(whole: Tensors, rank: int) -> Tensors:
    return {
        n: t.tensor_split(case.ranks, case.shards[n])[rank].contiguous() if n in case.shards else t
        for n, t in whole.items()
    }


def joined(own: Tensors) -> Tensors:
    everyones: list[Any] = [None] * case.ranks
    torch.distributed.all_gather_object(everyones, own)
    return {
        n: torch.cat([each[n] for each in everyones], case.shards[n]) if n in case.shards else t for n, t in own.items()
    }


def run(tensors: Tensors, rank: int, varied: bool = True) -> SimpleNamespace:
    if case.shards:
        tensors = shards_of(tensors, rank)
    leaves = {
        name: t.to(case.device, copy=True).requires_grad_(name in case.differentiable) for name, t in tensors.items()
    }
    if case.world_size > case.ranks:
        from torch_xla.distributed import spmd

        for t in (leaves[name] for name in case.fed if name in case.dtypes and len(leaves[name]) >= case.world_size):
            spmd.mark_sharding(
                t, spmd.Mesh(range(case.world_size), (case.world_size,), ("data",)), ("data", *[None] * (t.dim() - 1))
            )
    if case.is_module:
        module = op_build_module(kernel, p).to(case.device, case.module_dtype).requires_grad_(False)
        if case.state_paths:
            leaves |= {
                name: attrgetter(path)(module).copy_(tensors[name]).requires_grad_(name in case.differentiable)
                for name, path in case.state_paths.items()
            }
    elif case.reduces:
        module = torch.nn.ParameterDict({name: torch.nn.Parameter(leaves[name]) for name in case.parameters})
        leaves |= module

    def forward(fed: Tensors) -> Any:
        if case.is_module:
            returned = op_call_module(module, p, **fed) if case.has_call_module else module(*fed.values())
        elif case.reduces:
            returned = op_call_function(kernel, p, **leaves | dict(module) | fed)
        else:
            returned = op_call_function(kernel, p, **leaves | fed)
        if not case.buffers:
            return returned if isinstance(returned, dict) else {"output": returned}
        else:
            now = {
                name: attrgetter(case.state_paths[name])(module) if case.is_module else leaves[name]
                for name in case.buffers
            }
            return (returned if isinstance(returned, dict) else {"output": returned}) | {
                n: t.clone() for n, t in now.items()
            }

    fed = {
        name: variant.lay_out(name, leaves[name]) if "lay_out" in case.steps and varied else leaves[name].clone()
        for name in case.fed
    }
    if case.reduces:
        model = torch.nn.Module()
        model.inner, model.forward = module, forward
        forward = (
            variant.prepare(model, fed, {name: leaves[name] for name in case.differentiable}) if varied else forward
        )
    elif "prepare" in case.steps:
        forward = variant.prepare(forward, fed, leaves) if varied else forward
    if case.updated:
        for values in (
            shards_of(another(rank), rank) if case.shards else another(rank),
            tensors,
        ):  # a call on other values, and then an update in place
            with torch.autocast(case.device, case.autocast, enabled=case.autocast is not None):
                with torch.no_grad():
                    for name, t in [*leaves.items(), *fed.items()]:
                        t.copy_(values[name])
                if values is not tensors:
                    forward(fed)
    if case.autocast:
        with torch.autocast(case.device, case.autocast):
            outputs = forward(fed)
    else:
        outputs = forward(fed)
    if case.device == "xla":
        torch_xla.sync(wait=True)  # it decides what is compiled together
    if case.interrupted == "forward" and varied:
        run(another(rank), rank, varied=False)
    if case.kind == "not_a_drop_in":
        assert all(map(torch.is_tensor, outputs.values())), f"got {[*map(type, outputs.values())]}, expected tensors"
    result = SimpleNamespace(inputs=tensors, outputs={name: t.detach().cpu().clone() for name, t in outputs.items()})
    roots = {name: t for name, t in outputs.items() if t.requires_grad and name not in tensors}
    if case.shards:
        result.outputs = joined(result.outputs)
        whole = {name: upstream(name, result.outputs[name].to(case.device), rank) for name in roots}
        gradients = [*shards_of(whole, rank).values()]
    else:
        gradients = [upstream(name, t, rank) for name, t in roots.items()]
    if case.kind == "overwritten":
        result.before = tensors | {f"{name}.grad": t.clone() for name, t in zip(roots, gradients, strict=True)}
    if "backward" in case.steps:
        variant.backward([*roots.values()], gradients, leaves) if varied else torch.autograd.backward(
            [*roots.values()], gradients
        )
    elif case.differentiable:
        torch.autograd.backward([*roots.values()], gradients)
    if case.device == "xla":
        torch_xla.sync(wait=True)
    if case.interrupted == "backward" and varied:
        run(another(rank), rank, varied=False)
    result.gradients = {name: t.grad.cpu() for name, t in leaves.items() if t.grad is not None}
    if case.shards:
        result.gradients = joined(result.gradients)
    if case.kind == "overwritten":
        result.after = leaves | fed | {f"{name}.grad": t for name, t in zip(roots, gradients, strict=True)}
    return result


def main(rank: int) -> bool:
    """Whether the fault is gone."""
    torch.set_num_threads(1)
    if case.device == "cuda":
        torch.cuda.set_device(rank % torch.cuda.device_count())
        torch.backends.fp32_precision = "none"  # type: ignore[attr-defined]
        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = case.tf32
    if case.world_size > case.ranks:
        torch_xla.runtime.use_spmd()
    if case.timeout:
        faulthandler.dump_traceback_later(case.timeout, exit=True)
    torch.manual_seed(case.seed + case.rank_stride * rank)
    tensors = op_inputs(p)
    if case.ranks > 1 and case.state_paths and not case.is_another:
        torch.manual_seed(case.seed)
        tensors |= {name: t for name, t in op_inputs(p).items() if name not in case.fed}
    if case.clamp:
        tensors |= {name: within_range(tensors[name], case.clamp) for name in case.dtypes}
    tensors = {name: t.to(case.dtypes.get(name, t.dtype)) for name, t in tensors.items()}
    if case.is_another:
        run(another(rank), rank)
    if case.poisoned:
        tensors[case.poisoned] = variant.poisoned(tensors[case.poisoned])
    if case.random and case.kind == "broken_promise":
        torch.manual_seed(case.seed + 1 + case.rank_stride * rank)
    if case.follows_a_call:
        first = run(tensors, rank, varied=False)  # as the suite does, since a kernel may keep a plan made for it
    if case.random:
        torch.manual_seed(case.seed + 1 + case.rank_stride * rank)
        if case.device == "xla":
            torch_xla.manual_seed(case.seed + 1)
    result = run(tensors, rank)
    if case.reduces and case.bound:
        result.gradients |= {name: variant.own.get(name, first.gradients.get(name)) for name in variant.state}
    if case.kind == "own_check":
        return passes_own_check(tensors, rank, result)
    elif case.reduced:
        return reduction_is_right(rank, result)
    elif case.kind == "broken_promise":
        return are_the_same(first, result)
    elif case.bound:
        return values_are_right(tensors, rank, result)
    else:
        return facts_are_right(result)


def passes_own_check(tensors: Tensors, rank: int, result: SimpleNamespace) -> bool:
    def refuses(**replaced: Tensor) -> bool:
        try:
            run(tensors | replaced, rank)
        except Exception:
            return True
        return False

    def gather(value: object) -> list[object]:
        values = [value] * case.ranks
        if case.ranks > 1:
            torch.distributed.all_gather_object(values, value)
        return values

    trial = SimpleNamespace(profile=p, rank=rank, first=result, refuses=refuses, gather=gather)
    trial.run = lambda **replaced: run(tensors | replaced, rank)
    problems = op_checks(trial)
    print("got:", "; ".join(problems or ["nothing wrong"]), "\nexpected: nothing wrong")
    return not problems


def are_the_same(first: SimpleNamespace, result: SimpleNamespace) -> bool:
    one, other = ((each.gradients if case.of_gradient else each.outputs)[case.tensor] for each in (first, result))
    print(case.label, f"got {int((one != other).sum())}, expected 0")
    return torch.equal(one, other)


def reduction_is_right(rank: int, result: SimpleNamespace) -> bool:
    got, expected = variant.reduced(case.tensor), result.gradients[case.tensor].double() / case.ranks
    torch.distributed.all_reduce(expected)
    got = torch.zeros_like(expected) if got is None else got.cpu()
    return is_within_bound(rank, got, expected)


def values_are_right(tensors: Tensors, rank: int, result: SimpleNamespace) -> bool:
    if case.repeats_inputs:
        tensors = {name: variant.lay_out(name, t).contiguous() for name, t in tensors.items()}
    exact = {
        name: t.double().requires_grad_(name in case.differentiable) if t.is_floating_point() else t
        for name, t in tensors.items()
    }
    true = op_reference(p, **exact, **op_recover(p, result)) if case.random else op_reference(p, **exact)
    true = true if isinstance(true, dict) else {"output": true}
    if case.of_gradient:
        total: Any = sum((t * upstream(name, t, rank)).sum() for name, t in true.items() if name not in tensors)
        (expected,) = torch.autograd.grad(total, exact[case.tensor], materialize_grads=True)
        got = result.gradients.get(case.tensor, torch.zeros_like(expected))
    else:
        got, expected = result.outputs[case.tensor].double(), true[case.tensor].detach().double()
    return is_within_bound(rank, got, expected)


def is_within_bound(rank: int, got: Tensor, expected: Tensor) -> bool:
    if case.elements:
        got, expected = got.flatten()[slice(*case.elements)], expected.flatten()[slice(*case.elements)]
    else:
        got, expected = got.flatten(), expected.flatten()
    errors = (
        torch.where(got.isinf() & (got.sign() * expected >= case.overflows_at), 0, got - expected)
        if case.overflows_at
        else got - expected
    )
    worst, error = errors.abs().argmax(), errors.square().mean().sqrt().item()
    print(case.label, f"got {got[worst]:.7g}, expected {expected[worst]:.7g} at its worst")
    if case.bias:
        error = abs((errors * expected.sign() if case.bias == "outward" else errors).nan_to_num(0, 0, 0).mean().item())
        print(f"bias {error:.3g}; rounding allows", case.limit)
    else:
        print(f"root-mean-square error {error:.3g}; rounding allows", case.limit)
    return error <= case.limit or rank != case.rank if case.ranks > 1 else error <= case.limit


def facts_are_right(result: SimpleNamespace) -> bool:
    got: object
    if case.kind == "wrong_dtype":
        got = result.outputs[case.tensor].dtype
    elif case.kind == "dtypes_disagree":
        got = len({t.dtype for name, t in result.outputs.items() if name not in case.buffers})
    elif case.kind in ("wrong_shape", "not_floating"):
        got = (list(result.outputs[case.tensor].shape), result.outputs[case.tensor].is_floating_point())
    elif case.kind == "overwritten":
        got = int((result.after[case.tensor].detach().cpu() != result.before[case.tensor].cpu()).sum())
    elif case.kind == "swallowed":
        got = bool((result.gradients if case.of_gradient else result.outputs)[case.tensor].isfinite().all())
    elif case.kind == "silent_cast":
        got = next(
            (dtype for name, dtype in variant.cast_from if name == case.tensor and dtype not in case.allowed),
            case.allowed[0],
        )
    elif case.kind in ("missed_overflow", "skipped_step"):
        got = len(variant.steps)
    else:
        got = "a result"
    print(case.label, f"got {got}, expected one of", case.allowed)
    return got in case.allowed


def worker(rank: int, folder: str, fixed: Tensor) -> None:
    if case.has_group:
        os.environ.update(
            RANK=str(rank),
            LOCAL_RANK=str(rank),
            WORLD_SIZE=str(case.ranks),
            GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo",
        )
        torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=case.ranks)
    fixed[rank] = main(rank)
    if case.has_group:
        torch.distributed.barrier()
        torch.distributed.destroy_process_group()


def start() -> None:
    """Its body ends the script."""
    if case.spawns:
        fixed = torch.zeros(case.ranks).share_memory_()
        with tempfile.TemporaryDirectory() as folder:
            torch.multiprocessing.spawn(worker, (folder, fixed), nprocs=case.ranks)
        sys.exit(0 if fixed.all() else 1)
    else:
        sys.exit(0 if main(rank=0) else 1)
