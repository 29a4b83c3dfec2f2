"""Who may call: keys, and the checks that keep other web sites away from a local service."""

import hashlib
import hmac
import ipaddress
import re
from collections.abc import Sequence
from typing import Literal

from pydantic import BaseModel, Field
from starlette.datastructures import Headers

from checkengine_service.http.errors import ApiError
from checkengine_service.settings.server import ServerSettings

# Orchestrators and Prometheus call these by whatever address they know. They hold no user text.
POLLED = {"/healthz", "/readyz", "/metrics"}


class Caller(BaseModel):
    """Who is calling. It holds no secret."""

    name: str = Field(description="The key's, or else made from its hash. Empty without a key.")
    kind: Literal["operator", "client", "none"]
    reads_events: bool


def check_site(settings: ServerSettings, path: str, headers: Headers) -> None:
    """Refuse a page of another site, also one that has pointed its own name at this machine."""
    host, origin = headers.get("host", "localhost").lower(), headers.get("origin")
    allowed = [entry.lower() for entry in settings.allowed_hosts]
    name, names = _without_port(host), {"localhost", settings.host, *map(_without_port, allowed)}
    # Beyond loopback the service may go by any name, and the key keeps a page out.
    any_name = not settings.on_loopback and (settings.needs_key or path in POLLED)
    if not (any_name or name in names or _is_address(name)):
        message = f"The Host header {name!r} is not allowed. Add it to --allowed-hosts."
        raise ApiError(403, message, code="host_not_allowed")
    # The port counts: another local server is another site. A proxy may have rewritten Host.
    if origin is not None and origin.lower().partition("://")[2] not in (host, *allowed):
        message = (
            f"Pages of {origin} may not call this service. If it is yours, see --allowed-hosts."
        )
        raise ApiError(403, message, code="origin_not_allowed")


def identify_caller(settings: ServerSettings, headers: Headers) -> Caller:
    """Raises a 401 if a key is needed and the request has no valid one."""
    key = _bearer(headers)
    if not _is_among(key, settings.all_keys):
        if settings.needs_key:
            raise _unauthorised()
        return Caller(name="", kind="none", reads_events=not settings.all_keys)
    name = settings.key_names.get(key) or f"key-{hashlib.sha256(key.encode()).hexdigest()[:12]}"
    if _is_among(key, settings.operator_key):
        return Caller(name=name, kind="operator", reads_events=True)
    return Caller(name=name, kind="client", reads_events=False)


def check_operator(settings: ServerSettings, headers: Headers) -> None:
    caller = identify_caller(settings, headers)
    if caller.reads_events:
        return
    if caller.kind == "client":
        message = "Events take an operator's key: one of CHECKENGINE_OPERATOR_KEY."
        raise ApiError(403, message, code="operator_only")
    raise _unauthorised()


def _unauthorised() -> ApiError:
    message = "Send a valid key in the header `Authorization: Bearer KEY`."
    return ApiError(401, message, code="invalid_api_key", headers={"WWW-Authenticate": "Bearer"})


def _bearer(headers: Headers) -> str:
    scheme, _, key = headers.get("authorization", "").partition(" ")
    return key.strip() if scheme.lower() == "bearer" else ""


def _is_among(key: str, keys: Sequence[str]) -> bool:
    """Compares digests, and all of them, so that the time taken says nothing of any key."""
    given, *known = (hashlib.sha256(text.encode()).digest() for text in (key, *keys))
    return sum(hmac.compare_digest(given, digest) for digest in known) > 0


def _without_port(host: str) -> str:
    return re.sub(r":\d*\Z", "", host).strip("[]")


def _is_address(name: str) -> bool:
    """An address, unlike a name, cannot be pointed at this machine by someone else."""
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True
