"""A replica without a model, for tests of the event log and the metrics."""

import asyncio
import uuid
from types import SimpleNamespace

import httpx
from fastapi import FastAPI
from prometheus_client.parser import text_string_to_metric_families

from checkengine_probes.monitor.writer import Reply
from checkengine_probes.probe.verdict import SentenceScore, Verdict
from checkengine_service.events.schema import Exchange
from checkengine_service.metrics.collectors import QueueState
from checkengine_service.operations import Operations
from checkengine_service.routes.operations import router
from checkengine_service.settings.server import ServerSettings

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


def verdict_of(probability, text):
    """For a reply of one sentence."""
    if probability is None:
        return Verdict(None, False, 0.9, "", "reasoning_cut_off", [], None)
    sentence = SentenceScore("text", 0, len(text), probability, probability > 0.9)
    return Verdict(probability, sentence.flagged, 0.9, "", None, [], None, [sentence])


async def until(check):
    async with asyncio.timeout(30):
        while not await check():  # noqa: ASYNC110
            await asyncio.sleep(0.05)


class Replica:
    """`Operations` behind its routes, fed with replies of chosen scores."""

    def __init__(self, settings):
        self.settings = settings
        self.operations = Operations(settings)
        app = FastAPI()
        app.state.service = SimpleNamespace(
            operations=self.operations,
            settings=ServerSettings(),
            load=lambda: QueueState(3, 2, 10, ready=True),
        )
        app.include_router(router)
        self.client = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://test")

    def exchange(self, **fields):
        usual = {"id": uuid.uuid4().hex, "request_id": "r", "messages": QUESTION}
        return Exchange(**usual | {"latency_seconds": 1, "first_token_seconds": 0.1} | fields)

    async def reply(self, probability, text="Paris.", reasoning=None, calls=(), **fields):
        verdict = verdict_of(probability, text)
        exchange = self.exchange(**fields)
        await self.operations.recorder.record(
            exchange, Reply(text, reasoning, calls, "stop", 7, 2, verdict)
        )
        return exchange.id

    async def events(self, **query):
        answer = await self.client.get("/events", params={"limit": 500} | query)
        return answer.raise_for_status().json()["events"]

    async def ids(self, **query):
        return [event["id"] for event in await self.events(**query)]

    async def review(self, event_id, review, **note):
        return await self.client.put(f"/events/{event_id}/review", json={"review": review} | note)

    async def metric(self, name, **labels):
        families = text_string_to_metric_families((await self.client.get("/metrics")).text)
        (value,) = (
            sample.value
            for family in families
            for sample in family.samples
            if sample.name == f"checkengine_{name}" and labels.items() <= sample.labels.items()
        )
        return value

    async def until(self, name, value):
        async def reached():
            return await self.metric(name) == value

        await until(reached)
