import contextlib
import os

import pytest

from conformance.workers.launcher import Launcher

from .support import Lab, Project

# Without these, an installed torch_xla may look for a TPU on the network.
os.environ.update(PJRT_DEVICE="CPU", TPU_SKIP_MDS_QUERY="1")


@pytest.fixture(scope="session")
def lab():
    with contextlib.closing(Launcher()) as launcher:
        launcher.address()  # before a test changes the working folder
        yield Lab(launcher)


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)
