"""Random weights write no sentences and give no verdicts, so these do it for them."""

from checkengine_offline.data.examples import Answer
from checkengine_offline.model.runner import Written


def script(workshop, monkeypatch, reply):
    """`reply(row)` gives each reply's text, or its whole message."""

    async def write(_journal, row, messages, _max_tokens, tools=None, options=None):
        said = reply(row)
        message = {"role": "assistant"} | ({"content": said} if isinstance(said, str) else said)
        answer = Answer.from_transcript(workshop.runner.chat, [*messages, message], tools, options)
        return Written(answer, False, False)

    monkeypatch.setattr(workshop.runner, "write", write)


class Literal:
    """Picks the option that the reply quotes, and leans to A whatever it reads."""

    async def choose(self, _journal, _row, query):
        reply, options = query.text.rsplit("\n\n", 1)
        odds = [9 if option[3:] in reply else 1 for option in options.splitlines()]
        odds[0] *= 3
        return [share / sum(odds) for share in odds]
