"""The audit on models at their real size: python -m benchmarks.audit_models {faults,cost,search} [RECIPE]

GPT-2's and BERT's weights are downloaded from Hugging Face.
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
from tests.outside_models import PLACES, bert, gpt2, plant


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


def cost(recipe):
    def in_a_fresh_process(*arguments):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            return pool.submit(measured, *arguments).result()

    for layers in (3, 6, 12, 24):
        (step, step_memory), (audit, memory) = (in_a_fresh_process(work, recipe, layers) for work in ("step", "audit"))
        print(
            f"{layers} layers: the ranking takes {audit:.1f} s, or {audit / step:.1f} steps,",
            f"and {memory / 1e9:.2f} GB, or {memory / step_memory:.1f}× a step's",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["faults", "cost", "search"])
    parser.add_argument("recipe", nargs="?", default="autocast-bf16")
    arguments = parser.parse_args()
    {"faults": faults, "cost": cost, "search": search}[arguments.what](arguments.recipe)
