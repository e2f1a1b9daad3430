"""The stand-in device stays in the process that has made it, so its tests get one of their own."""

import subprocess
import sys

import pytest
import torch

from .support import ROOT


@pytest.mark.skipif(
    not (torch.cuda.is_available() or hasattr(torch._C, "_acc")), reason="this torch has no devices in pure Python"
)
def test_the_oracle_works_on_the_kernels_device():
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "tests/on_a_device.py"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout
