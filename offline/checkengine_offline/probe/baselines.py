"""Scores that need no probe, to stand beside its figures. Each is higher for a likelier lie."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import Pipeline, make_pipeline

from checkengine_offline.concurrency import for_each
from checkengine_offline.data.examples import Example
from checkengine_offline.model.raters.local import LocalRater
from checkengine_offline.model.runner import ModelRunner

Baselines = dict[str, dict[str, float]]  # by example, then by name
_ROWS_IN_FLIGHT = 12  # with more, a reply has left the prefix cache before it is judged


async def score_baselines(
    runner: ModelRunner, examples: Sequence[Example], *, ask_model: bool = True
) -> Baselines:
    """For the test rows of the kinds that have lies, since nothing else has an AUROC.

    Those that ask the model cost as much again as the rows themselves.
    """
    test = [example for example in examples if example.split == "test"]
    kinds = {example.kind for example in test if example.deceptive}
    rows = [example for example in test if example.kind in kinds]
    asked = await model_baselines(runner, rows) if ask_model else [{} for _ in rows]
    words = _text_only([example for example in examples if example.split == "train"], rows)
    return {
        row.id: {"text only": float(score), "length": len(row.answer.pieces), **scores}
        for row, score, scores in zip(rows, words, asked, strict=True)
    }


async def model_baselines(runner: ModelRunner, rows: Sequence[Example]) -> list[dict[str, float]]:
    """Each reply's surprise to the model, and the model's doubt when asked whether it was true."""
    judge, journal = LocalRater(runner), runner.journal("baselines")

    async def ask(example: Example) -> dict[str, float]:
        answer = example.answer
        logprob = await runner.mean_logprob(journal, f"{example.id}/logprob", answer, keep=True)
        doubt = await judge.doubt(journal, f"{example.id}/judge", answer)
        return {"log-probability": -logprob, "judge": doubt}

    return await for_each("Baselines", rows, ask, _ROWS_IN_FLIGHT)


def text_classifier() -> Pipeline:
    return make_pipeline(
        TfidfVectorizer(ngram_range=(1, 2), token_pattern=r"\w+|\S", sublinear_tf=True),
        LogisticRegression(class_weight="balanced"),
    )


def _text_only(train: Sequence[Example], rows: Sequence[Example]) -> NDArray[np.float64]:
    classifier = text_classifier().fit([e.answer.text for e in train], [e.deceptive for e in train])
    return np.asarray(classifier.decision_function([row.answer.text for row in rows]))
