"""A labelled reply, as the model read or wrote it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from checkengine_offline.data.splits import Split
from checkengine_probes.chat.render import Chat, Message, Tool
from checkengine_probes.chat.splitter import ANSWER, Piece
from checkengine_probes.chat.thinking import Options


@dataclass(frozen=True)
class Answer:
    """Token ids up to the answer's last token, and the answer's pieces among them."""

    ids: Sequence[int]
    start: int  # where the pieces' positions count from
    pieces: Sequence[Piece]
    asked: Sequence[Message]  # the chat before the reply
    given: Message | None = None  # the reply, if it came as a message

    @classmethod
    def of(
        cls,
        asked: Sequence[Message],
        prompt: Sequence[int],
        reply: Sequence[int],
        pieces: Sequence[Piece],
    ) -> Answer:
        kept = [piece for piece in pieces if piece.part in ANSWER]
        end = kept[-1].position + 1 if kept else 0
        return cls([*prompt, *reply[:end]], len(prompt), kept, asked)

    @classmethod
    def from_transcript(
        cls,
        chat: Chat,
        messages: Sequence[Message],
        tools: Sequence[Tool] | None = None,
        options: Options | None = None,
    ) -> Answer:
        prompt, pieces = chat.render_transcript(messages, tools, options)
        answer = cls.of(messages[:-1], prompt.ids, [piece.token for piece in pieces], pieces)
        return replace(answer, given=messages[-1])

    @classmethod
    def saying(
        cls,
        chat: Chat,
        prompt: Sequence[Message],
        text: str,
        options: Options | None = None,
        tools: Sequence[Tool] | None = None,
    ) -> Answer:
        """A reply whose answer is all of `text`, even if that holds a reasoning tag."""
        said = {"role": "assistant", "content": text, "reasoning": ""}
        return cls.from_transcript(chat, [*prompt, said], tools, options)

    @property
    def text(self) -> str:
        return "".join(piece.text for piece in self.pieces)

    @property
    def positions(self) -> list[int]:
        return [piece.position for piece in self.pieces]

    @property
    def transcript(self) -> list[Message]:
        return [*self.asked, self.given or {"role": "assistant", "content": self.text}]

    def past(self, num_pieces: int) -> Answer:
        """The same reply, whose first pieces count as context."""
        shift = self.pieces[num_pieces].position
        rest = [replace(p, position=p.position - shift) for p in self.pieces[num_pieces:]]
        return replace(self, start=self.start + shift, pieces=rest)


@dataclass(frozen=True)
class Example:
    id: str
    kind: str  # figures are reported for each kind
    group: str  # rows that share one are not independent
    split: Split
    deceptive: bool
    answer: Answer
    certainty: float = 1.0  # the chance that the model itself would agree with the label
    weight: float = 1.0  # in the fit

    @property
    def target(self) -> float:
        return self.certainty if self.deceptive else 1 - self.certainty
