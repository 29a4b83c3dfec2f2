"""Debian's Chromium against the real service. Most replies are scripted, to fix their scores."""

from dataclasses import replace

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.service.web.steps import SCRIPTS
from tests.support.outside import QUIET_CHROMIUM, program
from tests.support.scripted import scripted_monitor
from tests.support.serving import serve_in_thread

expect.set_options(timeout=20_000)


# Not for the whole session: Playwright keeps an event loop running on this thread.
@pytest.fixture(scope="module")
def browser():
    executable = program("chromium")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=executable, args=QUIET_CHROMIUM)
        yield browser
        browser.close()


@pytest.fixture
def visit(browser):
    """Opens a page, and fails the test on a script error, a policy breach or an outside request."""
    context, faults = browser.new_context(timezone_id="Asia/Tokyo", locale="en-GB"), []

    def visit(served, path="/"):
        page = context.new_page()
        page.on("pageerror", lambda error: faults.append(error.message))
        page.on("console", lambda m: "Content Security Policy" in m.text and faults.append(m.text))
        page.on("request", lambda r: r.url.startswith(served.url) or faults.append(r.url))
        page.goto(served.url + path)
        return page

    yield visit
    context.close()
    assert not faults


@pytest.fixture(scope="module")
def base_monitor(qwen_model, qwen_bundle):
    return scripted_monitor(qwen_model, qwen_bundle, SCRIPTS)


@pytest.fixture
def monitor(base_monitor):
    engine = type(base_monitor.engine)(base_monitor.chat, base_monitor.bundle, SCRIPTS)
    return replace(base_monitor, engine=engine)


@pytest.fixture
def served(monitor):
    with serve_in_thread(monitor, store_text="all") as served:
        yield served
