"""Liveness and readiness, which need no key."""

from typing import Any

from fastapi import APIRouter, Response

from checkengine_service.routes.context import TheService
from checkengine_service.schemas.native import Health

router = APIRouter()
_MAY_FAIL: dict[int | str, dict[str, Any]] = {503: {"model": Health}}


@router.get("/healthz", responses=_MAY_FAIL)
async def healthz(service: TheService, response: Response) -> Health:
    """200 from the moment the port opens; 503 once only a restart can help."""
    health = service.health()
    response.status_code = 503 if health.status == "dead" else 200
    return health


@router.get("/readyz", responses=_MAY_FAIL)
async def readyz(service: TheService, response: Response) -> Health:
    """200 only while requests are welcome."""
    health = service.health()
    response.status_code = 200 if health.status == "ok" else 503
    return health
