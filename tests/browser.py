"""Headless Chromium, for the tests and the benchmark of the page."""

import contextlib
import os
import shutil

from playwright.sync_api import sync_playwright

CHROMIUM = os.environ.get("CHROMIUM") or next(
    filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None
)


def load(page, address):
    """The page unpacks its parts after it has loaded."""
    page.goto(address)
    page.evaluate("started")
    return page


@contextlib.contextmanager
def chromium():
    quiet = ["--disable-quic", "--disable-background-networking", "--disable-component-update", "--disable-sync"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=quiet)
