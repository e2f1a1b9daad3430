"""Each module of torch.nn against a copy of itself, in fp32: python -m benchmarks.torch_modules [PATTERN] [--samples N]

The modules and their inputs are those of PyTorch's own tests.
"""

import argparse
import copy
import functools
import time
import warnings
from collections import Counter
from fnmatch import fnmatchcase

import torch

from conformance import verify
from conformance.torch_compat import tree_leaves, tree_map_only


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
        usable = [found for each in samples if (found := _usable(info, each, training))]
        assert usable, f"{info.name} has no sample with a result"
        yield from usable[:: max(1, len(usable) // count)][:count]


def _usable(info, sample, training):
    """Some samples have a negative probability, or give only zeros. Those are tried again with positive inputs."""
    built, given = sample.constructor_input, (sample.forward_input.args, sample.forward_input.kwargs)
    module = info.module_cls(*built.args, **built.kwargs).float().train(training)
    for args, kwargs in (given, tree_map_only(torch.Tensor, _positive, given)):
        results = [each for each in tree_leaves(module(*args, **kwargs)) if torch.is_tensor(each)]
        if not any(each.isnan().any() for each in results) and any(each.any() for each in results):
            return f"{'train' if training else 'eval'} {sample.desc}".strip(), module, args, kwargs
    return None


def _positive(tensor):
    return tensor.detach().abs().requires_grad_(tensor.requires_grad) if tensor.is_floating_point() else tensor


def _moved(device, tensor):
    return tensor.detach().to(device).requires_grad_(tensor.requires_grad)


def _elements(sample):
    given = sample.forward_input and (sample.forward_input.args, sample.forward_input.kwargs)
    counts = [each.numel() for each in tree_leaves(given) if torch.is_tensor(each)]
    return sum(counts) * all(counts)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["*"])
    parser.add_argument("--samples", type=int, default=2)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--no-stress", action="store_true")
    arguments, counts = parser.parse_args(), Counter()
    warnings.simplefilter("ignore")
    for name, info in module_infos().items():
        if any(fnmatchcase(name, each) for each in arguments.patterns):
            for label, module, args, kwargs in examples(info, arguments.samples):
                module.to(arguments.device)
                args, kwargs = tree_map_only(torch.Tensor, functools.partial(_moved, arguments.device), (args, kwargs))
                started = time.perf_counter()
                verdict = verify(copy.deepcopy(module), module, args, kwargs, stress=not arguments.no_stress)
                counts[outcome := "pass" if verdict.ok else "fail" if verdict.failures else "not judged"] += 1
                print(f"{name} ({label}): {outcome} in {time.perf_counter() - started:.0f} s", flush=True)
                for line in verdict.failures[:4] or str(verdict).splitlines()[1:] * (not verdict.ok):
                    print(f"    {line}", flush=True)
    print(dict(counts))


if __name__ == "__main__":
    main()
