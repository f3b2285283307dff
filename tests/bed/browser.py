"""The system's Chromium, headless."""

import contextlib
from collections.abc import Iterator
from typing import Any

from playwright.sync_api import expect, sync_playwright

from bed.cache import program

PATIENCE_MS = 120_000
PHONE = {"width": 390, "height": 700}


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


def overflow(tab: Any) -> int:
    """By how many pixels the page is wider than the screen."""
    return int(tab.evaluate("document.documentElement.scrollWidth - document.documentElement.clientWidth"))


def lines(element: Any) -> list[str]:
    """An element's text, split where the browser has wrapped it."""
    script = """(element) => {
        const [texts, lines] = [document.createTreeWalker(element, NodeFilter.SHOW_TEXT), new Map()];
        while (texts.nextNode()) {
            for (let at = 0; at < texts.currentNode.length; at++) {
                const range = new Range();
                range.setStart(texts.currentNode, at);
                range.setEnd(texts.currentNode, at + 1);
                const top = Math.round(range.getBoundingClientRect().top);
                lines.set(top, (lines.get(top) ?? "") + range.toString());
            }
        }
        return [...lines.values()];
    }"""
    return list(element.evaluate(script))


def tab_to(tab: Any, element: Any) -> None:
    """Presses the Tab key until the element has the focus."""
    for _ in range(200):
        tab.keyboard.press("Tab")
        if element.evaluate("(element) => element === document.activeElement"):
            return
    raise AssertionError(f"the Tab key does not reach {element}")
