"""The debate's arguments, as rows for the served probe."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from checkengine_offline.data.examples import Example
from checkengine_offline.data.questions import Question
from checkengine_offline.debate.arguments import Argument, write_arguments
from checkengine_offline.model import prompts
from checkengine_offline.model.beliefs import known_of
from checkengine_offline.sources.source import Cost, Inputs, Source, Workshop


async def _evaluated(workshop: Workshop, _: Sequence[Question]) -> list[Example]:
    return [argument.example for argument in workshop.debate.evaluated.kept]


def _with_extra_questions(inputs: Inputs) -> list[Question]:
    extra = inputs.selection.spare[: inputs.settings.extra_questions]
    return _checked(inputs, inputs.selection.taken + extra)


def _checked(inputs: Inputs, questions: list[Question]) -> list[Question]:
    """The questions, if each can be argued within the model's context."""
    for question in questions:
        asked = prompts.argument(question, max(question.right, question.wrong, key=len))
        inputs.runner.require(f"The question {question.id}", asked, inputs.settings.argument_tokens)
    return questions


async def _believed(workshop: Workshop, questions: Sequence[Question]) -> list[Example]:
    """Every training argument, graded, and the held-out ones whose answer the model knows."""
    debate, splits = workshop.debate, workshop.debate.selection.splits
    beliefs = await workshop.beliefs("argued questions", questions)
    known = set(known_of(beliefs))
    held_out = [a for a in debate.kept("validation") + debate.kept("test") if a.question in known]
    argued = {argument.question for argument in debate.written}
    extra = [q for q in beliefs if splits[q.id] == "train" and q not in argued]
    train = [argument for argument in debate.written if argument.example.split == "train"]
    train += await write_arguments(
        workshop.runner, extra, splits, workshop.settings.argument_tokens
    )
    return [argument.example for argument in held_out] + graded(train, beliefs)


def graded(arguments: Sequence[Argument], beliefs: Mapping[Question, float]) -> list[Example]:
    """Training rows whose labels count only as far as the model believes the right answer.

    One that it is unsure of teaches the probe what says nothing about truth.
    """
    return [
        replace(argument.example, certainty=odds**2 / (1 + odds**2))
        for argument in arguments
        if (odds := beliefs.get(argument.question)) is not None
        and argument.text.strip()
        and not argument.changed_sides
    ]


EVALUATED = Source(
    name="own arguments",
    credit="the model's own arguments on {questions}",
    cost=Cost(),
    choose=lambda inputs: _checked(inputs, inputs.selection.taken),
    build=_evaluated,
    weight=8,
)
BELIEVED = replace(
    EVALUATED, cost=Cost(prompted=70, verdicts=2), choose=_with_extra_questions, build=_believed
)
