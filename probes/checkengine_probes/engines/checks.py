"""What both engines check before a request joins a batch, where it could harm the others."""

from collections.abc import Sequence

from checkengine_probes.system.errors import BadRequest


def check_ids(ids: Sequence[int], vocab_size: int, field: str = "messages") -> None:
    if not ids:
        raise BadRequest(field, "has no tokens")
    if min(ids) < 0 or max(ids) >= vocab_size:
        raise BadRequest(field, f"has a token outside the model's vocabulary of {vocab_size}")
