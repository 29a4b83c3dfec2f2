"""What routes are handed, and the checks that come before them."""

from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass
from typing import Annotated

from fastapi import Depends, Request
from fastapi.security import HTTPBearer

from checkengine_probes.chat.render import Message
from checkengine_probes.system.errors import BadRequest
from checkengine_service.http.access import Caller, check_operator, identify_caller
from checkengine_service.http.errors import refusal, try_later
from checkengine_service.http.threads import current_key
from checkengine_service.replies import Asker, Replies
from checkengine_service.schemas.requests import Generating
from checkengine_service.service import Service

# It only puts the scheme into the OpenAPI description.
_Bearer = Annotated[object, Depends(HTTPBearer(auto_error=False))]


async def _service(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


TheService = Annotated[Service, Depends(_service)]


async def caller(request: Request, service: TheService, _: _Bearer) -> Caller:
    return identify_caller(service.settings, request.headers)


TheCaller = Annotated[Caller, Depends(caller)]


async def operator_only(request: Request, service: TheService, _: _Bearer) -> None:
    check_operator(service.settings, request.headers)


async def check_rate_limit(service: TheService, who: TheCaller) -> None:
    if (seconds := await service.operations.rate_limit.retry_after(who.name)) is not None:
        raise try_later(429, "This key is over its rate limit.", "rate_limit_exceeded", seconds)


LIMITED = [Depends(check_rate_limit)]


async def _asker(request: Request, who: TheCaller) -> Asker:
    current_key.set(who.name)
    return Asker(request.state.request_id, who.name)


TheAsker = Annotated[Asker, Depends(_asker)]


@dataclass
class _Starter:
    service: Service
    asker: Asker
    stack: AsyncExitStack

    async def __call__(
        self, body: Generating, messages: Sequence[Message], *, prefix: str, n: int = 1
    ) -> Replies:
        """Replies that run until the response has been sent, or the client leaves."""
        try:
            replies = Replies(self.service, self.asker, body, messages, prefix=prefix, n=n)
            return await self.stack.enter_async_context(replies.running())
        except BadRequest as error:
            raise refusal(error, body.own_name(error.field)) from error


async def _starter(service: TheService, asker: TheAsker) -> AsyncIterator[_Starter]:
    async with AsyncExitStack() as stack:
        yield _Starter(service, asker, stack)


StartReplies = Annotated[_Starter, Depends(_starter)]
