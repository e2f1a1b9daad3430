"""The entry point. Each command is imported only when it is called, which keeps --help quick."""

import importlib
import os
import sys
from collections.abc import Sequence

from conformance.cli.arguments import build_parser
from conformance.errors import UsageError

_MODULES = {"check": "run", "list": "listing"}


def main(argv: Sequence[str] | None = None) -> int:
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="replace")
    try:
        arguments = build_parser().parse_args(argv)
        module = importlib.import_module(f"conformance.cli.{_MODULES.get(arguments.command, arguments.command)}")
        status: int = module.execute(arguments)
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
