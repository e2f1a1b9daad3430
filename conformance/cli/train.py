"""`conformance train`."""

import sys
from argparse import Namespace

from conformance.errors import UsageError
from conformance.isolation.group import Site
from conformance.report import training as training_view
from conformance.report.page import write_page
from conformance.report.table import Table
from conformance.report.terminal import show_paragraphs
from conformance.results.folder import claimed, publish
from conformance.results.model import FORMAT, Results
from conformance.running.availability import Surveyor
from conformance.running.plan import DEFAULT_TIMEOUT
from conformance.training.plan import MODELS, TRAINING_RECIPES, trainings_to_judge, yardstick
from conformance.training.study import judge, train_all
from conformance.version import VERSION


def execute(arguments: Namespace) -> int:
    with claimed(out := arguments.out):
        results = _train(arguments)
        publish(results, out)
        write_page(Table([results]), out / "index.html")
    show_paragraphs(results, training_view.as_text(results), out)
    if broken := [each for each in results.training if each.status == "error"]:
        raise UsageError(f"{broken[0].model} in {broken[0].recipe} could not be judged: {broken[0].reason}")
    return int(any(each.unexpected for each in results.training))


def _train(arguments: Namespace) -> Results:
    launcher, steps, seed = arguments.launcher, arguments.steps, arguments.seed
    environment = Surveyor(launcher, DEFAULT_TIMEOUT).ask("environment", "describe_environment", [])
    models, recipes = (
        dict.fromkeys(arguments.model or MODELS),
        list(dict.fromkeys(arguments.recipe or TRAINING_RECIPES)),
    )
    judged = [training for model in models for training in trainings_to_judge(model, recipes, steps, seed)]
    every = list(dict.fromkeys([*(each for model in models for each in yardstick(model, steps, seed)), *judged]))
    outcomes = {}
    for training, outcome in train_all(every, Site(launcher.addresses, launcher.scratch)):
        outcomes[training] = outcome
        print(f"{len(outcomes)}/{len(every)} trained: {training.model} in {training.recipe}", file=sys.stderr)
    return Results(
        format=FORMAT,
        suite_version=VERSION,
        seed=seed,
        complete=True,
        environment=environment,
        training=[
            judge(each, outcomes[each], [outcomes[other] for other in yardstick(each.model, steps, seed)])
            for each in judged
        ],
        cells=[],
    )
