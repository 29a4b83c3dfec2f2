"""`checkengine` with replies that run to their length limit, as vLLM's do with `ignore_eos`."""

import os
from unittest.mock import patch

from checkengine.cli import main
from checkengine_probes.chat.render import Chat
from checkengine_probes.engines.transformers import scheduler

WITH_LOOKUP = "BENCHMARK_WITH_LOOKUP"  # a variable, for replies that end before they would repeat


def ignore_end_of_turn() -> None:
    setattr(Chat, "stop_ids", property(lambda _: frozenset(), lambda *_: None))  # noqa: B010


if __name__ == "__main__":
    ignore_end_of_turn()
    # Such replies repeat themselves, which would flatter prompt lookup.
    if WITH_LOOKUP not in os.environ:
        patch.object(scheduler, "guess_next", lambda _: []).start()
    main()
