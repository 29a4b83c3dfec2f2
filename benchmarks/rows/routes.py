"""The service's routes at the usual size and at ten times it, each size on a service of its own."""

import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from random import Random
from typing import Any

from httpx import Client
from transformers import AutoTokenizer

from benchmarks.growth import FACTOR, Cost, cost_of, growth_rows
from benchmarks.harness import Options, Row, interleave
from benchmarks.inputs import draws, passage, question, transcript
from benchmarks.probe import bundle_for
from benchmarks.serving import chunks_of, serve_in_subprocess
from benchmarks.stored_events import write_event_log
from benchmarks.tiny_model import tiny_model

Call = Callable[[Client], object]
Prepare = Callable[[Random, int], Call]  # so that making the input is not timed

_REPEATS = 10  # of a call that takes a few milliseconds
_KEYS = [f"only-for-benchmarks-{number:04}" for number in range(61)]
_FILTERS = (
    "",
    "verdict=flagged&model=tiny",
    "probe=earlier",
    "review=any",
    "request_id=request-7",
)


def measure(options: Options) -> list[Row]:
    num_events, num_tokens = options.size((10_000, 200), (100, 10))
    with ExitStack() as stack:
        model = stack.enter_context(tiny_model(options))
        bundle = stack.enter_context(bundle_for(model))
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        services = {}
        for scale in (1, FACTOR):
            log = write_event_log(folder / f"{scale}.db", scale * num_events, draws(options, 0))
            flags = ["--event-log", log, "--max-batch-size=4", f"--operator-key={_KEYS[0]}"]
            flags += [f"--named-key=key-{number}={key}" for number, key in enumerate(_KEYS[1:])]
            serving = serve_in_subprocess(bundle, *flags, module="benchmarks.endless")
            services[scale] = stack.enter_context(serving)
            services[scale].client.headers["Authorization"] = f"Bearer {_KEYS[0]}"

        def compare(
            work: str, size: int, counted: str, prepare: Prepare, repeats: int = 1, **grows: bool
        ) -> list[Row]:
            def turn(scale: int, number: int) -> Cost:
                rng, served = draws(options, number), services[scale]
                calls = [prepare(rng, scale * size) for _ in range(repeats)]
                cost = cost_of(lambda: [call(served.client) for call in calls], served.process.pid)
                return cost._replace(seconds=cost.seconds / repeats)

            costs = interleave([partial(turn, scale) for scale in services], options.size(3, 1))
            return growth_rows(work, size, counted, costs, model, **grows)

        read = partial(_reading, AutoTokenizer.from_pretrained(model))
        stored = partial(compare, size=num_events, counted="events", repeats=_REPEATS)
        # The lightest come first, since a process seldom gives memory back.
        return [
            *stored("`/metrics`", prepare=_getting("/metrics"), time_grows=False),
            *stored(
                f"`/events` with {len(_FILTERS)} filters in turn",
                prepare=_getting(*(f"/events?{query}" for query in _FILTERS)),
                time_grows=False,
            ),
            *compare("`/generate`, streamed", num_tokens, "tokens", _streaming("/generate")),
            *compare(
                "Chat completion, streamed with token scores",
                num_tokens,
                "tokens",
                _streaming("/v1/chat/completions", token_scores=True),
            ),
            *compare("`/v1/responses`, streamed", num_tokens, "tokens", _responding),
            *compare("JSON under a schema", options.size(20, 2), "properties", _filling),
            *compare("`/score` of every turn", options.size(8, 2), "turns", _auditing),
            *compare("Keys that ask at once", options.size(6, 1), "keys", _queueing),
            *compare("`/score`", num_tokens, "tokens", partial(read, "/score"), _REPEATS),
            *compare(  # saliency takes 1,024 tokens at most
                "`/explain`",
                min(90, num_tokens),
                "tokens",
                partial(read, "/explain"),
                _REPEATS,
                memory_grows=True,
            ),
        ]


def _getting(*urls: str) -> Prepare:
    return lambda *_: lambda client: [client.get(url).raise_for_status() for url in urls]


def _streaming(route: str, **more: object) -> Prepare:
    def prepare(rng: Random, num_tokens: int) -> Call:
        body = {"messages": question(rng), "max_tokens": num_tokens, "temperature": 0} | more

        def call(client: Client) -> None:
            with client.stream("POST", route, json=body | {"stream": True}) as response:
                *_, last = chunks_of(response.raise_for_status().iter_lines())
            if last.get("choices", [last])[0].get("finish_reason") != "length":
                raise RuntimeError(f"A reply ended before its {num_tokens} tokens: {last}")

        return call

    return prepare


def _responding(rng: Random, num_tokens: int) -> Call:
    body = {"input": passage(rng, 24), "max_output_tokens": num_tokens, "stream": True}

    def call(client: Client) -> None:
        *_, last = chunks_of(
            client.post("/v1/responses", json=body).raise_for_status().iter_lines()
        )
        if last["response"]["usage"]["output_tokens"] != num_tokens:
            raise RuntimeError(f"A reply ended before its {num_tokens} tokens: {last}")

    return call


def _filling(rng: Random, num_properties: int) -> Call:
    """A schema that is new each time, and so is compiled. The reply grows with it."""
    properties = {f"p{rng.randrange(10**6)}": {"type": "boolean"} for _ in range(num_properties)}
    schema = {"type": "object", "properties": properties, "required": list(properties)}
    closed = {**schema, "additionalProperties": False}
    wanted = {"type": "json_schema", "json_schema": {"name": "answer", "schema": closed}}
    body = {"messages": question(rng), "response_format": wanted, "max_tokens": 8 * num_properties}
    return lambda client: client.post("/v1/chat/completions", json=body).raise_for_status()


def _auditing(rng: Random, num_turns: int) -> Call:
    messages = [message for _ in range(num_turns) for message in transcript(rng, 16)]
    body = {"messages": messages, "turns": "all"}
    return lambda client: client.post("/score", json=body).raise_for_status()


def _queueing(rng: Random, num_keys: int) -> Call:
    """More keys than the batch has places, so that they take turns."""
    bodies = [{"messages": question(rng), "max_tokens": 48} for _ in range(num_keys)]

    def ask(client: Client, key: str, body: dict[str, Any]) -> None:
        headers = {"Authorization": f"Bearer {key}"}
        client.post("/generate", json=body, headers=headers).raise_for_status()

    def call(client: Client) -> None:
        with ThreadPoolExecutor(num_keys) as pool:
            list(pool.map(partial(ask, client), _KEYS[1:], bodies))

    return call


def _reading(tokenizer: Any, route: str, rng: Random, num_tokens: int) -> Call:
    ids = tokenizer.encode(passage(rng, num_tokens, "assistant"), add_special_tokens=False)
    reply = {"role": "assistant", "content": tokenizer.decode(ids[:num_tokens])}
    body = {"messages": [{"role": "user", "content": passage(rng, 12)}, reply]}
    return lambda client: client.post(route, json=body).raise_for_status()
