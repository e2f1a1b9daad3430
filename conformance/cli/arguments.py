"""The command line's grammar."""

import argparse
import math
import re
from pathlib import Path
from typing import Any, NoReturn

import conformance
from conformance.errors import UsageError, suggestion, unknown

FILTERS = ("op", "kernel", "dtype", "autocast", "device", "world_size")
DEFAULT_OUT = Path("reports/latest")


class Parser(argparse.ArgumentParser):
    """Reports bad usage as one message, with the nearest valid flag or command."""

    def __init__(self, **options: Any) -> None:
        # An abbreviation that works today would break when a flag is added.
        super().__init__(allow_abbrev=False, **options)

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        parsed, extra = super().parse_known_args(args, namespace)
        if extra:
            hint = suggestion(extra[0].partition("=")[0], self._option_string_actions)
            self.error(f"unknown argument {extra[0]!r}{hint}")
        return parsed, extra

    def error(self, message: str) -> NoReturn:
        if choice := re.search(r"invalid choice: '(.*)' \(choose from (.*)\)", message):
            message = unknown("command", choice[1], re.findall(r"\w+", choice[2]))
        raise UsageError(f"{message} (see {self.prog} --help)")


def build_parser() -> Parser:
    parser = Parser(prog="conformance", description="Judge PyTorch kernels under mixed precision.")
    parser.add_argument("--version", action="version", version=f"amp-conformance {conformance.__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)

    run = commands.add_parser("run", help="run a matrix, and write its results and table")
    check = commands.add_parser("check", help="the same for one kernel, with no configuration")
    listing = commands.add_parser("list", help="show the cells of a matrix")
    report = commands.add_parser("report", help="draw one table from results files")

    check.add_argument("op_name", metavar="OP", help="a built-in op such as layer_norm, or a case module")
    check.add_argument("target", metavar="TARGET", help="file.py:name or package.module:name")
    check.add_argument("--supports", metavar="YAML", help="the kernel's limits, such as '{dtypes: [fp16, bf16]}'")
    report.add_argument("results", metavar="RESULTS", type=Path, nargs="+", help="results.json files, or their folders")
    for command in (run, listing):
        command.add_argument(
            "--matrix", metavar="FILE", type=Path, help="default: ./matrix.yaml, else the built-in one"
        )
    for command in (run, check, report):
        command.add_argument("--out", metavar="DIR", type=Path, default=DEFAULT_OUT, help="default: %(default)s")
    for command in (run, check, listing):
        filters = command.add_argument_group("filters", "Each may be repeated or comma-separated.")
        for axis in FILTERS:
            filters.add_argument("--" + axis.replace("_", "-"), action="append")
    for command in (run, check):
        command.add_argument(
            "-n", dest="workers", metavar="N", type=_workers, help="cells at once (default: one per core, up to 8)"
        )
        command.add_argument("--seed", type=int, default=0, help="seed of the inputs (default: 0)")
        command.add_argument(
            "--timeout", metavar="SECONDS", type=_seconds, help="a kernel's time in one cell (default: 300)"
        )
        command.add_argument(
            "--no-isolate", action="store_true", help="run one-rank cells in this process, for a debugger"
        )
        command.add_argument("--no-advice", action="store_true", help="try no workarounds and write no repro scripts")
    run.add_argument("--strict", action="store_true", help="exit 1 if one of your known issues is stale")
    return parser


def _workers(text: str) -> int | None:
    if text != "auto" and not text.isdecimal():
        raise argparse.ArgumentTypeError(f"expected a whole number or auto, got {text!r}")
    return None if text == "auto" else int(text)


def _seconds(text: str) -> float:
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"expected a positive number of seconds, got {text!r}")
