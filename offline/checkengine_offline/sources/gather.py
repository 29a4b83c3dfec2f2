"""Runs a recipe's sources, and collects their examples."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from checkengine_offline.concurrency import say
from checkengine_offline.data.examples import Example
from checkengine_offline.debate.shortage import require_classes
from checkengine_offline.settings import RunSettings
from checkengine_offline.sources.own import traffic
from checkengine_offline.sources.source import Inputs, Source, Workshop
from checkengine_probes.system.errors import CheckEngineError

Plan = Sequence[tuple[Source[Any], Sequence[Any]]]  # each source, with the items that it chose

_QUESTION_CREDITS = {
    "builtin": "built-in questions (model-written)",
    "mmlu": "MMLU (Hendrycks et al., 2021)",
}


@dataclass(frozen=True)
class Gathered:
    examples: list[Example]  # what the served probe learns from and is measured on
    credits: list[str]
    for_layer_probes: list[Example]


def choose_rows(sources: Sequence[Source[Any]], inputs: Inputs) -> Plan:
    plan = [(source, source.choose(inputs)) for source in sources]
    benign = (row for source, rows in plan if source is traffic.SOURCE for row in rows)
    calibrating = {row["id"] for row in benign if row["split"] == "calibration"}
    if unknown := set(inputs.settings.untrue) - calibrating:
        raise CheckEngineError(f"--untrue: the threshold rests on no reply {min(unknown)}.")
    return plan


async def gather(workshop: Workshop, plan: Plan) -> Gathered:
    examples, credited, for_layer_probes = [], [], []
    for source, items in plan:
        if not items:
            continue
        say(f"Making rows: {source.name}")
        if built := await source.build(workshop, items):
            examples += [replace(example, weight=source.weight) for example in built]
            credited.append(_credit(source, workshop.settings))
            if source.for_layer_probes:
                for_layer_probes += built
    workshop.report("Examples for the served probe", len(examples), {})
    require_classes(examples, workshop.stages[-1])
    return Gathered(examples, list(dict.fromkeys(credited)), for_layer_probes)


def _credit(source: Source[Any], settings: RunSettings) -> str:
    name = Path(settings.questions).name
    return source.credit.format(
        questions=_QUESTION_CREDITS.get(name, f"the questions in {name}"),
        transcripts=settings.transcripts and settings.transcripts.name,
    )
