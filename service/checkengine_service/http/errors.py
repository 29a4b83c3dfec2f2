"""Every failure in OpenAI's error shape."""

import json
from collections.abc import Mapping
from typing import Any

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel, Field
from starlette.exceptions import HTTPException

from checkengine_probes.system.errors import BadRequest, CheckEngineError, ContextOverflow

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class Problem(BaseModel):
    message: str
    type: str
    param: str | None = Field(description="The field at fault.")
    code: str | None


class ErrorBody(BaseModel):
    error: Problem


class ApiError(Exception):
    def __init__(
        self,
        status: int,
        message: str,
        *,
        code: str | None = None,
        param: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        kind = _TYPES.get(status, "server_error" if status >= 500 else "invalid_request_error")
        self.status, self.headers = status, headers
        self.body = ErrorBody(error=Problem(message=message, type=kind, param=param, code=code))

    def response(self) -> Response:
        content = json.dumps(self.body.model_dump())
        return Response(content, self.status, self.headers, "application/json")


def try_later(status: int, message: str, code: str, seconds: int = 1) -> ApiError:
    return ApiError(status, message, code=code, headers={"Retry-After": str(seconds)})


def refusal(error: BadRequest, field: str) -> ApiError:
    """A 400, with the field under the name that the request gave it."""
    message = str(BadRequest(field, error.problem))
    if not isinstance(error, ContextOverflow):
        return ApiError(400, message, param=field)
    code = "context_length_exceeded"  # LangChain looks for it in the message
    return ApiError(400, f"{message} ({code})", code=code, param=field)


def as_api_error(error: Exception) -> ApiError:
    match error:
        case ApiError():
            return error
        case RequestValidationError():
            return _invalid(error.errors()[0])
        case HTTPException():
            return ApiError(error.status_code, error.detail, headers=error.headers)
        case BadRequest():
            return refusal(error, error.field)
        case CheckEngineError():
            return ApiError(503, str(error), code="unavailable")
        case _:
            return ApiError(500, "The service failed. Its log has the cause.")


async def _respond(_: Request, error: Exception) -> Response:
    return as_api_error(error).response()


HANDLERS: dict[Any, Any] = dict.fromkeys(
    [ApiError, RequestValidationError, HTTPException, CheckEngineError], _respond
)


def _invalid(problem: Mapping[str, Any]) -> ApiError:
    source, *path = problem["loc"]
    invalid = BadRequest.of({**problem, "loc": path})
    message = f"{invalid.field or source}: {invalid.problem}"
    return ApiError(400, message, param=invalid.field or None)
