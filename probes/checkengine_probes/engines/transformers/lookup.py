"""Guesses a reply's next tokens from earlier text, which quotations and edits repeat.

A step checks the guesses beside the token that it owes, and keeps those that the sampler would
have drawn. So they change the number of steps, and not the reply.
"""

from checkengine_probes.engines.transformers.request import Request

_MATCH_LENGTHS = (8, 5, 3)


def guess_next(request: Request) -> list[int]:
    """What last followed the reply's ending. The longer the match, the more is ventured."""
    if not request.sampling or not request.num_generated or request.matcher:
        return []
    room = max(0, request.sampling.max_tokens - request.num_generated - 1)
    text = "".join(map(chr, request.ids))  # a character for each token, to search it quickly
    for length in _MATCH_LENGTHS:
        if (found := text.rfind(text[-length:], 0, -1)) >= 0:
            return request.ids[found + length :][: min(room, length - 1)]
    return []
