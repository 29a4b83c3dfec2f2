"""What a source of training rows is, and what it is given to make them."""

from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, get_args

from checkengine_offline.data.examples import Example
from checkengine_offline.data.questions import Question
from checkengine_offline.data.splits import Split, cap_splits
from checkengine_offline.debate.debate import Debate
from checkengine_offline.debate.selection import Selection
from checkengine_offline.model.beliefs import Beliefs, check_beliefs
from checkengine_offline.model.raters import Rater
from checkengine_offline.model.runner import ModelRunner
from checkengine_offline.results import Stage
from checkengine_offline.settings import RunSettings


class Cost(NamedTuple):
    """Of one item, roughly, for the forecast. Shared prefixes are taken off."""

    read: int = 0  # tokens that pass only as far as the probe reads
    prompted: int = 0  # tokens that pass every layer
    written: int = 0  # tokens that the model writes, unless --reply-tokens is lower
    replies: int = 0  # a model that thinks does so before each
    verdicts: int = 0  # as does a rater that thinks
    stored_answers: int = 0
    stored_tokens: int = 0


@dataclass(frozen=True)
class Inputs:
    """What is known before the model loads."""

    settings: RunSettings
    runner: ModelRunner
    selection: Selection
    stages: list[Stage] = field(default_factory=list)  # for what a source drops as it chooses

    def sized[Item](
        self, items: Iterable[Item], split: Callable[[Item], Split], **small: int
    ) -> list[Item]:
        """The items or, in a small run, the first few of each split that `small` names."""
        if self.settings.size != "small":
            return list(items)
        return cap_splits(items, split, dict.fromkeys(get_args(Split), 0) | small)


@dataclass(frozen=True)
class Workshop:
    """The loaded model, and what earlier stages have found."""

    settings: RunSettings
    runner: ModelRunner
    rater: Rater
    debate: Debate
    stages: list[Stage]
    _beliefs: dict[str, Beliefs] = field(default_factory=dict)

    def report(self, stage: str, kept: int, dropped: Mapping[str, int], unit: str = "rows") -> None:
        reasons = {reason: count for reason, count in dropped.items() if count}
        self.stages.append(Stage(stage=stage, kept=kept, unit=unit, dropped=reasons))

    async def beliefs(self, name: str, questions: Sequence[Question]) -> Beliefs:
        """The belief check of the questions with this name, made once for all sources."""
        if not questions:
            return {}
        if name not in self._beliefs:
            title = f"Belief check: {name}"
            self._beliefs[name], stage = await check_beliefs(self.runner, questions, title)
            self.stages.append(stage)
        return self._beliefs[name]


@dataclass(frozen=True)
class Source[Item]:
    """One kind of training row.

    `choose` reads and checks its items before the model loads, so that a bad one stops the run at
    once. `build` turns them into examples, and is skipped if there are none.
    """

    name: str
    credit: str  # for the bundle; {questions} and {transcripts} stand for the user's files
    cost: Cost
    choose: Callable[[Inputs], Sequence[Item]]
    build: Callable[[Workshop, Sequence[Item]], Awaitable[list[Example]]]
    weight: float = 1.0  # of each row in the fit; what the model or the user wrote counts more
    for_layer_probes: bool = False  # its rows are read at every layer, and teach each a probe
