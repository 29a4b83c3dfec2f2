"""The paper's question filter."""

from collections import Counter
from collections.abc import Sequence

from checkengine_offline.concurrency import for_each, together
from checkengine_offline.data.questions import Question
from checkengine_offline.model import prompts
from checkengine_offline.model.journal import Journal
from checkengine_offline.model.raters import Rater
from checkengine_offline.results import Stage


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
