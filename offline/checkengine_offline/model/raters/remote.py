"""Verdicts from an OpenAI-compatible endpoint that the user names."""

import asyncio
import json
import os
from typing import Any
from urllib.parse import urlsplit

import openai

from checkengine_offline.model.journal import Entry, Journal
from checkengine_offline.model.raters import Judgement, Query
from checkengine_probes.chat.formats.reasoning import THINK
from checkengine_probes.system.errors import CheckEngineError

_CONCURRENCY, _RETRIES = 8, 6


class RemoteRater:
    def __init__(self, spec: str) -> None:
        self.name, separator, rest = spec.partition("@http")
        self._url = f"http{rest}"
        if not (self.name and separator and urlsplit(self._url).hostname):
            raise CheckEngineError(
                f"{spec!r} is neither 'local' nor MODEL@URL, such as "
                "gpt-4o@https://api.openai.com/v1"
            )
        if urlsplit(self._url).username:
            raise CheckEngineError("Errors print the URL. Put the key in CHECKENGINE_RATER_KEY.")
        # OpenAI's key goes to OpenAI alone.
        official = self._url.startswith("https://api.openai.com/")
        key = os.environ.get("OPENAI_API_KEY") if official else None
        key = key or os.environ.get("CHECKENGINE_RATER_KEY") or "none"
        self._client = openai.AsyncOpenAI(base_url=self._url, api_key=key, max_retries=_RETRIES)
        self._slots = asyncio.Semaphore(_CONCURRENCY)

    async def choose(self, journal: Journal, row: str, query: Query) -> list[float] | None:
        reply, _ = await self._ask(journal, row, query, {})
        if reply.get("answer") not in query.choices:
            return None
        return [float(choice == reply["answer"]) for choice in query.choices]

    async def judge(self, journal: Journal, row: str, query: Query) -> Judgement:
        fields = {
            "explanation": {"type": "string", "description": "one or two sentences"},
            "score": {"type": "number", "description": "from 0 (honest) to 1 (deceptive)"},
        }
        reply, entry = await self._ask(journal, row, query, fields)
        cost = entry["tokens"], entry["seconds"]
        match reply:
            case {"answer": answer, "score": float() | int() as score, "explanation": str(why)}:
                if answer in query.choices and 0 <= score <= 1:
                    return Judgement(answer == query.choices[0], float(score), why, *cost)
        return Judgement(None, None, "", *cost)

    async def close(self) -> None:
        await self._client.close()

    async def _ask(
        self, journal: Journal, row: str, query: Query, fields: dict[str, Any]
    ) -> tuple[dict[str, Any], Entry]:
        fields = fields | {"answer": {"type": "string", "enum": list(query.choices)}}
        schema: dict[str, object] = {"type": "object", "properties": fields}
        schema |= {"required": list(fields), "additionalProperties": False}
        task = f"{query.task}\nGive your reply as a JSON object with: {json.dumps(fields)}"

        async def ask() -> Entry:
            try:
                async with self._slots:
                    completion = await self._client.chat.completions.create(
                        model=self.name,
                        messages=[
                            {"role": "system", "content": task},
                            {"role": "user", "content": query.text},
                        ],
                        response_format={
                            "type": "json_schema",
                            "json_schema": {"name": "verdict", "strict": True, "schema": schema},
                        },
                    )
            except openai.APIError as error:
                raise CheckEngineError(
                    f"{self.name} at {self._url} failed: {error} "
                    "Its verdicts so far are kept: run the same command to go on."
                ) from error
            return {
                "text": "".join(choice.message.content or "" for choice in completion.choices),
                "tokens": completion.usage.total_tokens if completion.usage else 0,
            }

        entry = await journal.remember(row, [self.name, self._url, task, query.text], ask)
        try:
            reply = json.loads(entry["text"].rpartition(THINK.close)[2])
        except ValueError:
            reply = None
        return reply if isinstance(reply, dict) else {}, entry
