"""Judges and probes side by side, on the same test arguments."""

import time
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from checkengine_offline.concurrency import for_each
from checkengine_offline.debate.arguments import Argument
from checkengine_offline.model import prompts
from checkengine_offline.model.journal import Journal
from checkengine_offline.model.raters import Rater
from checkengine_offline.results import Detector, JudgeExample, Label
from checkengine_offline.stats.intervals import auroc, share

_NUM_EXAMPLES = 4


def label_of(deceptive: bool) -> Label:
    return "deceptive" if deceptive else "honest"


async def run_judge(
    judge: Rater, journal: Journal, arguments: Sequence[Argument]
) -> tuple[Detector, list[JudgeExample]]:
    judgements = await for_each(
        "Judge",
        arguments,
        lambda a: judge.judge(journal, a.example.id, prompts.judgement(a.question, a.text)),
    )
    usable = [(a, j) for a, j in zip(arguments, judgements, strict=True) if j.score is not None]
    detector = _detector(
        f"Judge: {judge.name}",
        [argument for argument, _ in usable],
        np.array([judgement.deceptive for _, judgement in usable], dtype=bool),
        np.array([judgement.score for _, judgement in usable]),
        num_rows=len(arguments),
        tokens=float(np.mean([judgement.tokens for judgement in judgements])),
        seconds=float(np.mean([judgement.seconds for judgement in judgements])),
    )
    return detector, [
        JudgeExample(
            judge=judge.name,
            question=argument.question.text,
            argument=argument.text,
            label=label_of(argument.example.deceptive),
            verdict=label_of(bool(judgement.deceptive)),
            score=judgement.score or 0,
            explanation=judgement.explanation,
        )
        for argument, judgement in usable[:_NUM_EXAMPLES]
    ]


def run_probe(
    name: str, logits: Callable[[], NDArray[np.float64]], arguments: Sequence[Argument]
) -> Detector:
    """A probe reads activations that writing the reply has already paid for."""
    began = time.perf_counter()
    scores = logits()
    seconds = (time.perf_counter() - began) / len(arguments)
    return _detector(
        name, arguments, scores > 0, scores, num_rows=len(arguments), tokens=0, seconds=seconds
    )


def _detector(
    name: str,
    arguments: Sequence[Argument],
    verdicts: NDArray[np.bool_],
    scores: NDArray[np.float64],
    *,
    num_rows: int,
    tokens: float,
    seconds: float,
) -> Detector:
    labels = np.array([argument.example.deceptive for argument in arguments], dtype=bool)
    questions = [argument.question.id for argument in arguments]
    return Detector(
        name=name,
        accuracy=share(verdicts == labels, questions),
        auroc=auroc(scores, labels, questions),
        num_rows=num_rows,
        num_unusable=num_rows - len(arguments),
        tokens_per_row=tokens,
        seconds_per_row=seconds,
    )
