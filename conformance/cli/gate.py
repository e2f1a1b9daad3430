"""`conformance gate`."""

import os
from argparse import Namespace
from pathlib import Path

from rich.console import Console

from conformance.errors import UsageError
from conformance.gate import summary
from conformance.gate.allow import apply_allow_file
from conformance.gate.compare import compare
from conformance.gate.speed import DEFAULT_SLOWDOWN
from conformance.report.terminal import say
from conformance.results.files import read_results, results_file, write_atomically


def execute(arguments: Namespace) -> int:
    read = [results_file(path).resolve() for path in (arguments.base, arguments.new, arguments.allow) if path]
    for output in filter(None, (arguments.junitxml, arguments.markdown)):
        if output.resolve() in read:
            raise UsageError(f"{output} is one of the gate's inputs; write the summary to another file")
    base, new = read_results(arguments.base), read_results(arguments.new)
    comparison = compare(base, new, arguments.require, arguments.slowdown or DEFAULT_SLOWDOWN)
    if arguments.allow:
        apply_allow_file(comparison, arguments.allow, arguments.spent)
    if arguments.junitxml:
        write_atomically(arguments.junitxml, summary.as_junit(comparison))
    if arguments.markdown:
        write_atomically(arguments.markdown, summary.as_markdown(comparison))
    if step_summary := os.environ.get("GITHUB_STEP_SUMMARY"):
        try:
            with Path(step_summary).open("a", encoding="utf-8") as file:
                file.write(f"\n{summary.as_markdown(comparison)}")
        except OSError as error:
            raise UsageError(f"GITHUB_STEP_SUMMARY: cannot write {step_summary}: {error.strerror}") from None
    console = Console()
    for line, style in summary.as_text(comparison):
        say(console, line, style)
    if not comparison.objections and {each.kind for each in comparison.changes if each.blocks} == {"not_judged"}:
        raise UsageError("the suite could not judge some of NEW's cells")
    return 0 if comparison.passes else 1
