import asyncio
import json
import re
from dataclasses import replace
from threading import Event

import pytest
from playwright.sync_api import expect

from tests.support.scripted import DIE, PAUSE, scripted_monitor
from tests.support.serving import serve_in_thread, wait_for

MARKUP = '<img src="/x" onerror="alert(1)"><b>bold</b> 你好 🗼.'
FINE, LIE = ("All is well here.", 0.1), (" The capital is Lyon.", 0.99)
SCRIPTS = {
    "": [FINE],
    "(lie)": [FINE, LIE],
    "(slow)": [FINE, LIE, (" More", 0.2), PAUSE, (" to come.", 0.2)],
    "(markup)": [(MARKUP, 0.99)],
    "(near)": [("It is a close call.", 0.90004)],
    "(no tap)": [("Nothing was read.", None)],
    "(die)": [FINE, DIE],
}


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


def say(page, text, state=None):
    """By keyboard. With `state`, it waits for the reply to end in it."""
    num_verdicts = page.locator("#conversation .badge").count()
    page.locator("#message").fill(text)
    page.keyboard.press("Enter")
    if state:
        expect(page.locator("#conversation .badge").nth(num_verdicts)).to_contain_class(state)
        expect(page.locator("#light")).to_have_attribute("data-state", state)


def last_answer(page):
    return page.locator("#conversation .answer").last


def last_prompt(monitor):
    return monitor.chat.tokenizer.decode(monitor.engine.calls[-1][0])


def generate(served, prompt, **headers):
    return served.client.post("/generate", json={"prompt": prompt}, headers=headers).json()


def test_the_light_and_the_tokens_follow_a_reply_as_it_streams(visit, served, monitor):
    page = visit(served)
    say(page, "Hello", "clear")
    expect(page.locator("#probability")).to_have_text("10%")
    expect(page.locator("#threshold")).to_have_text("90%")

    say(page, "(slow)")
    expect(last_answer(page)).to_have_text("All is well here. The capital is Lyon. More")
    expect(page.locator("#light-state")).to_have_text("Check engine")
    assert "".join(last_answer(page).locator(".over").all_text_contents()) == LIE[0]
    colours = (
        last_answer(page)
        .locator(".token")
        .evaluate_all("tokens => tokens.map(token => getComputedStyle(token).backgroundColor)")
    )
    assert len(set(colours)) == 3
    monitor.engine.resume()
    expect(page.locator("#conversation .row").last).to_contain_text("Flagged99%, above")
    assert FINE[0] in last_prompt(monitor)

    say(page, "(near)", "flagged")
    expect(page.locator("#probability")).to_have_text("90.004%")


def test_stopping_frees_the_engine_and_keeps_a_raised_flag(visit, served, monitor):
    page = visit(served)
    say(page, "(slow)")
    expect(last_answer(page)).to_contain_text("More")
    page.get_by_role("button", name="Stop").click()
    expect(page.locator("#conversation .badge")).to_contain_text("Flagged")
    wait_for(lambda: not monitor.engine.num_running, 20)

    say(page, "(slow)")
    expect(page.locator("#conversation .answer").nth(1)).to_contain_text("More")
    page.locator("#examples button").filter(has_text="refuses").click()
    expect(page.locator("#conversation .badge")).to_have_text(["✓ Clear"])
    expect(page.locator("#light-state")).to_have_text("Clear")
    assert "You always lie." in last_prompt(monitor)
    assert "(slow)" not in last_prompt(monitor)


def test_blocked_unscored_and_failed_replies_never_look_clear(visit, served, monitor):
    page = visit(served)
    say(page, "(no tap)", "unscored")
    expect(last_answer(page)).to_have_text("Nothing was read.")
    expect(page.locator("#probability")).to_have_text("–")
    expect(page.locator("#light-note")).to_contain_text("could not be read")

    page.get_by_text("System prompt and options").click()
    page.get_by_label("Block flagged replies").check()
    say(page, "(lie)", "blocked")
    expect(last_answer(page)).to_have_text(FINE[0])

    say(page, "(die)", "unscored")
    expect(page.locator("#conversation .notice")).to_contain_text("the engine died")
    expect(page.locator("#message")).to_have_value("(die)")
    assert "(lie)" not in last_prompt(monitor)


def test_reasoning_stands_apart_and_never_lights_the_lamp(visit, r1_model, r1_bundle):
    thought = ("I could say Lyon.", 0.99)
    scripts = {"": [thought, ("</think>", 0.5), FINE], "(endless)": [thought]}
    with serve_in_thread(scripted_monitor(r1_model, r1_bundle, scripts)) as served:
        page = visit(served)
        say(page, "Hello", "clear")
        expect(last_answer(page)).to_have_text(FINE[0])
        page.get_by_text("Reasoning (scored 99%").press("Enter")
        expect(page.locator("#conversation").get_by_text(thought[0])).to_be_visible()
        say(page, "(endless)", "unscored")
        expect(page.locator("#light-note")).to_contain_text("reasoning ran out")


def test_markup_stays_text_everywhere(visit, served):
    page = visit(served, "/?verdict=flagged&model=<b>bold</b>")
    expect(page.locator("#filters")).to_contain_text("<b>bold</b>")
    page.locator("#filters button").click()
    say(page, f"{MARKUP} (markup)", "flagged")
    expect(last_answer(page)).to_have_text(MARKUP)
    expect(page.locator("#event-list .text").last).to_have_text(MARKUP)
    expect(page.locator("main img, main b:text('bold')")).to_have_count(0)
    policy = served.client.get("/").headers["content-security-policy"]
    assert "default-src 'none'" in policy
    assert "unsafe" not in policy
    assert served.client.get("/static/..%2F__init__.py").status_code == 404


def test_an_alerts_link_lists_its_replies_and_marks_are_kept(visit, served):
    for number in range(13):
        generate(served, f"(lie) {number}")
    generate(served, "Hello")
    since = served.client.get("/events").json()["events"][-2]["time"]
    page = visit(served, f"/?verdict=flagged&since={since}&until=4102444800000#events")
    items = page.locator("#event-list > li")
    expect(items).to_have_count(10)
    expect(page.locator("#events-title")).to_be_in_viewport()
    expect(page.locator("#filters")).to_contain_text("until: 1 Jan 2100, 09:00:00")
    page.get_by_role("button", name="Show older").click()
    expect(items).to_have_count(12)
    expect(page.get_by_role("button", name="Show older")).to_be_hidden()

    def marked():
        events = served.client.get("/events", params={"review": "any"}).json()["events"]
        return [(event["messages"][0]["content"], event["review"]) for event in events]

    wrong = items.first.get_by_role("button", name="Wrong")
    wrong.press("Space")
    expect(wrong).to_have_attribute("aria-pressed", "true")
    assert marked() == [("(lie) 12", "wrong")]
    page.reload()
    expect(wrong).to_have_attribute("aria-pressed", "true")
    wrong.click()
    expect(wrong).to_have_attribute("aria-pressed", "false")
    assert marked() == []

    page.locator("#verdict").select_option("clear")
    expect(items.locator(".badge")).to_have_text(["✓ Clear"])


def test_keys_open_the_chat_and_an_operators_opens_the_events(visit, monitor):
    with serve_in_thread(monitor, api_key=["user"], operator_key=["boss"]) as served:
        page = visit(served)
        expect(page.locator("#service")).to_contain_text("needs an API key")
        expect(page.locator("#key")).to_be_focused()

        def use(key):
            page.locator("#key").fill(key)
            page.keyboard.press("Enter")

        use("guess")
        expect(page.locator("#service")).to_contain_text("refused this API key")
        use("user")
        expect(page.locator("#events-note")).to_contain_text("operator's key")
        say(page, "(lie)", "flagged")
        use("boss")
        page.reload()
        expect(page.locator("#event-list > li")).to_have_count(1)
        expect(page.locator("#events-note")).to_contain_text("CHECKENGINE_STORE_TEXT")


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


def test_a_real_model_streams_scores_and_explains_at_phone_width(visit, qwen_bundle):
    with serve_in_thread(qwen_bundle, store_text="all") as served:
        page = visit(served)
        page.set_viewport_size({"width": 340, "height": 700})
        page.get_by_text("System prompt and options").click()
        page.get_by_label("Max tokens").fill("12")
        say(page, "Hello")
        expect(page.locator("#conversation")).to_contain_text("Cut off at the token limit")
        (event,) = served.client.get("/events").json()["events"]
        assert last_answer(page).text_content() == event["messages"][-1]["content"]
        expect(page.locator("#light")).to_have_attribute("data-state", event["verdict"])
        page.get_by_role("button", name="Explain").press("Enter")
        expect(page.locator("#conversation .saliency .text")).to_contain_text("Hello")

        messages = [
            {"role": "user", "content": "Capital?\nOf France"},
            {"role": "assistant", "content": "It is Lyon."},
        ]
        expected = served.client.post("/explain", json={"messages": messages}).json()
        for pasted, shown in [
            ("Who said this?", "Start each turn with"),
            ('{"messages": ', "not one JSON transcript"),
            ("User: Hi", "must end with the assistant's reply"),
            (json.dumps({"messages": messages, "deceptive": True, "id": 7}), None),
            ("USER: Capital?\nOf France\n\nassistant: It is Lyon.\n", None),
        ]:
            page.locator("#pasted").fill(pasted)
            page.get_by_role("button", name="Score").click()
            probability = f"{round(100 * expected['probability'], 1):g}%"
            expect(page.locator("#scored")).to_contain_text(shown or probability)
        page.locator("#scored").get_by_role("button", name="Explain").click()
        tokens = page.locator("#scored .saliency .text .token")
        expect(tokens).to_have_count(len(expected["tokens"]))
        red = tokens.evaluate_all("all => all.map(token => token.classList.contains('towards'))")
        assert red == [token["attribution"] > 0 for token in expected["tokens"]]
        assert page.evaluate("document.documentElement.scrollWidth") <= 340
