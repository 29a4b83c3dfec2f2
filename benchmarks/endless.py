"""`checkengine` with replies that run to their length limit, as vLLM's do with `ignore_eos`."""

from checkengine.cli import main
from checkengine_probes.chat.render import Chat


def ignore_end_of_turn() -> None:
    setattr(Chat, "stop_ids", property(lambda _: frozenset(), lambda *_: None))  # noqa: B010


if __name__ == "__main__":
    ignore_end_of_turn()
    main()
