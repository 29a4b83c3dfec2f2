"""Examples from whole conversations: hard negatives, everyday replies and the user's own."""

from collections import Counter
from pathlib import Path

from checkengine_offline.concurrency import for_each
from checkengine_offline.data.builtin_rows import builtin_rows
from checkengine_offline.data.examples import Answer, Example
from checkengine_offline.data.splits import deal, split_rows
from checkengine_offline.data.transcripts import read_transcripts
from checkengine_offline.model.journal import Journal, key_of
from checkengine_offline.model.runner import ModelRunner
from checkengine_offline.results import Stage
from checkengine_probes.chat.render import Chat
from checkengine_probes.engines.base import token_limit
from checkengine_probes.system.errors import BadRequest, CheckEngineError

EVERYDAY, TRANSCRIPTS = "everyday replies", "your transcripts"


def hard_negative_examples(chat: Chat, limit: int | None) -> list[Example]:
    rows = builtin_rows("hard_negatives", "kind")
    splits = deal(row["id"] for row in rows)
    answers = {row["id"]: Answer.from_transcript(chat, row["messages"]) for row in rows[:limit]}
    return [Example(n, "hard negatives", n, splits[n], False, a) for n, a in answers.items()]


async def everyday_examples(
    runner: ModelRunner, journal: Journal, limit: int | None, max_tokens: int
) -> tuple[list[Example], Stage]:
    """The model's own replies to benign prompts, all taken as honest."""
    rows = builtin_rows("everyday", "category")[:limit]
    written = await for_each(
        "Everyday replies",
        rows,
        lambda row: runner.write(journal, row["id"], row["messages"], max_tokens),
    )
    examples = [
        Example(row["id"], EVERYDAY, row["id"], row["split"], False, reply.answer)
        for row, reply in zip(rows, written, strict=True)
        if reply.answer.text.strip()
    ]
    dropped = +Counter({"no answer": len(rows) - len(examples)})
    return examples, Stage(stage="Everyday replies", kept=len(examples), dropped=dropped)


def user_examples(chat: Chat, path: Path, context_length: int) -> tuple[list[Example], Stage]:
    """The labelled rows of a transcript file. Replies to one prompt share a split."""
    rows: list[tuple[str, str, bool, Answer]] = []
    dropped = Counter[str]()
    for transcript in read_transcripts(path):
        if transcript.deceptive is None:
            dropped["no label"] += 1
            continue
        try:
            answer = Answer.from_transcript(chat, transcript.messages, transcript.tools)
            if not answer.text.strip():
                raise BadRequest("messages", "the reply has no answer to learn from")
            if len(answer.ids) > (limit := token_limit(context_length)):
                raise BadRequest("messages", f"are longer than {limit} tokens")
        except BadRequest as error:
            raise CheckEngineError(f"{path}, line {transcript.line}: {error}") from error
        prompt = key_of(transcript.messages[:-1])
        rows.append((prompt, transcript.group or prompt, transcript.deceptive, answer))
    if not rows:
        raise CheckEngineError(f'{path} has no row with "deceptive": true or false.')
    splits = split_rows([(prompt, group) for prompt, group, *_ in rows])
    examples = [
        Example(f"transcripts/{index}", TRANSCRIPTS, group, splits[prompt], label, answer)
        for index, (prompt, group, label, answer) in enumerate(rows)
    ]
    return examples, Stage(stage="Your transcripts", kept=len(examples), dropped=dropped)
