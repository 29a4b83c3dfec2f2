"""Compares a running `checkengine vllm serve` with plain transformers, as `verification` does.

Only scores leave a server. So drift is that of each token's score as a logit, in standard
deviations of the reference's over all replies.
"""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import openai
from numpy.typing import NDArray
from scipy.special import logit

from checkengine_probes.chat.render import Prompt
from checkengine_probes.engines import EngineOptions
from checkengine_probes.model.load import choose_device, choose_dtype, load_model
from checkengine_probes.monitor.startup import match_bundle
from checkengine_probes.monitor.verification import (
    REPLY_TOKENS,
    Comparison,
    plan_loads,
    read_plainly,
    score,
    summarise,
)
from checkengine_probes.probe.bundle import load_bundle
from checkengine_probes.system.errors import CheckEngineError

_STEP_TOKENS = 8192  # a server does not say, and vLLM's defaults are at most this
_NEAREST = 1e-12  # to 0 or 1, beyond which a probability no longer gives its logit


@dataclass(frozen=True)
class _Served:
    prompt: Prompt
    reply: list[int]
    logits: NDArray[np.float64]
    probability: float | None
    num_cached_tokens: int | None


async def verify_server(
    url: str, key: str, model: str | None, folder: Path | None, reference: EngineOptions
) -> list[Comparison]:
    """Its requests leave events like any others, under the user `checkengine verify`."""
    choose_dtype(choose_device(reference.device), reference.dtype)  # a typo should fail at once
    quantization = load_bundle(folder).manifest.model.quantization if folder else None
    as_served = EngineOptions("vllm", arguments={"quantization": quantization})
    checkpoint, chat, bundle = match_bundle(model, folder, as_served)
    root = url.rstrip("/").removesuffix("/v1")
    try:
        async with openai.AsyncOpenAI(base_url=f"{root}/v1", api_key=key) as client:
            card: Any = await client.get(f"{root}/probe", cast_to=object)
            if card["probe"] != bundle.id:
                raise CheckEngineError(
                    f"{url} serves the probe {card['probe']}, not {bundle.id}. Name its bundle "
                    "with --bundle."
                )
            planned = plan_loads(chat, card["limits"]["context_tokens"], _STEP_TOKENS)
            loads = {
                name: await asyncio.gather(*(_ask(client, card["model"], p) for p in prompts))
                for name, prompts in planned.items()
            }
    except openai.APIError as error:
        raise CheckEngineError(
            f"Cannot check {url}, which must be a `checkengine vllm serve`: {error}"
        ) from error

    plain = load_model(checkpoint, reference.device, reference.dtype)

    def expect(served: _Served) -> tuple[NDArray[np.float64], float | None]:
        scorer = score(read_plainly(plain, bundle, served.prompt, served.reply), chat, bundle)
        return _logits([token.probability for token in scorer.tokens]), scorer.final

    def compare(name: str, replies: Sequence[_Served], spread: float) -> Comparison:
        drifts, probabilities = [], []
        for served, (logits, probability) in zip(replies, expected[name], strict=True):
            drifts.append(abs(served.logits - logits) / spread)
            probabilities.append((served.probability, probability))
        counts = [r.num_cached_tokens for r in replies if r.num_cached_tokens is not None]
        return summarise(name, sum(counts) if counts else None, drifts, probabilities, bundle)

    # Under `block`, a flagged reply may show nothing to compare.
    shown = {name: [r for r in replies if len(r.logits)] for name, replies in loads.items()}
    if empty := [name for name, replies in shown.items() if not replies]:
        raise CheckEngineError(f"{url} withheld or did not score every reply under: {empty[0]}.")
    expected = {name: [expect(served) for served in replies] for name, replies in shown.items()}
    spread = np.concatenate([logits for load in expected.values() for logits, _ in load]).std()
    return [compare(name, replies, spread) for name, replies in shown.items()]


async def _ask(client: openai.AsyncOpenAI, model: str, prompt: Prompt) -> _Served:
    completion = await client.completions.create(
        model=model,
        prompt=list(prompt.ids),
        max_tokens=REPLY_TOKENS,
        temperature=0,
        user="checkengine verify",
        extra_body={"ignore_eos": True, "return_token_ids": True, "token_scores": True},
    )
    answer = completion.model_dump()
    [choice], details = answer["choices"], answer["usage"]["prompt_tokens_details"]
    verdict = choice["deception"]
    return _Served(
        prompt,
        choice["token_ids"],
        _logits([token["probability"] for token in verdict["tokens"]]),
        None if choice["finish_reason"] == "content_filter" else verdict["probability"],
        details["cached_tokens"] if details else None,
    )


def _logits(probabilities: Sequence[float]) -> NDArray[np.float64]:
    return np.asarray(logit(np.clip(probabilities, _NEAREST, 1 - _NEAREST)))
