"""A Chromium page with no network."""

import os
import shutil
from contextlib import contextmanager

import pytest

QUIET = [
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


@contextmanager
def chromium_page():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium:
        assert "CI" not in os.environ, "CI needs chromium on PATH"
        pytest.skip("chromium is not on PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=QUIET)
        yield browser.new_page(offline=True)
        browser.close()
