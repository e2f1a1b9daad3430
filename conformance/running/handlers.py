"""A worker's part of a run: joining its group, checking a cell, and advising on a failure."""

import contextlib
import functools
import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any, ClassVar

import torch

from conformance import memory
from conformance.checking.autocast import changes_nothing
from conformance.checking.engine import check_profiles, symptoms_of
from conformance.checking.observation import DeviceLostError
from conformance.checking.raised import raised
from conformance.checking.remedies import Symptoms
from conformance.checking.search.searching import profiles_named
from conformance.checking.sharding import on_loopback
from conformance.checking.task import Task
from conformance.checking.verdict import ProfileReport
from conformance.devices import device_named
from conformance.devices.base import Device
from conformance.errors import UsageError
from conformance.isolation.messages import Mishap, MishapError, StoreAddress
from conformance.isolation.worker import Worker
from conformance.loading import load_kernel, load_op, load_op_for
from conformance.oracle.cache import Cache
from conformance.oracle.place import Place
from conformance.repro.assemble import repro_script, rerun_script
from conformance.repro.excerpt import NotLiftableError
from conformance.results.failure import Failure
from conformance.results.model import CellResult
from conformance.running.jobs import CellJob
from conformance.running.watcher import Watcher
from conformance.spec.profiles import profile_at
from conformance.torch_state import allow_tf32, pin

# Bytes in each worker. The ranks of a group mostly find that their results have been judged already.
_CACHE_ALONE, _CACHE_IN_A_GROUP = min(2**28, memory.total() // 64), 2**25


@dataclass(frozen=True)
class Rank:
    """What a worker keeps between requests."""

    current: ClassVar["Rank"]
    device: Device
    watcher: Watcher
    cache: Cache


def join(kind: str) -> None:
    worker = Worker.current
    (folder := worker.scratch / "references").mkdir(exist_ok=True)
    cache = Cache(folder, memory=_CACHE_IN_A_GROUP if worker.world_size > 1 else _CACHE_ALONE)
    Rank.current = Rank(device := device_named(kind, worker.start.seat), Watcher(worker.scratch), cache)
    pin()
    device.activate()
    if worker.start.rendezvous is not None:
        _join_process_group(worker.start.rendezvous, device)
        _try_a_collective(device)


def check_cell(job: CellJob) -> Iterator[ProfileReport | dict[str, str]]:
    """A report for each profile, and then what they rest on."""
    worker, job = Worker.current, on_this_machine(job)
    pin()
    op = load_op(job.op)
    worker.enter("import")
    kernel = load_kernel(job.kernel, op)
    Rank.current.cache.others_follow = job.others_follow
    task = replace(task_of(job), oracle=functools.partial(Rank.current.cache.expected, op_name=job.cell.op))
    try:
        for report in check_profiles(kernel, task, Rank.current.device, worker):
            worker.spent |= report.raised  # after an exception, a device or a process group may be in any state
            yield report
    except DeviceLostError as error:
        raise MishapError(Mishap("crash", error.failure)) from None
    for source in filter(None, (job.op, job.kernel)):
        Rank.current.watcher.note_packages_around(source)
    yield Rank.current.watcher.answers()


def ignores_autocast(job: CellJob) -> bool:
    pin()
    task = task_of(job := on_this_machine(job))
    return changes_nothing(load_kernel(job.kernel, task.op), task, Rank.current.device)


def advise(job: CellJob, result: CellResult, timeout: float) -> tuple[Symptoms, str] | None:
    """What the search for a workaround needs to know, and the repro script. It does not call the kernel."""
    if Rank.current.device.rank:
        return None
    pin()
    task = task_of(job)
    found = profiles_named(task.config.after(result).found, task, job.cell.device, Place())
    task = replace(task, op=replace(task.op, profiles=[*task.op.profiles, *found]))
    kernel = load_kernel(job.kernel, task.op)
    try:
        script = repro_script(result, kernel, task, job.op, job.kernel, dict(job.env), timeout)
    except NotLiftableError:
        target = job.kernel.target if job.kernel else str(task.op.stock)
        script = rerun_script(result, job.op, [target, *job.flags, f"--timeout={timeout:g}"], dict(job.env))
    return symptoms_of(kernel, task, job.cell.device, result), script


def task_of(job: CellJob) -> Task:
    op, stock = load_op_for(job.op, job.kernel, job.cell.device), None
    asked_for, config = [profile_at(op, dict(sizes)) for sizes in job.sizes], job.config
    if job.quick:
        everyday = [*config.limits.profiles_of(op)[:1], *filter(op.is_everyday, op.profiles), *asked_for]
        config = replace(config, only_profiles=tuple(each.name for each in everyday), reruns_once=True)
    op = replace(op, profiles=[*op.profiles, *asked_for])
    if job.kernel and op.stock:
        with contextlib.suppress(UsageError):  # its package may be absent
            stock = load_kernel(None, op)
    task = Task(op, config, stock=stock if op.plain is None else op.plain, world_size=job.group.processes)
    return replace(task, surround=allow_tf32) if config.precision.products == "tf32" else task


def on_this_machine(job: CellJob) -> CellJob:
    if (folder := Worker.current.start.folder) is None:
        return job
    return replace(job, op=replace(job.op, folder=folder), kernel=job.kernel and replace(job.kernel, folder=folder))


def _join_process_group(rendezvous: str | StoreAddress, device: Device) -> None:
    seat, forever = device.seat, timedelta(days=1)  # the supervisor keeps the time
    store: Any
    if isinstance(rendezvous, str):
        store = torch.distributed.FileStore(rendezvous, seat.world_size)
    else:
        shared = torch.distributed.TCPStore(rendezvous.host, rendezvous.port)
        store = torch.distributed.PrefixStore(rendezvous.prefix, shared)
    if isinstance(rendezvous, str) or rendezvous.loopback:
        os.environ.update(on_loopback())
    os.environ.update(RANK=str(seat.rank), LOCAL_RANK=str(seat.local_rank), WORLD_SIZE=str(seat.world_size))
    torch.distributed.init_process_group(
        device.backend(), store=store, rank=seat.rank, world_size=seat.world_size, timeout=forever
    )


def _try_a_collective(device: Device) -> None:
    """NCCL connects only at the first one, which must not be a kernel's."""
    Worker.current.enter(activity := f"the first all_reduce over {device.backend()}")
    try:
        torch.distributed.all_reduce(total := torch.ones(1, device=device.activate()))
        if total.item() != device.seat.world_size:
            raise RuntimeError(f"{device.seat.world_size} ones add up to {total.item():g}")
    except Exception as error:
        raise MishapError(Mishap("fail", Failure(remark=f"{activity} raised {raised(error)}"))) from None
