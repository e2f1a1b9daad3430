"""The pytest plugin, under the name that `-p` and `pytest_plugins` know it by."""

from amp_conformance_plugin import pytest_addoption, pytest_configure

__all__ = ["pytest_addoption", "pytest_configure"]
