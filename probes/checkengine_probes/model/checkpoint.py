"""A model's files, and what they say about it before any weight is loaded."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoConfig,
    AutoTokenizer,
    PreTrainedConfig,
    TokenizersBackend,
)

from checkengine_probes.model.hub import download_model
from checkengine_probes.system.errors import CheckEngineError
from checkengine_probes.system.memory import is_out_of_memory

_ROWS_SAMPLED = 4
_ROUND_TRIP = "Paris is the capital of France.\nAnd 2 + 2 is 4."


@dataclass(frozen=True)
class Checkpoint:
    name: str
    path: Path

    @cached_property
    def config(self) -> PreTrainedConfig:
        """The language model's, which a multimodal checkpoint nests inside its own."""
        with self._reading("the config"):
            return self._outer_config.get_text_config()

    @property
    def is_nested(self) -> bool:
        return self.config is not self._outer_config

    @property
    def is_causal_lm(self) -> bool:
        """False for multimodal models, such as Mistral 3, that transformers lists only as such."""
        return type(self._outer_config) in MODEL_FOR_CAUSAL_LM_MAPPING or not self.is_nested

    @cached_property
    def generation_config(self) -> dict[str, Any]:
        if not (file := self.path / "generation_config.json").exists():
            return {"eos_token_id": self._stated("eos_token_id")}
        with self._reading(file.name):
            return dict(json.loads(file.read_bytes()))

    @property
    def quantization(self) -> str | None:
        settings = self._stated("quantization_config")
        return str(settings.get("quant_method", "unnamed")) if settings else None

    @cached_property
    def fingerprint(self) -> str:
        """A hash of rows from every tensor that shapes the residual stream.

        It survives a move, resharding and upcasting, and changes with fine-tuning.
        """
        return self._fingerprint_of(self._weight_files)

    def has_fingerprint(self, recorded: str) -> bool:
        """Bundles up to format 2 hashed every safetensors file in the folder, loaded or not."""
        if recorded == self.fingerprint:
            return True
        return recorded == self._fingerprint_of(self.path.glob("*.safetensors"))

    def num_bytes(self, dtype: torch.dtype) -> int:
        """Of the weights, once loaded. Quantised ones take at least what they do on disk."""
        width = dtype.itemsize
        return sum(
            tensor.numel() * (min(tensor.itemsize, width) if self.quantization else width)
            for _, tensor in self._tensors(self._weight_files)
        )

    def load_tokenizer(self) -> Any:
        """One that gives back the text that it is given, or else an error."""
        tokenizer = self._labelled_tokenizer()
        if _round_trip(tokenizer) != _ROUND_TRIP:
            with self._reading("the tokenizer"):
                tokenizer = TokenizersBackend.from_pretrained(self.path)  # tokenizer.json as it is
        if (text := _round_trip(tokenizer)) != _ROUND_TRIP:
            raise CheckEngineError(
                f"The tokenizer of {self.name} garbles text: {_ROUND_TRIP!r} comes back as "
                f"{text!r}. Download its tokenizer.json again, or choose another model."
            )
        tokenizer.clean_up_tokenization_spaces = False  # or decoding SmolLM3's ids logs a warning
        return tokenizer

    @cached_property
    def tokenizer_is_mislabelled(self) -> bool:
        """Whether its config names a class that garbles text, as R1-Distill-Llama's does."""
        return _round_trip(self._labelled_tokenizer()) != _ROUND_TRIP

    def _labelled_tokenizer(self) -> Any:
        with self._reading("the tokenizer"):
            # Beside vLLM, Mistral's models would get a tokenizer that has no chat template.
            tokenizer = AutoTokenizer.from_pretrained(
                self.path, trust_remote_code=False, mistral_format=False
            )
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise CheckEngineError(f"{self.name} has no fast tokenizer. It needs a tokenizer.json.")
        return tokenizer

    @cached_property
    def _weight_files(self) -> list[Path]:
        """Those that transformers loads, and no other export that lies beside them."""
        if (single := self.path / "model.safetensors").exists():
            return [single]
        if (index := self.path / "model.safetensors.index.json").exists():
            with self._reading(index.name):
                names = set(json.loads(index.read_bytes())["weight_map"].values())
            return [self.path / name for name in sorted(names)]
        return sorted(self.path.glob("*.safetensors"))

    def _fingerprint_of(self, files: Iterable[Path]) -> str:
        digests = {}
        for name, whole in self._tensors(files):
            if name != "lm_head.weight":
                tensor = whole.squeeze()
                if tensor.dim() > 1:
                    tensor = tensor[:: max(1, len(tensor) // _ROWS_SAMPLED)]
                digests[name] = hashlib.sha256(tensor.float().numpy().tobytes()).hexdigest()
        return hashlib.sha256(json.dumps(digests, sort_keys=True).encode()).hexdigest()

    @cached_property
    def _outer_config(self) -> PreTrainedConfig:
        with self._reading("the config"):
            config: PreTrainedConfig = AutoConfig.from_pretrained(
                self.path, trust_remote_code=False
            )
            return config

    def _stated(self, key: str) -> Any:
        return getattr(self._outer_config, key, None) or getattr(self.config, key, None)

    def _tensors(self, files: Iterable[Path]) -> Iterator[tuple[str, torch.Tensor]]:
        """Mapped from their files, so only what is looked at is read."""
        for file in files:
            with self._reading(file.name), safe_open(file, "pt") as tensors:
                yield from ((name, tensors.get_tensor(name)) for name in tensors.offset_keys())

    @contextmanager
    def _reading(self, what: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # tokenizers and safetensors raise no narrower class
            if isinstance(error, CheckEngineError) or is_out_of_memory(error):
                raise
            cause = " ".join(str(error).partition("\n\n")[0].split()).rstrip(".")
            fix = "If it is damaged or cut short, download it again; a git clone needs git-lfs."
            if "trust_remote_code" in str(error):
                cause, fix = "it needs code of its own", "That is never run: choose another model."
            elif "does not recognize this architecture" in cause:
                cause, fix = "its architecture is unknown", "A newer transformers may have it."
            raise CheckEngineError(f"Cannot read {what} of {self.name}: {cause}. {fix}") from error


def _round_trip(tokenizer: Any) -> str:
    backend = tokenizer.backend_tokenizer
    backend.no_truncation()
    backend.no_padding()
    try:
        ids = backend.encode(_ROUND_TRIP, add_special_tokens=False).ids
    except Exception:  # all that the library raises, as for a character that it cannot spell
        return ""
    return str(backend.decode(ids)).strip()


def find_checkpoint(model: str) -> Checkpoint:
    """Resolve a local folder or a Hugging Face name, downloading what is missing."""
    path = Path(model).expanduser()
    if not path.is_dir():
        path = download_model(model)
    if not any(path.glob("*.safetensors")):
        raise CheckEngineError(
            f"{model} has no safetensors weights. GGUF is not read, nor are pickled weights, which "
            "can run code: convert them with transformers' save_pretrained."
        )
    return Checkpoint(model, path)
