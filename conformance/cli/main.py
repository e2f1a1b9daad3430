"""The entry point. Each command is imported only when it is called, which keeps --help quick."""

import contextlib
import gc
import importlib
import signal
import sys
import traceback
from argparse import Namespace
from collections.abc import Sequence

from conformance.cli.arguments import build_parser
from conformance.cli.streams import forgiving_streams
from conformance.errors import UsageError

_MODULES = {"list": "listing"}
_WITH_WORKERS = ("run", "check", "list", "bench", "train", "sweep")
_WRITING_RESULTS = ("run", "check", "bench", "train", "sweep")
_BRIEF = ("gate", "report")


def main(argv: Sequence[str] | None = None) -> int:
    with forgiving_streams():
        arguments = None
        try:
            status = _execute(arguments := build_parser().parse_args(argv))
            sys.stdout.flush()
            return status
        except KeyboardInterrupt:
            status, complaint = 130, "interrupted"
        except (UsageError, OSError) as error:  # the second for such as a full disk under the temporary folder
            status, complaint = 2, f"error: {error}"
        except (Exception, SystemExit) as error:  # Python would exit 1, which means that a kernel is wrong
            if arguments is None and isinstance(error, SystemExit):  # --help
                raise
            status, complaint = 2, f"error: it stopped before a verdict, on {error!r}\n{traceback.format_exc(-10)}"
        with contextlib.suppress(OSError):
            print(f"conformance: {complaint}", file=sys.stderr)
        return status


def _execute(arguments: Namespace) -> int:
    with contextlib.ExitStack() as stack:
        if arguments.command in _WITH_WORKERS:
            from conformance.running.launch import new_launcher

            signal.signal(signal.SIGTERM, signal.default_int_handler)  # how CI systems cancel a job
            arguments.launcher = stack.enter_context(contextlib.closing(new_launcher()))
            arguments.launcher.address()  # torch loads there while the command loads here
        if arguments.command in _WRITING_RESULTS:
            from conformance.isolation.cluster import supervises
            from conformance.results.folder import retire_results

            if supervises():
                retire_results(arguments.out)
        if arguments.command in _BRIEF:
            gc.disable()  # it would walk every cell of the results, many times
            stack.callback(gc.enable)
            stack.callback(gc.freeze)
        module = importlib.import_module(f"conformance.cli.{_MODULES.get(arguments.command, arguments.command)}")
        status: int = module.execute(arguments)
    return status
