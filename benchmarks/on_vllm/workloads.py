"""The requests of a round, which are all sent at once, and how their replies are counted."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from benchmarks.harness import Options, interleave
from benchmarks.inputs import draws, length, passage, question
from checkengine_probes.chat.render import Chat

STREAMS = {1: 50, 16: 30}  # and the rounds of each: many and short, to average out slow spells
NEW_TOKENS = 64
SYSTEM_TOKENS = 1500
_WARM_UP_TOKENS = 8


class Request(NamedTuple):
    messages: list[dict[str, str]]
    max_tokens: int


class Tally(NamedTuple):
    """What a round took. Only in Python is there a CPU time, and only for us the tap's."""

    prompt_tokens: int
    new_tokens: int
    seconds: float
    caller_cpu_seconds: float = 0.0
    tap_seconds: float = 0.0


Workload = Callable[[int], list[Request]]
Contender = Callable[[list[Request]], Tally]


def streams(options: Options, count: int) -> Workload:
    def requests(number: int) -> list[Request]:
        rng = draws(options, number * 100 + count)  # so that the other count's are not cached
        max_tokens = options.size(NEW_TOKENS, 32) if number else _WARM_UP_TOKENS
        return [Request(question(rng), max_tokens) for _ in range(count)]

    return requests


def shared_prompt(options: Options, chat: Chat, count: int) -> Workload:
    """The system prompt is new each round, so that a prefix cache still has to read it once."""

    def requests(number: int) -> list[Request]:
        rng = draws(options, number)
        ids = chat.encode(passage(rng, SYSTEM_TOKENS))[:SYSTEM_TOKENS]
        system = {"role": "system", "content": str(chat.tokenizer.decode(ids))}
        if not number:
            return [Request([system, *question(rng)], _WARM_UP_TOKENS)]
        return [Request([system, *question(rng)], length(rng, 48)) for _ in range(count)]

    return requests


def compete(contenders: Sequence[Contender], workload: Workload, rounds: int) -> list[list[Tally]]:
    """Each contender's rounds. All must read as many tokens, and write every one asked for."""

    def entered(contender: Contender) -> Callable[[int], Tally]:
        return lambda number: contender(workload(number))

    results = interleave([entered(contender) for contender in contenders], rounds)
    for number, tallies in enumerate(zip(*results, strict=True), start=1):
        asked = sum(request.max_tokens for request in workload(number))
        if {tally[:2] for tally in tallies} != {(tallies[0].prompt_tokens, asked)}:
            raise RuntimeError(f"Asked for {asked} tokens, the contenders did {tallies}")
    return results


def tokens_per_second(tallies: Sequence[Tally]) -> list[float]:
    return [tally.new_tokens / tally.seconds for tally in tallies]


def describe(options: Options, count: int) -> str:
    return f"{count} stream{'s' * (count > 1)}, {options.size(NEW_TOKENS, 32)} new tokens"
