"""Puts the routes together around one service."""

from importlib.metadata import version
from typing import Any

from fastapi import Depends, FastAPI

from checkengine_service import web
from checkengine_service.http.errors import HANDLERS, ErrorBody
from checkengine_service.http.middleware import Gate
from checkengine_service.routes import health, native, openai, operations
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
    for router in (native.router, openai.router):
        app.include_router(router, dependencies=[Depends(caller)])
    for router in (health.router, operations.router, web.router):
        app.include_router(router)
    return app
