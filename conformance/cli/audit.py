"""`conformance audit`."""

import traceback
from argparse import Namespace
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from rich.console import Console

from conformance.auditing.auditor import audit_step
from conformance.auditing.seeding import reseed
from conformance.auditing.step import BadModelError, Step, checked_step
from conformance.errors import UsageError
from conformance.loading import load_target
from conformance.matrix.load import target_source
from conformance.report.audit_text import as_text
from conformance.report.terminal import say
from conformance.results.files import require_writable


def execute(arguments: Namespace) -> int:
    source, out = target_source(arguments.target, Path.cwd(), "FACTORY"), arguments.out
    reseed([], arguments.seed)
    factory = load_target(source)
    if not callable(factory) or isinstance(factory, torch.nn.Module):
        raise UsageError(
            f"{source.target} must be a function that returns (model, args), not a {type(factory).__name__}"
        )
    require_writable(out)
    try:
        step = _step(factory, source.target)
        result = audit_step(step, arguments.recipe, arguments.budget, not arguments.no_search, arguments.seed)
    except BadModelError as error:
        raise UsageError(f"{source.target}: {error}") from None
    result.write(out)
    console = Console()
    for text, style in as_text(result):
        say(console, text, style)
    say(console, f"Wrote {out / 'audit.json'} and {out / 'audit.html'}")
    return 0 if result.ok else 1


def _step(factory: Any, target: str) -> Step:
    try:
        made = factory()
    except (Exception, SystemExit) as error:
        last = traceback.extract_tb(error.__traceback__)[1:][-1:]
        where = "".join(f" (at {frame.filename}:{frame.lineno})" for frame in last)
        raise UsageError(f"{target}() raised {type(error).__name__}: {error}{where}") from None
    if not isinstance(made, tuple | list) or not 2 <= len(made) <= 4:
        got = f"{len(made)} values" if isinstance(made, tuple | list) else f"a {type(made).__name__}"
        raise UsageError(f"{target}() must return (model, args), then optionally kwargs and loss_fn; it returned {got}")
    model, args, *rest = made
    if len(rest) == 1 and callable(rest[0]) and not isinstance(rest[0], Mapping):
        rest.insert(0, None)
    kwargs, loss_fn = [*rest, None, None][:2]
    return checked_step(model, args, kwargs, loss_fn)
