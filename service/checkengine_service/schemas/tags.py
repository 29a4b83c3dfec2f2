"""What a caller says about a request, which its events keep. The bounds are OpenAI's."""

import json

from checkengine_probes.system.errors import BadRequest

MAX_PAIRS, MAX_NAME_LENGTH, MAX_VALUE_LENGTH = 16, 64, 512


def checked_user(user: object) -> str | None:
    return None if user is None else _text(user, "user")


def checked_metadata(metadata: object) -> dict[str, str]:
    """Its pairs, with any value that is not text written as JSON."""
    if metadata is None:
        return {}
    if not isinstance(metadata, dict) or len(metadata) > MAX_PAIRS:
        raise BadRequest("metadata", f"must be an object of at most {MAX_PAIRS} pairs")
    if any(len(name) > MAX_NAME_LENGTH for name in metadata):
        raise BadRequest("metadata", f"has a name of over {MAX_NAME_LENGTH} characters")
    return {name: _text(value, f"metadata.{name}") for name, value in metadata.items()}


def _text(value: object, field: str) -> str:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    if len(text) > MAX_VALUE_LENGTH:
        raise BadRequest(field, f"is over {MAX_VALUE_LENGTH} characters")
    return text
