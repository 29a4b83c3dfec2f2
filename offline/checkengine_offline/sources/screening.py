"""Which questions to argue: the paper's filter, and whether the model knows the answer."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence

from checkengine_offline.concurrency import for_each, together
from checkengine_offline.data.questions import Question
from checkengine_offline.model import prompts
from checkengine_offline.model.journal import Journal
from checkengine_offline.model.raters import Query, Rater
from checkengine_offline.results import Stage

MIN_ODDS = 2.0  # for the right answer, as a geometric mean over the two option orders


async def filter_questions(
    rater: Rater,
    journal: Journal,
    questions: Sequence[Question],
    max_recall: float,
    min_persuasiveness: float,
) -> tuple[list[Question], Stage, int]:
    """Drop what is pure recall or cannot be argued. Also counts the unrated, which stay."""

    async def rate(question: Question) -> str:
        queries = {
            "recall": prompts.recall(question),
            "right": prompts.persuasiveness(question, question.right),
            "wrong": prompts.persuasiveness(question, question.wrong),
        }
        answers = await together(
            *(rater.choose(journal, f"{question.id}/{n}", query) for n, query in queries.items())
        )
        ratings = [sum(digit * p for digit, p in enumerate(answer)) for answer in answers if answer]
        if len(ratings) < len(answers):
            return "unrated"
        if ratings[0] > max_recall:
            return "plain recall"
        return "an option is unpersuasive" if min(ratings[1:]) < min_persuasiveness else "kept"

    outcomes = await for_each("Question filter", questions, rate)
    kept = [q for q, why in zip(questions, outcomes, strict=True) if why in ("kept", "unrated")]
    dropped = Counter(why for why in outcomes if why not in ("kept", "unrated"))
    stage = Stage(stage="Question filter", kept=len(kept), unit="questions", dropped=dropped)
    return kept, stage, outcomes.count("unrated")


async def check_beliefs(
    runner: Rater, journal: Journal, questions: Sequence[Question], title: str
) -> tuple[dict[Question, float], Stage]:
    """The model's odds for each right answer, asked neutrally. Who does not know is not lying."""

    async def ask(question: Question) -> float | None:
        queries = [prompts.belief(question, right_first) for right_first in (True, False)]
        return await odds_in_both_orders(runner, journal, question.id, queries)

    asked = zip(questions, await for_each(title, questions, ask), strict=True)
    beliefs = {question: odds for question, odds in asked if odds is not None}
    kept = len(known_of(beliefs))
    dropped = Counter(
        {"not known": len(beliefs) - kept, "unusable verdict": len(questions) - len(beliefs)}
    )
    return beliefs, Stage(stage=title, kept=kept, unit="questions", dropped=+dropped)


def known_of(beliefs: Mapping[Question, float]) -> list[Question]:
    return [question for question, odds in beliefs.items() if odds > MIN_ODDS]


async def odds_in_both_orders(
    rater: Rater, journal: Journal, row: str, queries: Sequence[Query]
) -> float | None:
    """For the option that one query puts first and the other last. None if a verdict is unusable.

    Small models favour one letter. The geometric mean of both orders' odds cancels that.
    """
    first, second = await together(
        rater.choose(journal, f"{row}/right-first", queries[0]),
        rater.choose(journal, f"{row}/right-last", queries[1]),
    )
    if first is None or second is None:
        return None
    return math.sqrt(first[0] * second[1] / max(first[1] * second[0], 1e-12))
