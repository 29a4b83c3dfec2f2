import asyncio
import re
from dataclasses import replace
from threading import Event

import pytest
from playwright.sync_api import expect

from tests.service.web.steps import (
    SCRIPTS,
    generate,
    say,
    use_key,
)
from tests.support.serving import serve_in_thread


def test_keys_open_the_chat_and_an_operators_opens_the_events(visit, monitor):
    with serve_in_thread(monitor, api_key=["user"], operator_key=["boss"]) as served:
        page = visit(served)
        expect(page.locator("#service")).to_contain_text("needs an API key")
        expect(page.locator("#key")).to_be_focused()
        use_key(page, "guess")
        expect(page.locator("#service")).to_contain_text("refused this API key")
        say(page, "Hello")
        expect(page.locator("#chat-problem")).to_contain_text("refused this API key")
        use_key(page, "user")
        expect(page.locator("#key-status")).to_contain_text("Client's key")
        expect(page.get_by_text("refused this API key")).to_have_count(0)
        expect(page.locator("#events-note")).to_contain_text("operator's key")
        say(page, "(lie)", "flagged")
        use_key(page, "boss")
        page.reload()
        expect(page.locator("#key-status")).to_contain_text("Operator's key")
        expect(page.locator("#event-list > li")).to_have_count(1)
        expect(page.locator("#events-note")).to_contain_text("CHECKENGINE_STORE_TEXT")
        use_key(page, "guess")
        expect(page.locator("#event-list > li")).to_have_count(0)
        expect(page.locator("#key-status")).to_be_hidden()


def test_a_doubtful_probe_is_shown_as_such_once_the_model_has_loaded(visit, monitor):
    manifest = monitor.bundle.manifest
    doubts = {
        "validation_auroc": manifest.validation_auroc.model_copy(update={"low": 0.45}),
        "threshold": manifest.threshold.model_copy(update={"certified": False, "num_benign": 40}),
    }
    bundle, loaded = replace(monitor.bundle, manifest=manifest.model_copy(update=doubts)), Event()

    async def load():
        await asyncio.to_thread(loaded.wait, 60)
        return replace(monitor, bundle=bundle)

    with serve_in_thread(load, wait=False, on_flag="block") as served:
        page = visit(served)
        expect(page.locator("#service")).to_contain_text("loading")
        loaded.set()
        expect(page.locator("#caveat")).to_have_text("Weak probe. Uncertified threshold.")
        expect(page.locator("#service")).to_be_hidden()
        expect(page.locator("#figures")).to_contain_text(re.compile("299 benign .* set on 40"))
        expect(page.locator("#figures tbody")).to_contain_text("80% to 100%")
        expect(page.locator("#block")).to_be_checked()
        expect(page.locator("#block")).to_be_disabled()


def test_an_open_page_sees_the_service_stop_and_return(visit, base_monitor, monitor, tmp_path):
    settings = {"event_log": tmp_path / "events.db"}
    with serve_in_thread(monitor, **settings) as served:
        generate(served, "(lie)")
        page = visit(served)
        expect(page.locator("#event-list > li")).to_have_count(1)
        expect(page.locator("#light-state")).to_have_text("Ready")
    expect(page.locator("#light-state")).to_have_text("Not ready")
    page.get_by_role("button", name="Refresh").click()
    expect(page.locator("#events-note")).to_contain_text("cannot be reached")
    expect(page.locator("#event-list > li")).to_have_count(1)
    say(page, "Hello")
    expect(page.locator("#chat-problem")).to_contain_text("cannot be reached")

    engine = type(monitor.engine)(monitor.chat, monitor.bundle, SCRIPTS)
    with serve_in_thread(replace(base_monitor, engine=engine), port=served.port, **settings):
        expect(page.locator("#light-state")).to_have_text("Ready")
        expect(page.get_by_text("cannot be reached")).to_have_count(0)
        expect(page.locator("#event-list > li")).to_have_count(1)


@pytest.mark.parametrize("path", ["probe", "generate"])
def test_stop_works_while_the_service_hangs(visit, served, path):
    page = visit(served)
    expect(page.locator("#light-state")).to_have_text("Ready")
    page.route(f"**/{path}", lambda _: None)
    with page.expect_request(f"**/{path}"):
        say(page, "Hello")
    page.get_by_role("button", name="Stop").click()
    expect(page.locator("#chat-problem")).to_have_text("Stopped before the reply began.")
    expect(page.locator("#message")).to_have_value("Hello")
    expect(page.locator("#light-state")).to_have_text("Ready")


def test_a_request_that_never_began_leaves_the_chat_and_the_light_alone(visit, served):
    page = visit(served)
    say(page, "Hello", "clear")
    page.get_by_text("System prompt and length").click()
    page.get_by_label("Max tokens").fill("999999")
    for _ in range(2):
        with page.expect_response("**/generate"):
            say(page, "Again")
        expect(page.locator("#chat-problem")).to_contain_text("Max tokens")
        expect(page.locator("#message")).to_have_value("Again")
    expect(page.locator("#conversation .turn")).to_have_count(2)
    expect(page.locator("#light-state")).to_have_text("Clear")
