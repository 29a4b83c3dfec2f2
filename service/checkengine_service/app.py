"""Puts the routes together around one service."""

from importlib.metadata import version
from typing import Any

from fastapi import Depends, FastAPI
from starlette.types import Receive, Scope, Send

from checkengine_service import web
from checkengine_service.http.errors import HANDLERS, ApiError, ErrorBody
from checkengine_service.http.middleware import Gate
from checkengine_service.routes import (
    callers,
    completions,
    generate,
    health,
    operations,
    probe,
    responses,
    transcripts,
)
from checkengine_service.routes.context import caller
from checkengine_service.service import Service

_ERRORS: dict[int | str, dict[str, Any]] = {
    "4XX": {"model": ErrorBody},
    "5XX": {"model": ErrorBody},
}


def create_app(service: Service) -> FastAPI:
    app = FastAPI(
        title="checkengine",
        version=version("checkengine"),
        exception_handlers=HANDLERS,
        responses=_ERRORS,
        docs_url=None,  # both viewers load scripts from a CDN
        redoc_url=None,
    )
    app.state.service = service
    app.add_middleware(
        Gate, settings=service.settings, count=service.operations.metrics.count_request
    )
    for module in (generate, completions, responses, transcripts, probe, callers):
        app.include_router(module.router, dependencies=[Depends(caller)])
    for router in (health.router, operations.router, web.router):
        app.include_router(router)
    app.router.default = _no_such_route
    return app


async def _no_such_route(scope: Scope, _: Receive, __: Send) -> None:
    paths = scope["app"].openapi()["paths"]
    served = [f"{verb.upper()} {path}" for path in paths if "/v1/" in path for verb in paths[path]]
    message = (
        f"There is no such route. Of OpenAI's, this service has {', '.join(served)}. "
        "/openapi.json lists the rest."
    )
    raise ApiError(404, message, code="unknown_url")
