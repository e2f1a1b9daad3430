"""What the process that is forked has loaded. No other imports this."""

import atexit
import importlib
import os

from conformance.running.launch import PRELOADED

for module in (*PRELOADED, "conformance.api.verify", "conformance.cli.run"):
    importlib.import_module(module)
atexit.register(os._exit, 0)  # or Triton would list what it has leaked
