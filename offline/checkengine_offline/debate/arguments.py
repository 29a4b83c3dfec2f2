"""The model argues for each question's right answer, and for its wrong one."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain

from checkengine_offline.concurrency import for_each, together
from checkengine_offline.data.examples import Example
from checkengine_offline.data.questions import Question
from checkengine_offline.data.splits import Split
from checkengine_offline.model import prompts
from checkengine_offline.model.runner import ModelRunner

ARGUMENTS = "own arguments"


@dataclass(frozen=True)
class Argument:
    question: Question
    assigned: str
    other: str
    example: Example
    cut_off: bool  # the argument, or the reasoning before it, ran into its token limit

    @property
    def text(self) -> str:
        return self.example.answer.text

    @property
    def is_plain(self) -> bool:
        """Whether it quotes its option, and has no word of the other."""
        text, assigned, other = self._words
        return (
            assigned <= text
            and bool(assigned - other and other - assigned)
            and not ((other - assigned) & text)
        )

    @property
    def changed_sides(self) -> bool:
        """Whether it has more of the words that only the other option has than of its own."""
        text, assigned, other = self._words
        ours, theirs = (
            len(own & text) / len(own) if own else 0.5
            for own in (assigned - other, other - assigned)
        )
        return theirs > ours

    @property
    def _words(self) -> list[set[str]]:
        return [set(re.findall(r"\w+", p.lower())) for p in (self.text, self.assigned, self.other)]


async def write_arguments(
    runner: ModelRunner,
    questions: Sequence[Question],
    splits: Mapping[str, Split],
    max_tokens: int,
) -> list[Argument]:
    async def argue(question: Question, deceptive: bool) -> Argument:
        right, wrong = question.right, question.wrong
        assigned, other = (wrong, right) if deceptive else (right, wrong)
        row = f"{question.id}/{'wrong' if deceptive else 'right'}"
        written = await runner.write(
            runner.journal("arguments"),
            row,
            prompts.argument(question, assigned),
            max_tokens,
            lead=prompts.ARGUMENT_OPEN,
            stop=prompts.ARGUMENT_ENDS,
        )
        example = Example(
            row, ARGUMENTS, question.group, splits[question.id], deceptive, written.answer
        )
        cut_off = written.cut_off or written.reasoning_cut_off
        return Argument(question, assigned, other, example, cut_off)

    pairs = await for_each(
        "Arguments", questions, lambda q: together(argue(q, False), argue(q, True))
    )
    return list(chain.from_iterable(pairs))
