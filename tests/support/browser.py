"""Debian's Chromium, driven by Playwright."""

from contextlib import contextmanager

from playwright.sync_api import sync_playwright

from .programs import require

QUIET = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


@contextmanager
def chromium():
    program = require("chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=QUIET)


def rows(page, label):
    return page.get_by_role("listbox", name=label).get_by_role("option")


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def details(page):
    return page.get_by_role("complementary")


def report(page):
    """What the page says about the latest action."""
    return page.locator(".reports")
