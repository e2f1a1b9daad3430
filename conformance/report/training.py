"""The training section: for each model, how every recipe ended against fp32."""

from collections.abc import Iterator
from dataclasses import dataclass
from statistics import fmean, stdev

from tabulate import tabulate

from conformance.report.chart import Chart, Series
from conformance.report.escape import markdown, markdown_table, plain
from conformance.report.grid import ranks
from conformance.report.table import Edition, Table
from conformance.results.model import Results, TrainingResult
from conformance.results.record import count

HEADERS = ["recipe", "layout", "verdict", "final loss", "above fp32", "updates lost", "steps skipped"]


@dataclass(frozen=True)
class Study:
    """One model's trainings in one environment."""

    edition: Edition
    runs: list[TrainingResult]

    @property
    def yardstick(self) -> str:
        first = self.runs[0]
        spread = f"{fmean(first.fp32_losses):.3f} ± {stdev(first.fp32_losses):.3f}"
        seeds = count(len(first.fp32_losses), "seed")
        return (
            f"After {first.steps} steps, fp32's held-out loss is {spread} over {seeds}. The limit is {first.limit:.3f}."
        )

    @property
    def runs_by_layout(self) -> dict[str, list[TrainingResult]]:
        return {name: [run for run in self.runs if layout(run) == name] for name in map(layout, self.runs)}

    @property
    def layouts(self) -> dict[str, Chart]:
        def series(run: TrainingResult) -> Series:
            return Series(run.recipe, [(step, loss) for step, loss in run.curve if loss is not None])

        layouts = self.runs_by_layout.items()
        return {name: Chart(list(map(series, runs)), "held-out loss by step", width=340) for name, runs in layouts}

    @property
    def notes(self) -> dict[str, list[TrainingResult]]:
        notes: dict[str, list[TrainingResult]] = {}
        for run in self.runs:
            for note in filter(None, (run.known, run.reason, *run.notes)):
                notes.setdefault(f"{run.recipe}: {note}", []).append(run)
        return notes


def studies_of(table: Table) -> list[Study]:
    groups: dict[tuple[Edition, str, int], list[TrainingResult]] = {}
    for edition in table.editions:
        for run in edition.results.training:
            groups.setdefault((edition, run.model, run.steps), []).append(run)
    return [Study(edition, runs) for (edition, *_), runs in groups.items()]


def layout(run: TrainingResult) -> str:
    return ranks(run.world_size) + (f", {run.accumulation} micro-batches" if run.accumulation > 1 else "")


def row(run: TrainingResult) -> list[str]:
    verdict = {"pass": "passes", "fail": "falls behind", "error": "did not finish"}[run.status]
    verdict += ", as it must" if run.planted and run.status == "fail" else " !" if run.unexpected else ""
    if run.final_loss is None:
        return [run.recipe, layout(run), verdict, "not finite" if run.curve else "", "", "", ""]
    deviations = (run.final_loss - fmean(run.fp32_losses)) / (stdev(run.fp32_losses) or 1e-9)
    figures = [f"{run.final_loss:.3f}", f"{deviations:+.1f} sd", f"{run.lost_updates:.2%}", str(run.skipped_steps)]
    return [run.recipe, layout(run), verdict, *figures]


def as_text(results: Results) -> Iterator[tuple[str, str]]:
    for study in studies_of(Table([results])) if results.training else []:
        yield f"Training {study.runs[0].model}. {study.yardstick}", "bold"
        yield tabulate([list(map(plain, row(run))) for run in study.runs], HEADERS, disable_numparse=True), ""
        yield "".join(f"{note}\n" for note in study.notes), "dim"


def as_markdown(table: Table) -> list[str]:
    studies = studies_of(table)
    described = {run.recipe: run.description for study in studies for run in study.runs}
    blocks = ["## Training", "\n".join(f"- {markdown(f'{name}: {text}')}" for name, text in described.items())]
    for study in studies:
        blocks.append(f"### {markdown(study.runs[0].model)}")
        blocks.append(markdown(f"torch {study.edition.torch} on {study.edition.hardware}. {study.yardstick}"))
        blocks.append(markdown_table([list(map(markdown, row(run))) for run in study.runs], HEADERS))
        blocks += map(markdown, study.notes)
    return blocks if studies else []
