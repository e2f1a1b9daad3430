"""A worker: one rank that judges cell after cell."""

import faulthandler
import os
import pickle
import resource
import signal
import socket
import sys
import traceback
from collections.abc import Callable, Mapping
from datetime import timedelta
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, TypeVar

import torch

from conformance.benchmarking.contest import Contest, GiveUpError
from conformance.devices import device_named
from conformance.devices.cpu import Device
from conformance.errors import UsageError
from conformance.judging import survey
from conformance.judging.describe import describe_failure
from conformance.judging.global_state import pin_global_state
from conformance.judging.judge import judge_cell
from conformance.judging.observation import DeviceLostError
from conformance.training.loop import train
from conformance.workers import memory, provenance
from conformance.workers.messages import (
    Ask,
    DeviceLost,
    Done,
    Gather,
    JudgeCell,
    Round,
    Stage,
    Start,
    StoreAddress,
    SuiteFault,
    WarmUp,
)
from conformance.workers.signboard import Signboard

Value = TypeVar("Value")
_QUESTIONS: dict[str, Callable[..., object]] = {
    "summarise_op": survey.summarise_op,
    "kernel_absence": survey.kernel_absence,
    "missing_packages": survey.missing_packages,
    "survey_device": survey.survey_device,
    "describe_environment": survey.describe_environment,
    "describe_failure": describe_failure,
    "installation": provenance.installation,
    "train": train,
}


class SupervisedLink:
    """Gathers go through the supervisor, which still works when a kernel has wrecked the process group."""

    def __init__(self, line: Connection, start: Start) -> None:
        self.line, self.world_size = line, start.seat.world_size if start.rendezvous else 1
        self._show: Callable[[Stage], None] = Signboard(Path(start.signboard)).show if start.signboard else line.send

    def enter(self, profile: str | None, activity: str | None, recipe: Mapping[str, Any] | None = None) -> None:
        self._show(Stage(profile, activity, recipe))

    def gather(self, value: Value, trouble: str | None) -> list[Value]:
        if self.world_size == 1:
            return [value]
        self.line.send(Gather(pickle.dumps(value), trouble))
        return [pickle.loads(payload) for payload in self.line.recv()]


def serve(line: Connection) -> None:
    start: Start = line.recv()
    link = SupervisedLink(line, start)
    device, folder = device_named(start.device, start.seat), Path.cwd()
    watcher = provenance.FileWatcher(Path(start.output).parent)
    contest = Contest(device, link)
    request: Start | Ask | JudgeCell | WarmUp | Round = start
    while True:
        done = Done()
        try:
            os.chdir(folder)
            pin_global_state()
            if isinstance(request, Start):
                _start(request, device)
            elif isinstance(request, Ask):
                done = Done(_QUESTIONS[request.question](*request.arguments))
            elif isinstance(request, WarmUp):
                done = Done(contest.warm_up(request))
            elif isinstance(request, Round):
                done = Done(contest.round(request))
            else:
                for report in judge_cell(request, device, link):
                    line.send(report)
                done = Done(files=watcher.files(), bloated=memory.is_bloated())
        except DeviceLostError as error:
            line.send(DeviceLost(*error.args))
        except GiveUpError as error:
            line.send(*error.args)
        except Exception as error:
            bad_input = isinstance(error, UsageError)
            line.send(SuiteFault(str(error) if bad_input else repr(error), traceback.format_exc(), bad_input))
        else:
            link.enter(None, None)
            line.send(done)
        request = line.recv()


def _start(start: Start, device: Device) -> None:
    flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND
    output, stacks = os.open(start.output, flags), os.open(start.stacks, flags)
    os.dup2(output, sys.stdout.fileno())
    os.dup2(output, sys.stderr.fileno())
    faulthandler.enable(stacks)
    faulthandler.register(signal.SIGUSR1, stacks)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a core file of torch is gigabytes, in the user's folder
    memory.volunteer_for_oom_killer()
    device.activate()
    if start.rendezvous is not None:
        _join_group(start.rendezvous, device)


def _join_group(rendezvous: str | StoreAddress, device: Device) -> None:
    seat, forever = device.seat, timedelta(days=1)  # the supervisor keeps the time
    store: Any
    if isinstance(rendezvous, str):
        store = torch.distributed.FileStore(rendezvous, seat.world_size)
    else:
        store = torch.distributed.PrefixStore(
            rendezvous.prefix, torch.distributed.TCPStore(rendezvous.host, rendezvous.port)
        )
    if isinstance(rendezvous, str) or rendezvous.loopback:
        loopback = next(name for _, name in socket.if_nameindex() if name in ("lo", "lo0"))
        os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
    os.environ.update(RANK=str(seat.rank), LOCAL_RANK=str(seat.local_rank), WORLD_SIZE=str(seat.world_size))
    torch.distributed.init_process_group(
        device.backend(), store=store, rank=seat.rank, world_size=seat.world_size, timeout=forever
    )
