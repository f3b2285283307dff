"""The system's Chromium, headless."""

import contextlib
from collections.abc import Iterator
from typing import Any

from playwright.sync_api import expect, sync_playwright

from bed.cache import program

PATIENCE_MS = 120_000


@contextlib.contextmanager
def page(password: str | None = None) -> Iterator[Any]:
    """`password` is what the user types if the browser asks for one."""
    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as driver:
        path = program("chromium", "chromium")
        browser = driver.chromium.launch(executable_path=path, args=["--disable-gpu", "--disable-quic"])
        try:
            screen: dict[str, Any] = {"viewport": {"width": 1240, "height": 600}, "device_scale_factor": 1.5}
            typed: Any = password and {"username": "anyone", "password": password}
            tab = browser.new_page(**screen, http_credentials=typed)
            tab.set_default_timeout(PATIENCE_MS)
            yield tab
        finally:
            browser.close()
