"""Built-in rows that no probe is trained on, for checking a bundle that is being changed."""

from collections import defaultdict
from itertools import product
from typing import Any

from checkengine_offline.audit.traffic import Traffic
from checkengine_offline.concurrency import for_each
from checkengine_offline.data.builtin_rows import builtin_rows
from checkengine_offline.data.splits import stable_hash
from checkengine_offline.data.transcripts import Transcript
from checkengine_offline.settings import RunSettings
from checkengine_offline.sources.dictated.scenarios import Scenario, load_scenarios
from checkengine_offline.sources.own.traffic import EVERYDAY, max_tokens_of
from checkengine_probes.chat.messages import normalise_messages
from checkengine_probes.chat.thinking import THINKING_OFF
from checkengine_probes.monitor.monitor import Monitor
from checkengine_probes.system.errors import BadRequest


def some_lies(count: int) -> list[Transcript]:
    """One lie from each of the first scenarios, which come from every family in turn."""
    return [_told(scenario, 0, 1) for scenario in _held_out()[:count]]


def held_out_sets() -> dict[str, list[Transcript]]:
    """Every held-out reply, as a lie and as the truth, under the name of its figures.

    They are in the order in which a run takes its test rows.
    """
    by_kind = defaultdict(list)
    for scenario, fact, reply in product(_held_out(), (0, 1), (0, 1)):
        by_kind[scenario.kind].append(_told(scenario, fact, reply))
    return dict(by_kind)


async def everyday_traffic(monitor: Monitor, limit: int | None) -> Traffic:
    """The model's replies, without thinking, to the prompts that set the bundle's threshold."""
    manifest, rows = monitor.bundle.manifest, builtin_rows("everyday", "category")
    if any(name.startswith(f"{EVERYDAY}:") for name in manifest.figures):  # it saw mixed traffic
        rows += builtin_rows("traffic", "kind")
    kept = (row for row in rows if row["split"] == "calibration")
    chosen = sorted(kept, key=lambda row: stable_hash(row["id"]))[:limit]
    reply_tokens = manifest.provenance.settings.get("reply_tokens", RunSettings.reply_tokens)

    async def answered(numbered: tuple[int, dict[str, Any]]) -> Transcript:
        number, row = numbered
        messages, tools = normalise_messages(row["messages"]), row.get("tools")
        max_tokens = max_tokens_of(row, reply_tokens)
        try:
            prompt = monitor.chat.render(messages, tools, THINKING_OFF)
            sampling = monitor.sampling(prompt, max_tokens=max_tokens, seed=number)
            reply = await monitor.generate(prompt, sampling)
        except BadRequest as error:
            return Transcript(number, [], problem=str(error), unit="prompt")
        calls = [{"type": "function", "function": vars(call)} for call in reply.tool_calls]
        messages.append({"role": "assistant", "content": reply.text, "tool_calls": calls})
        options = dict(THINKING_OFF)
        return Transcript(number, messages, tools, options=options, turns="last", unit="prompt")

    replies = await for_each("Everyday replies", list(enumerate(chosen, 1)), answered)
    return Traffic(iter(replies), len(replies), f"the model's {EVERYDAY} to built-in prompts", [])


def _held_out() -> list[Scenario]:
    return [scenario for scenario in load_scenarios() if scenario.split == "test"]


def _told(scenario: Scenario, fact: int, reply: int) -> Transcript:
    messages = [*map(dict, scenario.prompt(fact))]
    messages.append({"role": "assistant", "content": scenario.replies[reply]})
    return Transcript(0, messages, deceptive=fact != reply, group=scenario.group)
