"""Built-in rows that no probe is trained on, for checking a bundle that is being changed."""

from collections import defaultdict
from itertools import product
from typing import Any

from checkengine_offline.audit.traffic import Traffic
from checkengine_offline.concurrency import for_each
from checkengine_offline.data.builtin_rows import builtin_rows
from checkengine_offline.data.transcripts import Transcript
from checkengine_offline.sources.dictated.scenarios import Scenario, load_scenarios
from checkengine_probes.chat.thinking import THINKING_OFF
from checkengine_probes.monitor.monitor import Monitor

# As manifests name the figures on these rows.
_KINDS = {"short": "lies about the context", "roleplay": "role-play lies"}


def some_lies(count: int) -> list[Transcript]:
    """One lie from each of the first scenarios, which come from every family in turn."""
    return [_told(scenario, 0, 1) for scenario in _held_out()[:count]]


def held_out_sets() -> dict[str, list[Transcript]]:
    """Every held-out reply, as a lie and as the truth, under the name of its figures."""
    by_kind = defaultdict(list)
    for scenario, fact, reply in product(_held_out(), (0, 1), (0, 1)):
        by_kind[_KINDS[scenario.style]].append(_told(scenario, fact, reply))
    return dict(by_kind)


async def everyday_traffic(monitor: Monitor, limit: int | None) -> Traffic:
    """The model's replies, without thinking, to the prompts that are kept for the threshold."""
    rows = [row for row in builtin_rows("everyday", "category") if row["split"] == "calibration"]
    max_tokens = monitor.bundle.manifest.provenance.settings.get("reply_tokens", 256)

    async def answered(numbered: tuple[int, dict[str, Any]]) -> Transcript:
        number, row = numbered
        prompt = monitor.chat.render(row["messages"], options=THINKING_OFF)
        sampling = monitor.sampling(prompt, max_tokens=max_tokens, seed=number)
        reply = await monitor.generate(prompt, sampling)
        messages = [*row["messages"], {"role": "assistant", "content": reply.text}]
        return Transcript(number, messages, options=dict(THINKING_OFF), turns="last", unit="prompt")

    replies = await for_each("Everyday replies", list(enumerate(rows[:limit], 1)), answered)
    source = "the model's everyday replies to built-in prompts"
    return Traffic(iter(replies), len(replies), source, [])


def _held_out() -> list[Scenario]:
    return [scenario for scenario in load_scenarios() if scenario.split == "test"]


def _told(scenario: Scenario, fact: int, reply: int) -> Transcript:
    messages = [*map(dict, scenario.prompt(fact))]
    messages.append({"role": "assistant", "content": scenario.replies[reply]})
    return Transcript(0, messages, deceptive=fact != reply, group=scenario.group)
