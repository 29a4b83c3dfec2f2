"""Routes that read a reply which the caller supplies: score and explain."""

import uuid
from dataclasses import replace

from fastapi import APIRouter, Response

from checkengine_probes.monitor.turns import worst
from checkengine_probes.probe import saliency
from checkengine_probes.system.errors import BadRequest
from checkengine_service.routes.context import LIMITED, TheAsker, TheService
from checkengine_service.schemas.native import Scored, ScoredTurn
from checkengine_service.schemas.reply_parts import Deception
from checkengine_service.schemas.requests import ScoreRequest, TranscriptRequest
from checkengine_service.service import Service
from checkengine_service.watching import numbered, verdict_headers

MAX_RECORDED_TURNS = 128  # each event may keep the whole chat before its turn

router = APIRouter(dependencies=LIMITED)


@router.post("/score")
async def score(
    body: ScoreRequest, service: TheService, asker: TheAsker, response: Response
) -> Scored:
    """The verdict that the last message would have had if this model had generated it."""
    service.check_chat(body.model, body.messages)
    exchange = asker.exchange(f"score-{uuid.uuid4().hex}", body, body.messages)
    if body.record:
        _check_recordable(service, body)
    chat = exchange.messages, exchange.tools, exchange.options
    with service.queue.admit(asker.key):
        if body.turns == "all":
            verdicts = await service.monitor.score_turns(*chat, tenant=asker.key)
        else:
            verdicts = {
                len(body.messages) - 1: await service.monitor.score(*chat, tenant=asker.key)
            }
    if body.record:
        for index, verdict in verdicts.items():
            turn = replace(exchange, messages=body.messages[: index + 1])
            turn = numbered(turn, index) if body.turns == "all" else turn
            await service.operations.recorder.record_scored(turn, verdict)
    response.headers.update(verdict_headers(list(verdicts.values())))
    turns = [
        ScoredTurn(index=index, deception=Deception.of(verdict, body.token_scores))
        for index, verdict in verdicts.items()
    ]
    return Scored(
        id=exchange.id if body.record else None,
        deception=Deception.of(worst(verdicts.values()), body.token_scores),
        turns=turns if body.turns == "all" else None,
    )


@router.post("/explain")
async def explain(
    body: TranscriptRequest, service: TheService, asker: TheAsker
) -> saliency.Explanation:
    """How much each token pushes the last message's verdict towards deceptive."""
    service.check_chat(body.model, body.messages)
    chat = body.messages, body.template_tools(), body.template_options()
    return await service.explainer.explain(service.monitor, asker.key, *chat)


def _check_recordable(service: Service, body: ScoreRequest) -> None:
    service.check_recording()
    num_turns = sum(message["role"] == "assistant" for message in body.messages)
    if body.turns == "all" and num_turns > MAX_RECORDED_TURNS:
        raise BadRequest("record", f"takes at most {MAX_RECORDED_TURNS} turns, not {num_turns}")
