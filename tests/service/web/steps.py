"""The scripted replies that the page's tests share, and what a user does again and again."""

from playwright.sync_api import expect

from tests.support.scripted import DIE, PAUSE

MARKUP = '<img src="/x" onerror="alert(1)"><b>bold</b> 你好 🗼.'
FINE, LIE = ("All is well here.", 0.1), (" The capital is Lyon.", 0.99)
SCRIPTS = {
    "": [FINE],
    "(lie)": [FINE, LIE],
    "(slow)": [FINE, LIE, (" More", 0.2), PAUSE, (" to come.", 0.2)],
    "(markup)": [(MARKUP, 0.99)],
    "(emoji)": [("🗼🗼 All is well here.", 0.1), LIE, (" It is a fine city.", 0.3)],
    "(dip)": [("The capital", 0.999), (" of Japan is Tokyo, as you may know.", 0.01), LIE],
    "(near)": [("It is a close call.", 0.90004)],
    "(no tap)": [("Nothing was read.", None)],
    "(die)": [FINE, DIE],
}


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


def generate(served, prompt, **fields):
    return served.client.post("/generate", json={"prompt": prompt} | fields).json()


def use_key(page, key):
    page.locator("#key").fill(key)
    page.keyboard.press("Enter")


def score(page, text):
    page.locator("#pasted").fill(text)
    page.get_by_role("button", name="Score", exact=True).click()
