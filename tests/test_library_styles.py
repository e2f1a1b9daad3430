"""`python -m tests.library_styles` runs these at the full effort, on five seeds."""

import pytest

from .library_styles import KERNELS, verdict_on


@pytest.mark.parametrize("name", KERNELS)
def test_a_sound_kernel_is_not_accused(name):
    assert (verdict := verdict_on(name, effort=0.05)).ok, verdict
