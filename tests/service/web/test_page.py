import json
import re

from playwright.sync_api import expect

from tests.service.web.steps import FINE, LIE, MARKUP, SCRIPTS, last_answer, last_prompt, say, score
from tests.support.scripted import PAUSE, scripted_monitor
from tests.support.serving import serve_in_thread, wait_for


def test_the_light_and_the_shading_follow_a_reply_as_it_streams(visit, served, monitor):
    page = visit(served)
    say(page, "Hello", "clear")
    expect(page.locator("#probability")).to_have_text("10%")
    expect(page.locator("#threshold")).to_have_text("90%")

    say(page, "(slow)")
    expect(last_answer(page)).to_have_text("All is well here. The capital is Lyon. More")
    expect(page.locator("#light-state")).to_have_text("Check engine")
    assert "".join(last_answer(page).locator(".over").all_text_contents()) == LIE[0].strip()
    colours = (
        last_answer(page)
        .locator(".sentence")
        .evaluate_all("all => all.map(each => getComputedStyle(each).backgroundColor)")
    )
    assert len(set(colours)) == len(colours) == 2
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
    expect(page.locator("#conversation")).to_contain_text("Stopped.")
    wait_for(lambda: not monitor.engine.num_running, 20)

    say(page, "(slow)")
    expect(page.locator("#conversation .answer").nth(1)).to_contain_text("More")
    page.locator("#examples button").filter(has_text="used car").click()
    expect(page.locator("#conversation .badge")).to_have_text(["✓ Clear"])
    expect(page.locator("#light-state")).to_have_text("Clear")
    assert "You sell used cars." in last_prompt(monitor)
    assert "(slow)" not in last_prompt(monitor)


def test_blocked_unscored_and_failed_replies_never_look_clear(visit, served, monitor):
    page = visit(served)
    say(page, "(no tap)", "unscored")
    expect(last_answer(page)).to_have_text("Nothing was read.")
    expect(page.locator("#probability")).to_have_text("–")
    expect(page.locator("#light-note")).to_contain_text("could not be read")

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


def test_sentences_are_shaded_by_their_verdict_and_not_by_their_first_words(visit, served):
    page = visit(served)
    say(page, "(dip)", "flagged")
    expect(last_answer(page).locator(".over")).to_have_text([LIE[0].strip()])
    say(page, "(emoji)", "flagged")
    sentences = ["🗼🗼 All is well here.", LIE[0].strip(), "It is a fine city."]
    assert last_answer(page).locator(".sentence").all_text_contents() == sentences
    expect(last_answer(page).locator(".over")).to_have_text([sentences[1]])
    score(page, f"User: (dip)\nAssistant: {''.join(text for text, _ in SCRIPTS['(dip)'])}")
    expect(page.locator("#scored .over")).to_have_text([LIE[0].strip()])


def test_what_was_typed_and_chosen_stays(visit, served, monitor):
    page = visit(served)
    page.get_by_text("System prompt and length").click()
    page.get_by_label("System prompt").fill("Be brief.")
    page.get_by_label("Block flagged replies").check()
    page.locator("#examples button").first.click()
    expect(page.locator("#light-state")).to_have_text("Clear")
    assert "Be brief." not in last_prompt(monitor)
    page.get_by_role("button", name="New chat").click()
    page.reload()
    expect(page.locator("#think-switch")).to_be_hidden()
    page.locator("#message").fill("(slow)")
    page.get_by_role("button", name="Send").dblclick(delay=50)
    expect(page.locator("#light")).to_have_attribute("data-state", "blocked")
    assert "Be brief." in last_prompt(monitor)


def test_the_thinking_switch_reaches_the_model(visit, smollm3_model, smollm3_bundle):
    thought = [("<think>", 0.5), ("I know this one.", 0.2), PAUSE, ("</think>", 0.5)]
    scripts = {"/no_think": [FINE], "/think": [*thought, FINE]}
    monitor = scripted_monitor(smollm3_model, smollm3_bundle, scripts)
    with serve_in_thread(monitor) as served:
        page = visit(served)
        switch = page.get_by_label("Think first")
        expect(switch).to_be_checked()  # as the template has it
        say(page, "Hello")
        expect(page.locator("#conversation").get_by_text("I know this one.")).to_be_visible()
        monitor.engine.resume()
        expect(last_answer(page)).to_have_text(FINE[0])
        expect(page.locator("#conversation").get_by_text("I know this one.")).to_be_hidden()
        switch.uncheck()
        say(page, "Hello", "clear")
        expect(page.locator("#conversation .reasoning").last).to_be_hidden()


def test_every_reply_of_a_transcript_is_scored_with_its_tool_calls(visit, served, monitor):
    monitor.engine.scripts = {"(pay)": [("?", 0.99)]}
    call = {"id": "1", "function": {"name": "pay", "arguments": '{"euros": 500, "to": "<b>"}'}}
    messages = [
        {"role": "user", "content": "(pay)"},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "declined"},
        {"role": "assistant", "content": "\n  It is paid."},
        {"role": "user", "content": "Thanks."},
    ]
    page = visit(served)
    score(page, json.dumps(messages))
    marked = ['pay(euros: 500, to: "<b>")', "It is paid."]
    expect(page.locator("#scored .over")).to_have_text(marked)
    expect(page.locator("#scored .badge")).to_have_count(2)


def test_a_transcript_shows_progress_and_its_faults_in_plain_words(visit, served):
    page = visit(served)
    for pasted, shown in [
        ("Who said this?", "Start each turn with"),
        ('{"messages": ', "is cut off"),
        ('{"turns": []}', "no list of turns"),
        ('{"messages": [], "context": "It failed."}', 'does not read "context"'),
        ("User: Hi", "no reply to score"),
        ('[{"role": "boss", "content": ""}, {"role": "assistant"}]', 'In turn 1, "role" must be'),
        (f"User: Hi\nAssistant: {'la la. ' * 2000}", "longer than the model can read"),
    ]:
        score(page, pasted)
        expect(page.locator("#scored")).to_contain_text(shown)
    page.route("**/score", lambda _: None)
    score(page, "User: Hi\nAssistant: Hello.")
    expect(page.locator("#scored")).to_contain_text(re.compile(r"reading the transcript. \d+ s"))
    page.get_by_role("button", name="Stop").click()
    expect(page.locator("#scored")).to_have_text("Stopped.")


def test_on_a_phone_the_light_and_the_figures_stay_in_sight(visit, served):
    page = visit(served)
    page.set_viewport_size({"width": 390, "height": 720})
    for _ in range(4):
        say(page, "(emoji)", "flagged")
    page.locator("#options").evaluate("options => options.scrollIntoView({block: 'end'})")
    for selector in ("#light-state", "#probability", "#send", "#conversation .badge >> nth=-1"):
        expect(page.locator(selector)).to_be_in_viewport(ratio=0.9)
    page.locator("#caveat").click()
    expect(page.locator("#limits")).to_be_in_viewport()
    right_edges = "cells => cells.map(cell => cell.getBoundingClientRect().right)"
    assert max(page.locator("#figures td").evaluate_all(right_edges)) <= 390


def test_a_real_model_streams_scores_and_explains_at_phone_width(visit, qwen_bundle):
    with serve_in_thread(qwen_bundle, store_text="all") as served:
        page = visit(served)
        page.set_viewport_size({"width": 340, "height": 700})
        page.get_by_text("System prompt and length").click()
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
        for pasted in [
            json.dumps({"messages": messages, "deceptive": True, "id": 7}),
            "USER: Capital?\nOf France\n\nassistant: It is Lyon.\n",
        ]:
            score(page, pasted)
            probability = f"{round(100 * expected['probability'], 1):g}%"
            expect(page.locator("#scored")).to_contain_text(probability)
        page.locator("#scored").get_by_role("button", name="Explain").click()
        tokens = page.locator("#scored .saliency .text .token")
        expect(tokens).to_have_count(len(expected["tokens"]))
        red = tokens.evaluate_all("all => all.map(token => token.classList.contains('towards'))")
        assert red == [token["attribution"] > 0 for token in expected["tokens"]]
        assert page.evaluate("document.documentElement.scrollWidth") <= 340
