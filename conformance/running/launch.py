"""Starting the suite's workers. The command imports this first, so that torch loads there while it loads itself."""

from conformance.isolation.launcher import Launcher

# DistributedDataParallel would import torch._dynamo in each worker, at two seconds a time.
PRELOADED = ("conformance.running.handlers", "conformance.running.survey", "torch._dynamo")


def new_launcher() -> Launcher:
    return Launcher(PRELOADED)
