"""A worker on another machine: rank 0's handle on it, and the agent that forks it there."""

import contextlib
from pathlib import Path

from conformance.errors import RankLostError
from conformance.isolation.cluster import Agent, Meeting, Member
from conformance.isolation.handle import WorkerHandle
from conformance.isolation.launcher import Env, Launcher
from conformance.isolation.messages import Stage
from conformance.results.failure import Failure

_WATCH = 0.5  # seconds between looks at how much the workers have printed


class RemoteHandle:
    def __init__(self, agent: Agent, env: Env, name: str) -> None:
        self._agent, self._name = agent, name
        self.line, (self.output, self.stacks) = agent.spawn(env, name)
        self.exit_line = self.line  # which ends when the worker does
        self.signboard: Path | None = None

    def send(self, message: object) -> None:
        with contextlib.suppress(OSError):
            self.line.send(message)

    def shown_stage(self) -> Stage | None:
        """It sends its stages."""
        return None

    def forget_output(self) -> None:
        self._agent.call("forget_output", self._name)

    def limit_output(self) -> None:
        """Its agent does."""

    def cause_of_death(self) -> Failure:
        failure: Failure = self._agent.call("cause_of_death", self._name)
        return failure

    def dump_stack(self) -> None:
        self._agent.call("dump_stack", self._name)

    def last_words(self) -> str:
        return str(self._agent.call("last_words", self._name))

    def close(self) -> None:
        self.line.close()
        self._agent.tell("close", self._name)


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
                control.send((worker.output, worker.stacks))
            else:
                control.send(getattr(workers[subject], verb)())
    except (OSError, EOFError, RuntimeError):  # torch's store raises RuntimeError
        raise RankLostError("rank 0 has died or stopped answering") from None
