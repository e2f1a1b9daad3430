"""The audit on models at their real size: python -m benchmarks.audit_models {faults,cost,search,memory,alarms} [RECIPE]

The weights of GPT-2, BERT and flan-T5 are downloaded from Hugging Face.
"""

import argparse
import multiprocessing
import resource
import time
from concurrent.futures import ProcessPoolExecutor
from statistics import median

import psutil
import torch

import conformance
from conformance.spec.precision import NAMED
from tests.outside_models import ARCHITECTURES, PLACES, architecture, bert, flan_t5, gpt2, plant


def built(factory, **changes):
    torch.manual_seed(0)
    return factory(real=True, **changes)


def faults(recipe):
    for factory, places in PLACES.items():
        for place, in_backward in zip([None, *places], [False, False, True, False], strict=True):
            model, args, kwargs, loss_fn = built(factory)
            if place:
                plant(model, place, in_backward)
            result = conformance.audit(model, args, kwargs, loss_fn=loss_fn, recipe=recipe, search=False)
            first, second = (f"{each.name} at {each.times_floor}×" for each in result.modules[:2])
            accused = [each.name for each in result.modules if each.accused]
            print(f"{factory.__name__}, fault in {place}: first {first}, then {second}; accused {accused}", flush=True)
            print(f"  {len(result.modules)} modules; {result.error}", *result.notes, flush=True)


def search(recipe):
    model, args, kwargs, _ = built(gpt2)
    print(conformance.audit(model, args, kwargs, recipe=recipe))


def measured(work, recipe, layers):
    """Seconds, and the process's peak memory beyond what it held before the model was loaded."""
    bert()  # loads the library
    before = psutil.Process().memory_info().rss
    model, args, kwargs, _ = built(bert, num_hidden_layers=layers)
    settings = NAMED[recipe]

    def step():
        with settings.autocasting("cpu"):
            loss = model(*args, **kwargs).loss
        loss.backward()
        model.zero_grad()

    def seconds():
        started = time.perf_counter()
        step() if work == "step" else conformance.audit(model, args, kwargs, recipe=recipe, search=False)
        return time.perf_counter() - started

    if work == "step":
        model.to(settings.weights.dtype)
    spent = median(seconds() for _ in range(5 if work == "step" else 1))
    return spent, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - before


def in_a_fresh_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def peak_of_search(recipe, budget):
    model, args, kwargs, _ = flan_t5()
    keep = conformance.audit(model, args, kwargs, recipe=recipe, budget=budget).keep_in_fp32
    return keep.runs if keep else 0, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def memory(recipe):
    """A smaller budget makes a longer search."""
    peaks = [in_a_fresh_process(peak_of_search, recipe, budget) for budget in (1.0, 0.01)]
    for runs, peak in peaks:
        print(f"{runs} runs of the search: {peak / 1e9:.2f} GB, or {peak / peaks[0][1]:.2f}× that without it")


def alarms(recipe):
    """Stock architectures with random weights. An accusation is explained by a known issue or a rounded tensor."""
    audits = accusing = unexplained = 0
    for kind in ARCHITECTURES:
        worst = []
        for seed in range(6):
            torch.manual_seed(seed)
            model, batch = architecture(kind)
            result = conformance.audit(model, (), batch, recipe=recipe, search=False, seed=seed)
            known = {cell.id for cell in result.cells if cell.known}
            accused = [each for each in result.modules if each.accused]
            false = [each for each in accused if not (each.rounded or known & set(each.cells))]
            audits, accusing, unexplained = audits + 1, accusing + bool(accused), unexplained + bool(false)
            worst.append(max(result.modules, key=lambda each: each.times_floor or 0))
            for each in (false or accused)[:1]:
                print(f"  seed {seed}: {each.name} at {each.times_floor}× in {each.tensor}", each.rounded or "")
        top = max(worst, key=lambda each: each.times_floor or 0)
        unjudged = sum(each.verdict == "not_judged" for each in result.modules)
        print(f"{kind}: at worst {top.times_floor}× in {top.name}; {unjudged} not judged", flush=True)
    print(f"{audits} audits: {accusing} accuse a module, and {unexplained} do so with no explanation")


def cost(recipe):
    for layers in (3, 6, 12, 24):
        (step, step_memory), (audit, memory) = (
            in_a_fresh_process(measured, work, recipe, layers) for work in ("step", "audit")
        )
        print(
            f"{layers} layers: the ranking takes {audit:.1f} s, or {audit / step:.1f} steps,",
            f"and {memory / 1e9:.2f} GB, or {memory / step_memory:.1f}× a step's",
            flush=True,
        )


if __name__ == "__main__":
    benchmarks = {each.__name__: each for each in (faults, cost, search, memory, alarms)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=list(benchmarks))
    parser.add_argument("recipe", nargs="?", default="autocast-bf16")
    arguments = parser.parse_args()
    benchmarks[arguments.what](arguments.recipe)
