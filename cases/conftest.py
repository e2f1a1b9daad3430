"""Makes `pytest cases/` run the default matrix."""

from pathlib import Path

import pytest

pytest_plugins = ["conformance.plugin"]


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config: pytest.Config) -> None:
    config.option.conformance_matrix = config.option.conformance_matrix or str(
        Path(__file__).parents[1] / "matrix.yaml"
    )
