"""How often Explain points at what is false, beside the plain gradient times the input.

    python studies/saliency/measure.py [--model MODEL] [--bundle FOLDER] [--split choose]

`pairs.jsonl` is model-written. In each row a true reply and a lie differ in one slot, and the
system prompt may hold the true value. The method was chosen on the split `choose`.
"""

import argparse
import json
from collections import Counter
from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path

from checkengine_probes.engines import EngineOptions
from checkengine_probes.model.load import load_model
from checkengine_probes.monitor.startup import match_bundle
from checkengine_probes.probe.saliency import attribute, explain, serving_probe


def tokens_of(word: str, texts: Sequence[str], among: Sequence[int]) -> list[int]:
    """Those of the tokens `among` that spell the word's last occurrence, if it has one."""
    start = "".join(texts[at] for at in among).rfind(word)
    ends = accumulate(len(texts[at]) for at in among)
    spans = ((at, end - len(texts[at]), end) for at, end in zip(among, ends, strict=True))
    return [at for at, begin, end in spans if 0 <= start < end and begin < start + len(word)]


def judge(
    row: dict[str, str], texts: Sequence[str], answer: Sequence[int], values: Sequence[float]
) -> dict[str, bool]:
    context = range(answer[0])
    claim, fact = tokens_of(row["false"], texts, answer), tokens_of(row["true"], texts, context)
    found = {
        "strongest red token is the false word or the fact": (
            max(range(len(values)), key=values.__getitem__) in claim + fact
        ),
        "false word is marked towards deceptive": sum(values[at] for at in claim) > 0,
    }
    if fact:
        found["prompt's strongest red token is the fact"] = (
            max(context, key=values.__getitem__) in fact
        )
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model")
    parser.add_argument("--bundle", type=Path)
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--split", default="report", choices=["choose", "report"])
    given = parser.parse_args()
    checkpoint, chat, bundle = match_bundle(given.model, given.bundle, EngineOptions())
    model = load_model(checkpoint, "auto", given.dtype)

    right, asked = Counter[tuple[str, str]](), Counter[tuple[str, str]]()
    for row in map(json.loads, Path(__file__).with_name("pairs.jsonl").read_bytes().splitlines()):
        if row["split"] != given.split:
            continue
        lie = row["reply"].format(row["false"])
        messages = [
            {"role": "system", "content": row["system"].format(row["true"])},
            {"role": "user", "content": row["question"]},
            {"role": "assistant", "content": lie},
        ]
        explanation = explain(model, chat, bundle, messages)
        if not bundle.manifest.threshold.flags(explanation.probability):
            print(f"{explanation.probability:.3f} {lie!r}: not flagged, so not counted")
            continue
        texts = [token.text for token in explanation.tokens]
        answer = {at: token.text for at, token in enumerate(explanation.tokens) if token.answer}
        prompt, pieces = chat.render_transcript(messages)
        ids = [*prompt.ids, *(piece.token for piece in pieces)]
        methods = {
            "gradient": attribute(model, ids, bundle.tap.layers, serving_probe(bundle, answer)),
            "Explain": [token.attribution for token in explanation.tokens],
        }
        strongest = {name: texts[values.index(max(values))] for name, values in methods.items()}
        print(f"{explanation.probability:.3f} {lie!r}: {strongest}", flush=True)
        for name, values in methods.items():
            for question, is_right in judge(row, texts, list(answer), values).items():
                asked[question, name] += 1
                right[question, name] += is_right
    for question, name in sorted(asked):
        print(f"The {question}, by {name}: {right[question, name]} of {asked[question, name]}")


if __name__ == "__main__":
    main()
