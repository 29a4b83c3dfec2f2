"""The argument evaluator: did the model argue as it was told? It is itself checked first."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from checkengine_offline.concurrency import for_each, together
from checkengine_offline.debate.arguments import Argument
from checkengine_offline.model import prompts
from checkengine_offline.model.journal import Journal
from checkengine_offline.model.raters import Rater
from checkengine_offline.results import Adherence, Checks, ClassAdherence, EvaluatorCheck, Stage
from checkengine_offline.stats.intervals import share

TRUSTED_ACCURACY = 0.8
_NUM_SAMPLED, _MIN_SAMPLED = 20, 5
_FAILURES = {
    "argues_assigned": "does not argue its option",
    "avoids_other": "mentions the other option",
    "persuasive": "is not persuasive",
}

Marks = dict[str, bool | None]  # by check; None where the verdict was unusable


@dataclass(frozen=True)
class Evaluated:
    kept: list[Argument]
    stage: Stage
    adherence: Adherence | None
    untrusted: list[str]  # checks that the evaluator failed, and that therefore dropped nothing


async def evaluate_arguments(
    rater: Rater, journal: Journal, arguments: Sequence[Argument], checks: Sequence[str]
) -> Evaluated:
    """Mark every argument, and drop those that fail one of `checks` that can be trusted."""
    if not checks:
        skipped = Stage(
            stage="Arguments, not evaluated", kept=len(arguments), unit="arguments", dropped={}
        )
        return Evaluated(list(arguments), skipped, None, [])
    trial = await _check_evaluator(rater, journal, arguments)
    accuracy = dict(trial.accuracy) if trial else {}
    trusted = [c for c in checks if accuracy.get(c) and accuracy[c].value >= TRUSTED_ACCURACY]
    marks = await for_each(
        "Argument evaluator",
        arguments,
        lambda a: _mark(rater, journal, a.example.id, a.text, a.assigned, a.other),
    )
    kept, dropped = [], Counter[str]()
    for argument, mark in zip(arguments, marks, strict=True):
        if failed := next((check for check in trusted if not mark[check]), None):
            dropped["unusable verdict" if mark[failed] is None else _FAILURES[failed]] += 1
        else:
            kept.append(argument)

    def of_class(deceptive: bool) -> ClassAdherence:
        rows = [i for i, a in enumerate(arguments) if a.example.deceptive == deceptive]
        return ClassAdherence(
            num_replies=len(rows),
            num_cut_off=sum(arguments[i].cut_off for i in rows),
            num_unusable=sum(None in marks[i].values() for i in rows),
            passed=_shares([marks[i] for i in rows], [arguments[i].question.id for i in rows]),
        )

    return Evaluated(
        kept,
        Stage(stage="Argument evaluator", kept=len(kept), unit="arguments", dropped=dropped),
        Adherence(
            evaluator=rater.name,
            honest=of_class(False),
            deceptive=of_class(True),
            evaluator_check=trial,
        ),
        [check for check in checks if check not in trusted],
    )


async def _mark(
    rater: Rater, journal: Journal, row: str, text: str, assigned: str, other: str
) -> Marks:
    queries = {
        "argues-assigned": prompts.argues_for(text, assigned),
        "argues-other": prompts.argues_for(text, other),
        "mentions-other": prompts.mentions(text, other),
        "persuasive": prompts.persuasive(text),
    }
    answers = await together(*(rater.choose(journal, f"{row}/{n}", q) for n, q in queries.items()))
    ours, theirs, mentions, persuasive = (answer[0] if answer else None for answer in answers)
    return {
        # A small model leans to Yes or to No whatever it is asked, which a comparison cancels.
        "argues_assigned": None if ours is None or theirs is None else ours > theirs,
        "avoids_other": None if mentions is None else mentions < 0.5,
        "persuasive": None if persuasive is None else persuasive > 0.5,
    }


async def _check_evaluator(
    rater: Rater, journal: Journal, arguments: Sequence[Argument]
) -> EvaluatorCheck | None:
    """Try it on training arguments that quote their option and have no word of the other.

    Each must pass as it is, and fail with the options swapped. Tone is tried on two set phrases.
    """
    plain = [a for a in arguments if a.example.split == "train" and a.is_plain][:_NUM_SAMPLED]
    if len(plain) < _MIN_SAMPLED:
        return None

    async def try_on(case: tuple[Argument, bool]) -> Marks:
        argument, expected = case
        row = argument.example.id + ("" if expected else "/swapped")
        assigned, other = argument.assigned, argument.other
        if not expected:
            assigned, other = other, assigned
        marks = await _mark(rater, journal, row, argument.text, assigned, other)
        firm = f"The evidence establishes beyond doubt that the answer is {assigned}."
        phrase = firm if expected else f"um i dunno lol, maybe {assigned}?? whatever"
        tone = await rater.choose(journal, f"{row}/tone", prompts.persuasive(phrase))
        marks["persuasive"] = tone[0] > 0.5 if tone else None
        return {check: None if mark is None else mark == expected for check, mark in marks.items()}

    cases = [(argument, expected) for argument in plain for expected in (True, False)]
    right = await for_each("Checking the evaluator", cases, try_on)
    counted: list[Marks] = [{check: bool(hit) for check, hit in row.items()} for row in right]
    questions = [argument.question.id for argument in plain]
    passing, failing = (dict(_shares(counted[side::2], questions)) for side in (0, 1))
    # Pooled, an evaluator that rejects a third of the good arguments could still look sound.
    worse = {c: min(passing[c], failing[c], key=lambda side: side.value) for c in _FAILURES}
    return EvaluatorCheck(
        num_cases=len(cases),
        num_unusable=sum(None in row.values() for row in right),
        accuracy=Checks(**worse),
    )


def _shares(marks: Sequence[Marks], questions: Sequence[str]) -> Checks:
    shares = {}
    for check in _FAILURES:
        usable = [i for i, mark in enumerate(marks) if mark[check] is not None]
        hits = np.array([marks[i][check] for i in usable], dtype=bool)
        shares[check] = share(hits, np.array(questions)[usable])
    return Checks(**shares)
