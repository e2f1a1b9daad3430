import contextlib
import os

import pytest
import torch

from conformance.running.launch import new_launcher

from .support import Lab, Project

# Without these, an installed torch_xla may look for a TPU on the network.
os.environ.update(PJRT_DEVICE="CPU", TPU_SKIP_MDS_QUERY="1")


@pytest.fixture(scope="session")
def lab():
    with contextlib.closing(new_launcher()) as launcher:
        launcher.address()  # before a test changes the working folder
        yield Lab(launcher)


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


@pytest.fixture
def seeded():
    torch.manual_seed(0)
