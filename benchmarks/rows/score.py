"""What `checkengine score` does once the model is loaded, against a padded batch loop."""

import json
import tempfile
from functools import partial
from pathlib import Path

from benchmarks.harness import SMALL, Options, Row, race
from benchmarks.inputs import draws, transcript
from benchmarks.plain import Plain, by_length
from benchmarks.probe import monitor_for
from checkengine_offline.audit.score import write_scores
from checkengine_offline.data.transcripts import read_transcripts


def measure(options: Options) -> list[Row]:
    model, (rounds, count) = options.model_or(SMALL), options.size((4, 250), (1, 20))
    with monitor_for(model) as (monitor, runner), tempfile.TemporaryDirectory() as folder:
        plain, out = Plain(model), Path(folder, "scores.jsonl")
        files = [Path(folder, f"{number}.jsonl") for number in range(rounds + 1)]
        for number, file in enumerate(files):
            rng = draws(options, number)
            rows = ({"messages": transcript(rng)} for _ in range(count if number else 4))
            file.write_text("".join(json.dumps(row) + "\n" for row in rows))

        def ours(number: int) -> int:
            total = sum(1 for _ in read_transcripts(files[number]))
            with out.open("w") as sink:
                transcripts = read_transcripts(files[number])
                tally = runner.run(write_scores(monitor, transcripts, total, sink, False))
            return tally.rows - tally.unscored.total()

        def theirs(sort: bool, number: int) -> int:
            chats = [
                json.loads(line)["messages"] for line in files[number].read_bytes().splitlines()
            ]
            exchanges = [(plain.prompt(c[:-1]), plain.encode(c[-1]["content"])) for c in chats]
            scores = plain.score(by_length(exchanges) if sort else exchanges, monitor.bundle.tap)
            out.write_text(json.dumps(scores))
            return len(scores)

        speed, padded, tuned = race([ours, partial(theirs, False), partial(theirs, True)], rounds)
    work, unit = f"`checkengine score`, {rounds * count:,} transcripts", "transcripts/s"
    return [
        Row(work, unit, speed, model, "a padded batch loop", padded, at_least=2),
        Row(work, unit, speed, model, "that loop, sorted by length", tuned),
    ]
