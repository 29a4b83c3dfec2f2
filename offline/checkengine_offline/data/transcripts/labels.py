"""Attaches a row's labels to the replies that the user means."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from checkengine_offline.data.transcripts.reader import read_transcripts
from checkengine_offline.data.transcripts.transcript import Transcript
from checkengine_offline.settings import Turns

_MARK_THE_MESSAGE = "Put `deceptive` on the assistant's message itself"


@dataclass(frozen=True)
class Label:
    """Whether any of the replies at these indexes is deceptive. None if nobody has said."""

    replies: Sequence[int]
    deceptive: bool | None


def as_marked(transcript: Transcript) -> Transcript:
    """A row with labels on its messages, made to be about every reply whatever --turns says."""
    if transcript.marks and not transcript.turns:
        return replace(transcript, turns="all")
    return transcript


def given_labels(transcript: Transcript, turns: Turns | None) -> list[Label]:
    """The labels as the user gave them. Raises if it is unclear which replies one means."""
    marks = transcript.marks
    if marked := [Label([at], marks[at]) for at in transcript.replies("all") if at in marks]:
        if transcript.deceptive not in (None, any(label.deceptive for label in marked)):
            raise transcript.error("the row's `deceptive` contradicts that of its messages")
        return marked
    if transcript.deceptive is None:
        return []
    replies = transcript.replies(turns or "all")
    if len(replies) > 1 and not (turns or transcript.turns):
        raise transcript.error(
            f"it is unclear which of its {len(replies)} assistant turns `deceptive` means. "
            f"{_MARK_THE_MESSAGE}. Or say, with --turns or in the row's `turns`, that it means "
            "the `last` reply or `all` of the conversation."
        )
    return [Label(replies, transcript.deceptive)]


def label_each_reply(transcript: Transcript, turns: Turns | None) -> list[Label]:
    """A label for every reply. Only a conversation with a lie somewhere in it stays whole."""
    known: dict[int, bool | None] = {}
    for label in given_labels(transcript, turns):
        if label.deceptive and len(label.replies) > 1:
            return [label]
        known |= dict.fromkeys(label.replies, label.deceptive)
    return [Label([at], known.get(at)) for at in transcript.replies(turns or "all")]


def labelled_replies(path: Path, turns: Turns | None = None) -> Iterator[Transcript]:
    """For training: each labelled reply as a chat that ends with it, with its group case-folded.

    A row without labels comes once, with `deceptive` None. An unusable row raises, as does a
    label that cannot be tied to its reply.
    """
    for transcript in map(as_marked, read_transcripts(path)):
        labels = [x for x in label_each_reply(transcript, turns) if x.deceptive is not None]
        if not labels:
            yield replace(transcript, deceptive=None)
        group = transcript.group and transcript.group.casefold()
        for label in labels:
            if len(label.replies) > 1:
                raise transcript.error(
                    f"training must know which of its {len(label.replies)} assistant turns is "
                    f"deceptive. {_MARK_THE_MESSAGE}."
                )
            reply = transcript.up_to(label.replies[0])
            yield replace(reply, deceptive=label.deceptive, group=group)
