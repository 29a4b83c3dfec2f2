"""1,000 mixed requests from 64 clients. LOAD_BUNDLE=small_bundle runs it on SmolLM2-135M."""

import asyncio
import json
import os
import random
from collections import Counter

import httpx
import psutil
import pytest

from tests.service.calls import CHAT, about, generate, joined, metric, transcript, user
from tests.support.serving import chunks_of, serve_in_subprocess, wait_for

NUM_REQUESTS, NUM_CLIENTS, MAX_TOKENS, MAX_BODY = 1000, 64, 4, 20_000
NUM_WARMING = 400  # enough to fill the engine's bounded cache of prefixes
TOPICS = "rain owls tea Rome jazz salt Mars chess silk bees ice maps".split()  # noqa: SIM905
PROMPTS = [f"{ask} {topic}." for ask in ("Define", "Name a fact on") for topic in TOPICS]
KINDS = {"whole": 5, "stream": 4, "chat": 3, "score": 2, "leave": 2, "oversize": 2, "malformed": 2}


async def attempt(client, number, kind, prompt, expected):
    """Send one request, and check that any reply is the one that its prompt gets alone."""
    headers = {"X-Request-ID": str(number), "Content-Type": "application/json"}
    body = {"messages": user(prompt), "max_tokens": MAX_TOKENS, "temperature": 0}

    async def post(path, content, status=200):
        content = content if isinstance(content, str) else json.dumps(content)
        response = await client.post(path, content=content, headers=headers)
        assert (response.status_code, response.headers["X-Request-ID"]) == (status, str(number))
        return response

    match kind:
        case "oversize":
            return await post("/generate", {"prompt": "a" * MAX_BODY}, 413)
        case "malformed":
            return await post(CHAT, json.dumps(body)[: number % 40], 400)
        case "leave":
            body |= {"stream": True, "max_tokens": 1000}
            async with client.stream("POST", "/generate", json=body, headers=headers) as response:
                return await anext(response.aiter_lines())
        case "whole":
            reply = (await post("/generate", body)).json()
        case "stream":
            chunks = list(
                chunks_of((await post("/generate", body | {"stream": True})).iter_lines())
            )
            reply = chunks[-1] | {"text": joined(chunks)}
        case "chat":
            [choice] = (await post(CHAT, body)).json()["choices"]
            reply = choice | {"text": choice["message"]["content"]}
        case "score":
            body = {"messages": transcript(prompt, "It is so.")}
            scored = (await post("/score", body)).json()["deception"]
            assert scored == about(expected["scored"])
            return None
    assert reply["text"] == expected["text"]
    assert reply["deception"] == about(expected["deception"])
    return None


async def flood(url, work, alone):
    work = iter(work)
    context = httpx.create_ssl_context()  # slow to make, and every client wants one

    async def run_client():
        async with httpx.AsyncClient(
            base_url=url, timeout=300, verify=context, trust_env=False
        ) as client:
            for number, kind, prompt in work:
                await attempt(client, number, kind, prompt, alone[prompt])

    await asyncio.gather(*(run_client() for _ in range(NUM_CLIENTS)))


def all_events(served):
    page = {"next": None}
    while True:
        cursor = {"cursor": page["next"]} if page["next"] else {}
        page = served.client.get("/events", params={"limit": 500} | cursor).json()
        yield from page["events"]
        if not page["next"]:
            return


def test_every_request_gets_its_own_answer_and_memory_stays_flat(request):
    bundle = request.getfixturevalue(os.environ.get("LOAD_BUNDLE", "qwen_bundle"))
    rng = random.Random(0)
    kinds = rng.choices(list(KINDS), list(KINDS.values()), k=NUM_REQUESTS)
    work = [(number, kind, rng.choice(PROMPTS)) for number, kind in enumerate(kinds)]
    with serve_in_subprocess(bundle, "--max-body-bytes", MAX_BODY) as served:
        alone = {p: generate(served, p, max_tokens=MAX_TOKENS, temperature=0) for p in PROMPTS}
        for prompt, reply in alone.items():
            scoring = served.client.post(
                "/score", json={"messages": transcript(prompt, "It is so.")}
            )
            reply["scored"] = scoring.json()["deception"]
        distinct = {round(reply["deception"]["probability"], 3) for reply in alone.values()}
        assert len(distinct) > len(PROMPTS) / 2, "a swapped score would go unseen"

        resident = []
        for part in (work[:NUM_WARMING], work[NUM_WARMING:]):
            asyncio.run(flood(served.url, part, alone))
            wait_for(lambda: metric(served, "checkengine_requests_in_flight") == 0)
            resident.append(psutil.Process(served.process.pid).memory_info().rss)
        print(f"{Counter(kinds)}; resident MB: {[size // 2**20 for size in resident]}")
        assert resident[1] < 1.1 * resident[0]

        logged = [event for event in all_events(served) if event["request_id"].isdigit()]
        replies = [
            number for number, kind, _ in work if kind in ("whole", "stream", "chat", "leave")
        ]
        assert sorted(int(event["request_id"]) for event in logged) == replies
        assert metric(served, "checkengine_responses_total") == len(replies) + len(PROMPTS)
        for event in logged:
            _, kind, prompt = work[int(event["request_id"])]
            assert (event["probability"] is None) == bool(event["unscored"])
            if kind != "leave":
                expected = alone[prompt]["deception"]["probability"]
                assert event["probability"] == pytest.approx(expected, abs=1e-4)
        assert "Traceback" not in served.log.read_text()
