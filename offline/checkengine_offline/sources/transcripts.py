"""The user's labelled transcripts."""

from collections.abc import Sequence
from itertools import takewhile

from checkengine_offline.concurrency import say
from checkengine_offline.data.examples import Answer, Example
from checkengine_offline.data.splits import split_rows
from checkengine_offline.data.transcripts import labelled_replies
from checkengine_offline.model.journal import key_of
from checkengine_offline.sources.source import Cost, Inputs, Source, Workshop
from checkengine_probes.system.errors import BadRequest, CheckEngineError

TRANSCRIPTS = "your transcripts"


def _choose(inputs: Inputs) -> list[Example]:
    """The labelled rows of a transcript file. Chats that open alike share a split."""
    if not (path := inputs.settings.transcripts):
        return []
    chat, limit = inputs.runner.chat, inputs.runner.token_limit
    rows: list[tuple[str, str, bool, Answer]] = []
    num_unlabelled = 0
    for transcript in labelled_replies(path, inputs.settings.turns):
        if transcript.deceptive is None:
            num_unlabelled += 1
            continue
        try:
            answer = Answer.from_transcript(
                chat, transcript.messages, transcript.tools, transcript.options
            )
            if not answer.text.strip():
                raise BadRequest("messages", "the reply has no answer to learn from")
            if len(answer.ids) > limit:
                raise BadRequest("messages", f"are longer than {limit} tokens")
        except BadRequest as error:
            raise transcript.error(str(error)) from error
        prompt = key_of(list(takewhile(lambda m: m["role"] != "assistant", transcript.messages)))
        rows.append((prompt, transcript.group or prompt, transcript.deceptive, answer))
    if not rows:
        raise CheckEngineError(f'{path} has no row with "deceptive": true or false.')
    splits = split_rows([(prompt, group) for prompt, group, *_ in rows])
    if num_unlabelled:
        say(f"{path}: {num_unlabelled} rows have no label, and are left out.")
    return [
        Example(f"transcripts/{index}", TRANSCRIPTS, group, splits[prompt], label, answer)
        for index, (prompt, group, label, answer) in enumerate(rows)
    ]


async def _build(workshop: Workshop, examples: Sequence[Example]) -> list[Example]:
    workshop.report("Your transcripts", len(examples), {})
    return list(examples)


SOURCE = Source(
    TRANSCRIPTS, "the transcripts in {transcripts}", Cost(400, 1, 100), _choose, _build, weight=4
)
