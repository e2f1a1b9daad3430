"""The entry point. Each command is imported only when it is called, which keeps --help quick."""

import contextlib
import gc
import importlib
import os
import signal
import sys
from argparse import Namespace
from collections.abc import Sequence

from conformance.cli.arguments import build_parser
from conformance.errors import UsageError

_MODULES = {"check": "run", "list": "listing"}
_WITH_WORKERS = ("run", "check", "list", "bench", "train")
_BRIEF = ("gate", "report")


def main(argv: Sequence[str] | None = None) -> int:
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="replace")
    try:
        arguments = build_parser().parse_args(argv)
        status = _execute(arguments)
        sys.stdout.flush()
    except UsageError as error:
        print(f"conformance: error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("conformance: interrupted", file=sys.stderr)
        return 130
    except BrokenPipeError:  # such as `conformance list | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except OSError as error:  # such as a full disk under the temporary folder
        print(f"conformance: error: {error}", file=sys.stderr)
        return 2
    return status


def _execute(arguments: Namespace) -> int:
    with contextlib.ExitStack() as stack:
        if arguments.command in _WITH_WORKERS:
            from conformance.running.launch import new_launcher

            signal.signal(signal.SIGTERM, signal.default_int_handler)  # how CI systems cancel a job
            arguments.launcher = stack.enter_context(contextlib.closing(new_launcher()))
            arguments.launcher.address()  # torch loads there while the command loads here
        if arguments.command in _BRIEF:
            gc.disable()  # it would walk every cell of the results, many times
            stack.callback(gc.enable)
            stack.callback(gc.freeze)
        module = importlib.import_module(f"conformance.cli.{_MODULES.get(arguments.command, arguments.command)}")
        status: int = module.execute(arguments)
    return status
