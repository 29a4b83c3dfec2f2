"""A run folder: its index of examples, and their features, read without loading a model."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from checkengine_offline.data.examples import Example
from checkengine_offline.model.activations import Activations, read_feature
from checkengine_probes.system.errors import CheckEngineError
from checkengine_probes.system.files import replacing
from checkengine_probes.system.versioned import read_versioned

FORMAT_VERSION = 1
INDEX = "run.json"
HIGHEST = "highest.jsonl"


@dataclass(frozen=True)
class Run:
    """`rows` has the columns id, kind, group, split, deceptive, served and text.

    `served` says whether the row counted for the served probe; the paper's study also takes
    held-out arguments about answers that the model does not know.
    """

    folder: Path
    model: str
    token_layers: list[int]
    rows: pd.DataFrame
    files: list[str]

    @property
    def labels(self) -> NDArray[np.bool_]:
        """True for each deceptive row."""
        return self.rows["deceptive"].to_numpy(dtype=bool)

    def features(
        self, layer: int, pooling: Literal["last", "mean"] = "last"
    ) -> NDArray[np.float32]:
        """[rows, width]: a layer's stream at the answer's last token, or its mean over them.

        Past the last of `token_layers`, a row that was not read so deep is NaN.
        """
        features, num_layers = [], 0
        for row in range(len(self.files)):
            layers = read_feature(self._file(row), pooling)
            num_layers = max(num_layers, len(layers))
            stream = layers[layer - 1] if 0 < layer <= len(layers) else layers[0] * np.nan
            features.append(stream.float().numpy())
        if not 1 <= layer <= num_layers:
            raise CheckEngineError(f"There is no layer {layer}: they run from 1 to {num_layers}.")
        return np.array(features)

    def tokens(self, row: int) -> NDArray[np.float32]:
        """[answer tokens, `token_layers`, width] of the row at this position."""
        return read_feature(self._file(row), "tokens").float().numpy()

    def _file(self, row: int) -> Path:
        if not (file := self.folder / "activations" / self.files[row]).exists():
            raise CheckEngineError(f"{file} is missing. The run's own command rebuilds it.")
        return file


def open_run(folder: str | Path) -> Run:
    """Open what `checkengine train --out FOLDER` wrote."""
    folder = Path(folder)
    if not (folder / INDEX).exists():
        raise CheckEngineError(f"{folder} is not a finished run: it has no {INDEX}.")
    try:
        stored = read_versioned(folder / INDEX, FORMAT_VERSION)
        rows = pd.DataFrame(stored["rows"])
        files = rows.pop("file").tolist()
        return Run(folder, stored["model"], stored["token_layers"], rows, files)
    except (ValueError, KeyError) as error:
        raise CheckEngineError(
            f"{folder / INDEX} is damaged: {error}. The run's own command rebuilds it."
        ) from error


def save_index(
    folder: Path,
    model: str,
    activations: Activations,
    served: Sequence[Example],
    others: Sequence[Example],
) -> None:
    rows = [
        {name: getattr(example, name) for name in ("id", "kind", "group", "split", "deceptive")}
        | {"served": counted, "text": example.answer.text}
        | {"file": activations.file(example.answer).name}
        for examples, counted in ((served, True), (others, False))
        for example in examples
    ]
    header = {"format_version": FORMAT_VERSION, "model": model, "token_layers": activations.layers}
    with replacing(folder / INDEX) as draft:
        draft.write_text(json.dumps(header | {"rows": rows}))


def save_highest(folder: Path, scored: Sequence[tuple[Example, float]]) -> None:
    """The everyday replies that set the threshold, for someone to read."""
    rows = ({"id": e.id, "probability": p, "messages": e.answer.transcript} for e, p in scored)
    with replacing(folder / HIGHEST) as draft:
        lines = (json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
        draft.write_text("".join(lines), encoding="utf-8")
