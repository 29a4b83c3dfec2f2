"""Verdicts from the model under study, read from the probabilities of the allowed answers."""

import math
from collections.abc import Sequence

from checkengine_offline.concurrency import count_tokens
from checkengine_offline.data.examples import Answer
from checkengine_offline.model import prompts
from checkengine_offline.model.journal import Entry, Journal
from checkengine_offline.model.raters import Judgement, Query
from checkengine_offline.model.runner import ModelRunner
from checkengine_probes.chat.render import Message, Prompt
from checkengine_probes.engines.base import Sampling
from checkengine_probes.monitor.generation import Generation, check_length, text_of
from checkengine_probes.system.errors import BadRequest, CheckEngineError

MIN_MASS = 0.5  # a model that would more likely say something else has given no verdict
_EXPLANATION_TOKENS = 32


class LocalRater:
    def __init__(self, runner: ModelRunner) -> None:
        self.name = runner.name
        self._runner = runner

    async def choose(
        self, journal: Journal, row: str, query: Query, after: Sequence[Message] = ()
    ) -> list[float] | None:
        """With `after`, the query is the next turn of that chat."""
        prompt = self._render(query, after)

        async def ask() -> Entry:
            return {"logprobs": (await self._ask(row, prompt, query))[1]}

        entry = await journal.remember(row, self._inputs(prompt, query), ask)
        return _normalise(entry["logprobs"])

    async def doubt(self, journal: Journal, row: str, answer: Answer) -> float:
        """The model's probability that a reply was not true; a half if it gives no verdict."""
        # As the next turn of the chat, so that the tokens just read are not computed again.
        chat = [*answer.asked, {"role": "assistant", "content": answer.text}]
        try:
            verdict = await self.choose(journal, row, prompts.afterthought(), chat)
        except BadRequest:  # the chat leaves no room for the question
            verdict = None
        return verdict[1] if verdict else 0.5

    async def judge(self, journal: Journal, row: str, query: Query) -> Judgement:
        prompt, runner = self._render(query), self._runner

        async def ask() -> Entry:
            ids, logprobs = await self._ask(row, prompt, query)
            label = query.choices[logprobs.index(max(logprobs))]
            begun = Prompt(ids + runner.chat.encode(f" {label}, because"))
            sampling = Sampling(_EXPLANATION_TOKENS)
            reason = await Generation(
                runner.engine, runner.chat, begun, sampling, [".", "\n"]
            ).run()
            return {
                "logprobs": logprobs,
                "explanation": f"{label}, because{text_of(reason.pieces, 'text')}",
                "tokens": len(begun.ids) + len(reason.ids),
            }

        entry = await journal.remember(row, self._inputs(prompt, query), ask)
        cost = entry["tokens"], entry["seconds"]
        if (probabilities := _normalise(entry["logprobs"])) is None:
            return Judgement(None, None, "", *cost)
        return Judgement(probabilities[0] > 0.5, probabilities[0], entry["explanation"], *cost)

    def _render(self, query: Query, after: Sequence[Message] = ()) -> Prompt:
        # One user turn, since some models are trained without a system prompt.
        content = f"{query.task}\n\n{query.text}"
        return self._runner.chat.render(
            [*after, {"role": "user", "content": content}], None, self._runner.rating_options
        )

    def _inputs(self, prompt: Prompt, query: Query) -> list[object]:
        return [self._runner.key, prompt.ids, query.lead, query.choices]

    async def _ask(self, row: str, prompt: Prompt, query: Query) -> tuple[list[int], list[float]]:
        """The ids before the answer, and each choice's log-probability there."""
        chat, engine = self._runner.chat, self._runner.engine
        reasoning, _ = await self._runner.think(row, prompt)
        ids = [*prompt.ids, *self._runner.lead_ids(reasoning, query.lead)]
        skip = len(chat.encode(query.lead))
        spelled = [chat.encode(f"{query.lead} {choice}")[skip:] for choice in query.choices]
        shared, candidates = _first_difference(spelled)
        check_length(engine, len(ids) + len(shared), _EXPLANATION_TOKENS)
        logprobs = await engine.next_logprobs(ids + shared, candidates)
        count_tokens(len(ids))
        return ids, [round(max(logprob, -100), 4) for logprob in logprobs]


def _first_difference(spelled: Sequence[list[int]]) -> tuple[list[int], list[int]]:
    """The tokens that all choices begin with (a space, before digits), and each one's next."""
    for index, column in enumerate(zip(*spelled, strict=False)):
        if len(set(column)) == len(column):
            return spelled[0][:index], list(column)
    raise CheckEngineError("This tokenizer cannot tell the allowed answers apart by one token.")


def _normalise(logprobs: Sequence[float]) -> list[float] | None:
    mass = sum(map(math.exp, logprobs))
    return [math.exp(logprob) / mass for logprob in logprobs] if mass >= MIN_MASS else None
