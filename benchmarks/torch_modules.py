"""Each module of torch.nn against a copy of itself, in fp32: python -m benchmarks.torch_modules [PATTERN] [--samples N]

The modules and their inputs are those of PyTorch's own tests.
"""

import argparse
import copy
import time
import warnings
from collections import Counter
from fnmatch import fnmatchcase

import torch

from conformance import verify
from conformance.torch_compat import tree_leaves


def module_infos():
    with torch.backends.__allow_nonbracketed_mutation():  # or the import would freeze the back ends' flags for good
        from torch.testing._internal.common_modules import module_db

    return {each.name: each for each in module_db}


def examples(info, count):
    """In training and in evaluation where they differ: a spread of the samples, the largest first."""
    for training in (True, False) if info.train_and_eval_differ else (True,):
        torch.manual_seed(0)
        made = info.module_inputs_func(info, device="cpu", dtype=torch.float32, requires_grad=True, training=training)
        samples = sorted((each for each in made if _elements(each)), key=_elements, reverse=True)
        for sample in samples[:: max(1, len(samples) // count)][:count]:
            module = (
                info.module_cls(*sample.constructor_input.args, **sample.constructor_input.kwargs)
                .float()
                .train(training)
            )
            args, kwargs = sample.forward_input.args, sample.forward_input.kwargs
            if info.is_lazy:
                module(*args, **kwargs)
            yield f"{'train' if training else 'eval'} {sample.desc}".strip(), module, args, kwargs


def _elements(sample):
    given = sample.forward_input and (sample.forward_input.args, sample.forward_input.kwargs)
    counts = [each.numel() for each in tree_leaves(given) if torch.is_tensor(each)]
    return sum(counts) * all(counts)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["*"])
    parser.add_argument("--samples", type=int, default=2)
    parser.add_argument("--no-stress", action="store_true")
    arguments, counts = parser.parse_args(), Counter()
    warnings.simplefilter("ignore")
    for name, info in module_infos().items():
        if any(fnmatchcase(name, each) for each in arguments.patterns):
            for label, module, args, kwargs in examples(info, arguments.samples):
                started = time.perf_counter()
                verdict = verify(copy.deepcopy(module), module, args, kwargs, stress=not arguments.no_stress)
                counts[outcome := "pass" if verdict.ok else "fail" if verdict.failures else "not judged"] += 1
                print(f"{name} ({label}): {outcome} in {time.perf_counter() - started:.0f} s", flush=True)
                for line in verdict.failures[:4] or str(verdict).splitlines()[1:] * (not verdict.ok):
                    print(f"    {line}", flush=True)
    print(dict(counts))


if __name__ == "__main__":
    main()
