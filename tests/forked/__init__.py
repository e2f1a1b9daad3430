"""Running Python as a command, in a fork of a process that has loaded torch. A new interpreter would take seconds."""

import functools
import multiprocessing
import os
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

from conformance.isolation import launcher

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload([f"{__name__}.preloaded"])


def run_forked(arguments, folder, env):
    """`arguments` are the interpreter's: `-m` and a module, or a script, and then those of that.

    A script's ranks are forked too.
    """
    with tempfile.TemporaryDirectory() as scratch:
        outputs = [Path(scratch, name) for name in ("stdout", "stderr")]
        process = _CONTEXT.Process(target=_interpret, args=(arguments, folder, env, outputs))
        process.start()
        process.join()
        return subprocess.CompletedProcess(arguments, process.exitcode, *(each.read_text() for each in outputs))


def _interpret(arguments, folder, env, outputs):
    for number, path in enumerate(outputs, 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT), number)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(env)
    sys.path.insert(0, str(folder))
    sys.dont_write_bytecode = "PYTHONDONTWRITEBYTECODE" in env
    launcher.Launcher._start = _forking(launcher.Launcher._start)
    if arguments[0] == "-m":
        sys.argv = arguments[1:]
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv, torch = arguments, sys.modules["torch"]
        torch.multiprocessing.spawn = functools.partial(torch.multiprocessing.start_processes, start_method="fork")
        runpy.run_path(arguments[0], run_name="__main__")


def _forking(start):
    """The command's server is forked too, unless torch is to load in another environment."""

    def forked(self, address, env):
        popen = subprocess.Popen
        subprocess.Popen = popen if env else functools.partial(_without_exec, popen)
        try:
            return start(self, address, env)
        finally:
            subprocess.Popen = popen

    return forked


def _without_exec(popen, command, *, env, pass_fds, **options):
    def serve():
        subprocess.Popen, (listener,) = popen, pass_fds
        os.closerange(3, listener)
        os.closerange(listener + 1, os.sysconf("SC_OPEN_MAX"))  # Popen takes that for the exec
        os.environ.update(env)
        code, *sys.argv[1:] = command[command.index("-c") + 1 :]
        exec(code)

    return popen(command, preexec_fn=serve, pass_fds=pass_fds, **options)
