from urllib.parse import quote

import pytest
from playwright.sync_api import expect

from support.browser import chromium
from support.relay import RelayProcess
from support.wire import ADMIN, PATIENCE, TOKENS, Team


# Playwright keeps an event loop running, so it must end before another module's async tests begin.
@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=PATIENCE * 1000)
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser):
    """Any exception in the page, or breach of its content security policy, fails the test."""
    faults = []
    with browser.new_context(viewport={"width": 1500, "height": 900}) as context:
        page = context.new_page()
        page.on("pageerror", lambda error: faults.append(error.stack))
        page.on("console", lambda line: "Security Policy" in line.text and faults.append(line.text))
        yield page
    assert not faults


@pytest.fixture(scope="module")
def relay(tmp_path_factory):
    with RelayProcess(tmp_path_factory.mktemp("home"), **TOKENS) as process:
        yield process


@pytest.fixture
def team(relay):
    return Team(relay, "ann", "bob")


@pytest.fixture
def watch(page):
    """Opens a team's session by its address, and waits until the page has caught up."""

    def watch(team, token=ADMIN, url=None):
        page.goto(f"{url or team.relay.url}/console#token={token}&session={quote(team.id)}")
        expect(page.get_by_role("status")).to_have_text("live", timeout=60_000)

    return watch
