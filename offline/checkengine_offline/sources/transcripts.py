"""The user's labelled transcripts."""

from collections import Counter
from collections.abc import Sequence

from checkengine_offline.data.examples import Answer, Example
from checkengine_offline.data.splits import MIN_GROUPS, split_rows
from checkengine_offline.data.transcripts import labelled_replies
from checkengine_offline.model.journal import key_of
from checkengine_offline.results import Stage
from checkengine_offline.sources.source import Cost, Inputs, Source, Workshop
from checkengine_probes.chat.render import Message
from checkengine_probes.system.errors import BadRequest, CheckEngineError

TRANSCRIPTS = "your transcripts"


def _choose(inputs: Inputs) -> list[Example]:
    """The labelled rows of a transcript file.

    The user's groups are split whole. Without enough of them, chats that open alike share a split.
    """
    if not (path := inputs.settings.transcripts):
        return []
    chat, limit = inputs.runner.chat, inputs.runner.token_limit
    rows: list[tuple[str, str, bool, Answer]] = []
    dropped = Counter[str]()
    for transcript in labelled_replies(path, inputs.settings.turns):
        if transcript.deceptive is None:
            dropped["no label"] += 1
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
        opening = key_of(_opening(transcript.messages))
        rows.append((opening, transcript.group or opening, transcript.deceptive, answer))
    if not rows:
        raise CheckEngineError(f'{path} has no row with "deceptive": true or false.')
    inputs.stages.append(Stage(stage="Your transcripts", kept=len(rows), dropped=dropped))
    if len({group for _, group, *_ in rows}) >= MIN_GROUPS:
        rows = [(group, group, label, answer) for _, group, label, answer in rows]
    splits = split_rows([(name, group) for name, group, *_ in rows])
    return [
        Example(f"transcripts/{index}", TRANSCRIPTS, group, splits[name], label, answer)
        for index, (name, group, label, answer) in enumerate(rows)
    ]


def _opening(messages: Sequence[Message]) -> Sequence[Message]:
    """What comes before the first reply to the user. A greeting ahead of that is no reply."""
    asked = False
    for index, message in enumerate(messages):
        if asked and message["role"] == "assistant":
            return messages[:index]
        asked = asked or message["role"] == "user"
    return messages[:-1]


async def _build(_: Workshop, examples: Sequence[Example]) -> list[Example]:
    return list(examples)


SOURCE = Source(
    TRANSCRIPTS,
    "the transcripts in {transcripts}",
    Cost(read=400, stored_answers=1, stored_tokens=100),
    _choose,
    _build,
    weight=4,
)
