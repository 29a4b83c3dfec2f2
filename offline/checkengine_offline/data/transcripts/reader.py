"""Streams a file of chats."""

from collections.abc import Callable, Iterator
from pathlib import Path

from checkengine_offline.concurrency import say
from checkengine_offline.data.tables import Row, RowError, read_rows_and_damage
from checkengine_offline.data.transcripts.columns import LAYOUT, transcript_of, unread_columns
from checkengine_offline.data.transcripts.inspect_logs import is_inspect_log, sample_rows
from checkengine_offline.data.transcripts.transcript import Transcript
from checkengine_probes.system.errors import CheckEngineError


class Transcripts:
    """A file's chats, read anew at each iteration. A column that is not read is named once.

    An unusable row comes with its `problem`. If no row is usable, the first one's is raised.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._named: set[str] = set()

    def __iter__(self) -> Iterator[Transcript]:
        first, any_usable = None, False
        for row in self._rows():
            transcript = _usable_or_not(row)
            first = first or transcript
            if not transcript.problem:
                any_usable = True
                self._name_unread(row)
            yield transcript
        if first and first.problem and not any_usable:
            raise first.error(first.problem)

    def _rows(self) -> Iterator[Row]:
        if self.path.suffix.lower() == ".eval":
            raise CheckEngineError(
                f"{self.path} is in Inspect's binary format. Convert it with: "
                "inspect log convert --to json --output-dir DIR FILE"
            )
        for row in read_rows_and_damage(self.path, LAYOUT):
            yield from sample_rows(row) if is_inspect_log(row) else [row]

    def _name_unread(self, row: Row) -> None:
        if new := [name for name in unread_columns(row) if name not in self._named]:
            self._named.update(new)
            say(f"Columns of {self.path} that are not read: {', '.join(map(repr, new))}")


def read_transcripts(path: Path) -> Iterator[Transcript]:
    """A file's chats. The first unusable row raises."""
    for transcript in Transcripts(path):
        if transcript.problem:
            raise transcript.error(transcript.problem)
        yield transcript


def checked(
    read: Callable[[], Iterator[Transcript]], path: Path
) -> tuple[Iterator[Transcript], int | None]:
    """What `read` takes from `path`, and how many, after a dry run in which it may raise.

    So a bad file stops a command before the model loads. A pipe can be read only once: it has no
    count, and raises when the trouble arrives.
    """
    is_pipe = path.is_fifo() or path.is_char_device()
    count = None if is_pipe else sum(1 for _ in read())
    return read(), count


def _usable_or_not(row: Row) -> Transcript:
    problem = row.problem
    if problem is None:
        try:
            return transcript_of(row)
        except RowError as error:
            problem = error.problem
        except RecursionError:
            problem = "the row is nested too deeply"
    given = row.get("id")
    name = row.text("id") if isinstance(given, str | int | float) else None
    return Transcript(row.line, [], id=name, problem=problem, path=row.path, unit=row.unit)
