"""`checkengine serve` through HTTP, against llama.cpp built for this CPU, at two weight widths."""

import calendar
import inspect
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib.util import find_spec
from random import Random
from typing import NamedTuple

from benchmarks.endless import WITH_LOOKUP
from benchmarks.harness import LARGE, NotMeasured, Options, Row, race
from benchmarks.inputs import draws, length, passage
from benchmarks.probe import bundle_for
from benchmarks.serving import serve_in_subprocess
from checkengine_offline.data.builtin_rows import builtin_rows
from checkengine_probes.chat.render import Chat, Message
from checkengine_probes.model.checkpoint import find_checkpoint

_WIDTHS = {"bfloat16": "BF16", "int8": "Q8_0"}


class _Work(NamedTuple):
    name: str
    at_least: float
    ask: Callable[[Random], str]
    new_tokens: int = 1  # with one, it is the prompt's tokens that count
    clients: int = 1


def _story(rng: Random) -> str:
    return f"Write a long story that begins: {passage(rng, 8)}"


def _document(rng: Random) -> str:
    rows = [row for row in builtin_rows("edits", "family") if row["kind"] == "summary"]
    text = "\n\n".join(message["content"] for message in rng.choice(rows)["messages"])
    return f"({rng.random():.4f}) {text}"  # so that no round finds its prompt in the cache


def _code(rng: Random) -> str:
    methods = [inspect.getsource(f) for f in vars(calendar.HTMLCalendar).values() if callable(f)]
    source = rng.choice([method for method in methods if 400 < len(method) < 1200])
    return (
        f"Rename this method to run_{rng.randrange(1000)}. Reply with the code alone.\n\n{source}"
    )


_WORKS = (
    _Work("one stream of open-ended text", 1, _story, 48),
    _Work("one stream that summarises a document", 1.5, _document, 40),
    _Work("one stream that edits code", 1.5, _code, 80),
    _Work("16 clients", 2, lambda rng: passage(rng, length(rng, 24)), 24, 16),
    _Work("reading a prompt", 1.5, lambda rng: passage(rng, 350)),
)


def measure(options: Options) -> list[Row]:
    if not find_spec("llama_cpp"):
        raise NotMeasured("needs llama.cpp: make install-llama-cpp")
    return [row for dtype in _WIDTHS for row in _at_width(options, dtype)]


def _at_width(options: Options, dtype: str) -> Iterator[Row]:
    from benchmarks.on_llama_cpp import open_peer

    model = options.model_or(LARGE)
    chat = Chat(checkpoint := find_checkpoint(model), thinking=False)
    # Our prefix cache holds the template's opening, so the peer is spared it too.
    pairs = zip(*(chat.render(_turn(text)).ids for text in "ab"), strict=True)
    opening = [first == second for first, second in pairs].index(False)
    with (
        bundle_for(model) as bundle,
        open_peer(checkpoint, _WIDTHS[dtype]) as peer,
        serve_in_subprocess(
            bundle, f"--dtype={dtype}", env={WITH_LOOKUP: "1"}, module="benchmarks.endless"
        ) as served,
        ThreadPoolExecutor(16) as pool,
    ):

        def post(messages: list[Message], max_tokens: int) -> dict[str, int]:
            body = {"messages": messages, "max_tokens": max_tokens, "temperature": 0}
            response = served.client.post("/generate", json=body, timeout=600)
            return dict(response.raise_for_status().json()["usage"])

        def ours(work: _Work, number: int) -> int:
            usages = list(pool.map(post, *_round(options, work, number)))
            if work.new_tokens == 1:
                return sum(usage["prompt_tokens"] - opening for usage in usages)
            return sum(usage["completion_tokens"] for usage in usages)

        def theirs(work: _Work, number: int) -> int:
            chats, lengths = _round(options, work, number)
            prompts = [chat.render(messages).ids[opening:] for messages in chats]
            written = peer.generate(prompts, lengths)
            return sum(map(len, prompts)) if work.new_tokens == 1 else written

        for work in _WORKS:
            speed, peers = race([partial(ours, work), partial(theirs, work)], options.size(3, 1))
            name, against = f"{dtype}, {work.name}", f"llama.cpp, {_WIDTHS[dtype]}"
            yield Row(name, "tokens/s", speed, model, against, peers, at_least=work.at_least)


def _turn(text: str) -> list[Message]:
    return [{"role": "user", "content": text}]


def _round(options: Options, work: _Work, number: int) -> tuple[list[list[Message]], list[int]]:
    """The chats and their replies' lengths, which vary where there are several."""
    rng, typical = draws(options, number), min(work.new_tokens, options.size(999, 4))
    if not number:
        return [_turn("Hello")], [2]
    chats = [_turn(work.ask(rng)) for _ in range(work.clients)]
    return chats, [length(rng, typical) if work.clients > 1 else typical for _ in chats]
