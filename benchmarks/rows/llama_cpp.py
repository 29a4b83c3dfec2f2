"""`checkengine serve` through HTTP, against llama.cpp built for this CPU, at two weight widths."""

import calendar
import inspect
from collections.abc import Callable, Iterator, Sequence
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


class _Round(NamedTuple):
    chats: list[list[Message]]
    prompts: list[Sequence[int]]
    lengths: list[int]  # of the replies, which vary where there are several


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

        def ours(work: _Work, rounds: list[_Round], number: int) -> int:
            usages = list(pool.map(served.usage_of, rounds[number].chats, rounds[number].lengths))
            if work.new_tokens == 1:
                return sum(usage["prompt_tokens"] - opening for usage in usages)
            return sum(usage["completion_tokens"] for usage in usages)

        def theirs(work: _Work, rounds: list[_Round], number: int) -> int:
            prompts = [ids[opening:] for ids in rounds[number].prompts]
            written = peer.generate(prompts, rounds[number].lengths)
            return sum(map(len, prompts)) if work.new_tokens == 1 else written

        count = options.size(3, 1)
        for work in _WORKS:
            rounds = [_round(options, chat, work, number) for number in range(count + 1)]
            speed, peers = race([partial(side, work, rounds) for side in (ours, theirs)], count)
            name, against = f"{dtype}, {work.name}", f"llama.cpp, {_WIDTHS[dtype]}"
            yield Row(name, "tokens/s", speed, model, against, peers, at_least=work.at_least)


def _turn(text: str) -> list[Message]:
    return [{"role": "user", "content": text}]


def _round(options: Options, chat: Chat, work: _Work, number: int) -> _Round:
    rng, typical = draws(options, number), min(work.new_tokens, options.size(999, 4))
    chats = [_turn(work.ask(rng)) for _ in range(work.clients)]
    lengths = [length(rng, typical) if work.clients > 1 else typical for _ in chats]
    if not number:
        chats, lengths = [_turn("Hello")], [2]
    return _Round(chats, [chat.render(messages).ids for messages in chats], lengths)
