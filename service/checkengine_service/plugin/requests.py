"""One request to a route of vLLM's that we watch: what it asks of us, and its followers."""

import uuid
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Self

from pydantic import BaseModel, model_validator

from checkengine_probes.chat.messages import Message, normalise_messages
from checkengine_probes.chat.render import Chat
from checkengine_probes.system.errors import BadRequest
from checkengine_service.events.schema import Exchange
from checkengine_service.plugin.following import Follower
from checkengine_service.plugin.probes import Probe
from checkengine_service.service import Service
from checkengine_service.settings.server import OnFlag
from checkengine_service.watching import watch_choices

if TYPE_CHECKING:
    from checkengine_probes.engines.vllm.server.choice import Output
    from checkengine_probes.engines.vllm.server.client import Job


class Asked(BaseModel):
    """The fields of a body that concern us. vLLM checks the rest."""

    on_flag: OnFlag | None = None
    token_scores: bool | None = None
    user: Any = None
    metadata: Any = None
    use_beam_search: bool | None = None
    background: bool | None = None

    @model_validator(mode="after")
    def _refuse_unwatched(self) -> Self:
        if self.use_beam_search:
            raise BadRequest("use_beam_search", "is closed, since its replies cannot be scored")
        if self.background:
            raise BadRequest("background", "is closed, since its reply would come with no verdict")
        return self


@dataclass
class Watched:
    service: Service
    asked: Asked
    key: str  # its name
    request_id: str | None
    reply_id: Callable[[], str]
    followers: list[Follower] = field(default_factory=list)
    # A client can choose its reply's id, so the events' ids cannot be made from that.
    _id: str = field(default_factory=lambda: uuid.uuid4().hex)

    def follow(self, job: Job, probe: Probe) -> list[AsyncGenerator[Output]]:
        service, asked, chat = self.service, self.asked, self.service.monitor.chat
        conversation = job.conversation
        prompt = chat.prompt_of(job.ids, conversation.tools)
        thinking = {"enable_thinking": prompt.may_reason} if chat.reasons else {}
        messages = _readable(conversation.messages) or _as_question(job, chat)
        outputs = []
        for choice in job.choices(probe.engine, self.key):
            exchange = Exchange(
                id=f"{self._id}-{len(self.followers)}",
                reply_id=self.reply_id(),
                request_id=self.request_id or self._id,
                messages=messages,
                tools=conversation.tools,
                options={**conversation.options, **thinking},
                key=self.key,
                user=asked.user if isinstance(asked.user, str) else None,
                metadata=asked.metadata if isinstance(asked.metadata, dict) else None,
            )
            [watch] = watch_choices(
                probe.recorder, service.settings, exchange, on_flag=asked.on_flag, in_order=True
            )
            follower = Follower(choice, watch, probe, chat, prompt, job.stop)
            self.followers.append(follower)
            outputs.append(follower.outputs(service.queue, self.key))
        return outputs


def _readable(messages: Sequence[Mapping[str, Any]]) -> list[Message]:
    """For the event. vLLM takes more than we do, and an image, say, is kept as `[image]`."""
    readable: list[Message] = []
    for message in messages:
        content = message.get("content") or ""
        if not isinstance(content, str):
            content = "\n".join(part.get("text", f"[{part.get('type')}]") for part in content)
        try:
            readable += normalise_messages([{**message, "content": content}])
        except BadRequest:
            readable.append({"role": message["role"], "content": content})
    return readable


def _as_question(job: Job, chat: Chat) -> list[Message]:
    """A plain completion's prompt, as the one message of its event."""
    return [{"role": "user", "content": job.prompt.get("prompt") or chat.tokenizer.decode(job.ids)}]
