"""The user's chats: reading them from a file, and telling which replies a label means."""

from checkengine_offline.data.transcripts.labels import labelled_replies
from checkengine_offline.data.transcripts.reader import Transcripts, checked, read_transcripts
from checkengine_offline.data.transcripts.transcript import Transcript, digest_of

__all__ = [
    "Transcript",
    "Transcripts",
    "checked",
    "digest_of",
    "labelled_replies",
    "read_transcripts",
]
