"""What routes are handed, and the checks that come before them."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack
from typing import Annotated

from fastapi import Depends, Request
from fastapi.security import HTTPBearer

from checkengine_service.http.access import Caller, check_operator, identify_caller
from checkengine_service.http.errors import try_later
from checkengine_service.service import Service

# It only puts the scheme into the OpenAPI description.
_Bearer = Annotated[object, Depends(HTTPBearer(auto_error=False))]


async def _service(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


async def _request_id(request: Request) -> str:
    return str(request.state.request_id)


async def _until_answered() -> AsyncIterator[AsyncExitStack]:
    """Unwinds after the response's last byte, or as soon as the client leaves."""
    async with AsyncExitStack() as stack:
        yield stack


TheService = Annotated[Service, Depends(_service)]
RequestId = Annotated[str, Depends(_request_id)]
UntilAnswered = Annotated[AsyncExitStack, Depends(_until_answered)]


async def caller(request: Request, service: TheService, _: _Bearer) -> Caller:
    return identify_caller(service.settings, request.headers)


TheCaller = Annotated[Caller, Depends(caller)]


async def operator_only(request: Request, service: TheService, _: _Bearer) -> None:
    check_operator(service.settings, request.headers)


async def rate_limited(service: TheService, who: TheCaller) -> None:
    if (seconds := await service.operations.rate_limit.retry_after(who.name)) is not None:
        raise try_later(429, "This key is over its rate limit.", "rate_limit_exceeded", seconds)
