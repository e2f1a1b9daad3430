"""A worker: one rank that serves request after request."""

import faulthandler
import os
import pickle
import pkgutil
import resource
import signal
import sys
import traceback
from collections.abc import Callable, Generator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, ClassVar, TypeVar

from conformance import memory
from conformance.errors import UsageError
from conformance.isolation.messages import Done, Gather, Item, Mishap, MishapError, Request, Stage, Start
from conformance.isolation.signboard import Signboard
from conformance.results.failure import Failure

Value = TypeVar("Value")


class Worker:
    """This process, as a handler sees it."""

    current: ClassVar["Worker"]

    def __init__(self, line: Connection, start: Start) -> None:
        self.start, self.world_size = start, start.seat.world_size if start.rendezvous else 1
        self.scratch = Path(start.output).parent
        self.spent = False  # a handler sets this to have the worker replaced
        self._line = line
        self._show: Callable[[Stage], None] = Signboard(Path(start.signboard)).show if start.signboard else line.send

    def enter(self, activity: str | None, **blame: Any) -> None:
        self._show(Stage(activity, blame))

    def gather(self, value: Value, breakdown: Failure | None = None) -> list[Value]:
        """Through the supervisor, which still works when a kernel has wrecked the process group."""
        if self.world_size == 1:
            return [value]
        self._line.send(Gather(pickle.dumps(value), breakdown))
        return [pickle.loads(payload) for payload in self._line.recv()]

    def answer(self, request: Request) -> Done | Mishap:
        try:
            answer = pkgutil.resolve_name(request.handler)(*request.arguments)
            if isinstance(answer, Generator):
                for value in answer:
                    self._line.send(Item(value))
                answer = None
        except MishapError as error:
            mishap: Mishap = error.args[0]
            return mishap
        except Exception as error:
            bad_input = isinstance(error, UsageError)
            failure = Failure(remark=str(error) if bad_input else repr(error), detail=traceback.format_exc())
            return Mishap("error", failure, bad_input)
        self.enter(None)
        return Done(answer, self.spent or memory.is_bloated())


def serve(line: Connection) -> None:
    start, folder = line.recv(), Path.cwd()
    flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND
    output, stacks = os.open(start.output, flags), os.open(start.stacks, flags)
    os.dup2(output, sys.stdout.fileno())
    os.dup2(output, sys.stderr.fileno())
    faulthandler.enable(stacks)
    faulthandler.register(signal.SIGUSR1, stacks)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a core file of torch is gigabytes, in the user's folder
    memory.volunteer_for_oom_killer()
    Worker.current = Worker(line, start)
    while True:
        request = line.recv()
        os.chdir(folder)
        line.send(Worker.current.answer(request))
