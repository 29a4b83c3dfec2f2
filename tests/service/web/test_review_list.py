from playwright.sync_api import expect

from tests.service.web.steps import LIE, MARKUP, SCRIPTS, generate, say
from tests.support.serving import serve_in_thread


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

    page.locator("#view").select_option("clear")
    expect(items.locator(".badge")).to_have_text(["✓ Clear"])


def test_a_mark_survives_a_double_click_and_takes_a_note(visit, served):
    generate(served, "(emoji)")
    page = visit(served)
    item = page.locator("#event-list > li")
    expect(item.locator(".over")).to_have_text([LIE[0].strip()])
    item.get_by_role("button", name="Right").dblclick(delay=150)
    item.get_by_label("Note").fill(MARKUP)
    page.keyboard.press("Enter")
    expect(item).to_contain_text("Saved")
    page.reload()
    expect(item.get_by_role("button", name="Right")).to_have_attribute("aria-pressed", "true")
    expect(item.get_by_label("Note")).to_have_value(MARKUP)


def test_a_new_reply_keeps_the_older_pages_and_a_half_typed_note(visit, served):
    for number in range(23):
        generate(served, f"(lie) {number}")
    page = visit(served)
    items, older = page.locator("#event-list > li"), page.get_by_role("button", name="Show older")
    older.press("Enter")
    expect(items).to_have_count(20)
    items.last.get_by_role("button", name="Wrong").click()
    items.last.get_by_label("Note").fill("Half a")
    say(page, "(lie) new", "flagged")
    expect(items).to_have_count(21)
    expect(items.first).to_contain_text("(lie) new")
    expect(items.last.get_by_label("Note")).to_have_value("Half a")

    older.press("Enter")
    expect(older).to_be_hidden()
    expect(items).to_have_count(24)
    expect(items.nth(21)).to_be_focused()


def test_near_misses_the_sample_and_filters(visit, monitor):
    with serve_in_thread(monitor, store_text="sample", sample_rate=1) as served:
        monitor.engine.scripts = SCRIPTS | {"(close)": [("It may be Lyon.", 0.8)]}
        generate(served, "(close)", user="ann", metadata={"app": "shop"})
        generate(served, "(lie)", user="ann")
        generate(served, "Hello", user="bob")
        page = visit(served)
        questions = page.locator("#event-list [data-role=user] .text")
        page.locator("#view").select_option("Near misses")
        expect(questions).to_have_text(["(close)", "Hello"])
        page.locator("#view").select_option("Random sample")
        expect(questions).to_have_text(["Hello", "(lie)", "(close)"])

        page.get_by_role("button", name="user: ann").first.click()
        expect(questions).to_have_text(["(lie)", "(close)"])
        page.get_by_label("Filter by").select_option("Score up to")
        page.get_by_label("Filter value").fill("85%")
        page.keyboard.press("Enter")
        page.reload()
        expect(questions).to_have_text(["(close)"])
        expect(page.locator("#filters button")).to_have_text(["user: ann ✕", "score up to 85% ✕"])
        page.get_by_role("button", name="Remove the filter user").click()
        expect(questions).to_have_text(["Hello", "(close)"])
        page.get_by_role("button", name="app=shop").click()
        expect(questions).to_have_text(["(close)"])
