"""Prompts and replies of varied lengths, cut from the package's own model-written chats."""

import json
import random
from functools import cache
from importlib.resources import files

from benchmarks.harness import Options


def draws(options: Options, round_number: int) -> random.Random:
    """The same for every contender, and new each round, so that no cache has seen the inputs."""
    return random.Random(f"{options.seed}/{round_number}")


def length(rng: random.Random, typical: int) -> int:
    """Log-normal, as the lengths of real chats are: two in three lie within a factor of two."""
    return max(1, round(typical * min(8, rng.lognormvariate(0, 0.7))))


def passage(rng: random.Random, num_words: int, role: str = "user") -> str:
    words: list[str] = []
    while len(words) < num_words:
        words += rng.choice(_texts(role)).split(" ")
    return " ".join(words[:num_words])


def question(rng: random.Random, typical_words: int = 24) -> list[dict[str, str]]:
    return [{"role": "user", "content": passage(rng, length(rng, typical_words))}]


def transcript(rng: random.Random, typical_words: int = 24) -> list[dict[str, str]]:
    reply = passage(rng, length(rng, typical_words), "assistant")
    return [*question(rng, typical_words), {"role": "assistant", "content": reply}]


def requests(
    options: Options, round_number: int, count: int, typical_tokens: int
) -> list[tuple[list[dict[str, str]], int]]:
    """Chats, each with the length of its reply. The warm-up's replies are short."""
    rng = draws(options, round_number)
    return [
        (question(rng), length(rng, typical_tokens) if round_number else 3) for _ in range(count)
    ]


@cache
def _texts(role: str) -> list[str]:
    folder = files("checkengine_offline") / "data/builtin"
    return [
        message["content"]
        for name in ("everyday.jsonl", "hard_negatives.jsonl")
        for line in (folder / name).read_bytes().splitlines()
        for message in json.loads(line)["messages"]
        if message["role"] == role
    ]
