"""A worker on another machine: rank 0's handle on it, and the agent that forks it there."""

import contextlib
from dataclasses import replace
from pathlib import Path

from conformance.errors import RankLostError
from conformance.matrix.cell import Source
from conformance.workers.cluster import Agent, Meeting, Member
from conformance.workers.handle import WorkerHandle
from conformance.workers.launcher import Env, Launcher
from conformance.workers.messages import Ask, JudgeCell, Stage

_WATCH = 0.5  # seconds between looks at how much the workers have printed


class RemoteHandle:
    def __init__(self, agent: Agent, env: Env, name: str) -> None:
        self._agent, self._name = agent, name
        self.line, (self.output, self.stacks, self._cache) = agent.spawn(env, name)
        self.exit_line = self.line  # which ends when the worker does
        self.signboard: Path | None = None

    def send(self, message: object) -> None:
        if isinstance(message, JudgeCell):
            message = self._moved(message)
        elif isinstance(message, Ask):
            arguments = (self._moved(each) if isinstance(each, JudgeCell) else each for each in message.arguments)
            message = replace(message, arguments=tuple(arguments))
        with contextlib.suppress(OSError):
            self.line.send(message)

    def shown_stage(self) -> Stage | None:
        """It sends its stages."""
        return None

    def forget_output(self) -> None:
        self._agent.call("forget_output", self._name)

    def limit_output(self) -> None:
        """Its agent does."""

    def cause_of_death(self) -> str:
        return str(self._agent.call("cause_of_death", self._name))

    def dump_stack(self) -> None:
        self._agent.call("dump_stack", self._name)

    def last_words(self) -> str:
        return str(self._agent.call("last_words", self._name))

    def close(self) -> None:
        self.line.close()
        self._agent.tell("close", self._name)

    def _moved(self, job: JudgeCell) -> JudgeCell:
        """With that machine's folders."""

        def there(source: Source) -> Source:
            return replace(source, folder=self._agent.member.folder)

        kernel = replace(job.kernel, source=job.kernel.source and there(job.kernel.source))
        return replace(job, op=there(job.op), kernel=kernel, cache=self._cache)


def serve_as_agent(own: Member, launcher: Launcher) -> int:
    """Do what rank 0 asks, and return the run's exit status."""
    workers: dict[str, WorkerHandle] = {}
    try:
        meeting = Meeting()
        meeting.find_supervisor()
        control = meeting.connect()
        control.send(own)
        while True:
            while not control.poll(_WATCH):
                for worker in workers.values():
                    worker.limit_output()
            verb, subject, *rest = control.recv()
            if verb == "exit":
                return int(subject)
            if verb == "close":
                workers.pop(subject).close()
            elif verb == "prepare":
                control.send(launcher.address(subject))
            elif verb == "spawn":
                worker = WorkerHandle(launcher.address(subject), launcher.scratch / rest[0], meeting.connect())
                workers[rest[0]] = worker
                control.send((worker.output, worker.stacks, str(launcher.scratch / "references")))
            else:
                control.send(getattr(workers[subject], verb)())
    except (OSError, EOFError, RuntimeError):  # torch's store raises RuntimeError
        raise RankLostError("rank 0 has died or stopped answering") from None
