"""The baselines: what a user of transformers would write, in the engine's precision."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from checkengine_probes.chat.render import Message
from checkengine_probes.engines.base import Tap
from checkengine_probes.model.checkpoint import find_checkpoint
from checkengine_probes.model.load import choose_device, choose_dtype

_ROWS_READ_TOGETHER = 16

Exchange = tuple[list[int], list[int]]  # a prompt's ids and its reply's


class Plain:
    def __init__(self, name: str) -> None:
        checkpoint, device = find_checkpoint(name), choose_device()
        self.tokenizer = checkpoint.load_tokenizer()
        self.model: Any = AutoModelForCausalLM.from_pretrained(
            checkpoint.path, dtype=choose_dtype(device), device_map=device
        )
        self.model.generation_config.eos_token_id = None  # so that token counts are equal

    def prompt(self, messages: Sequence[Message], lead: str = "") -> list[int]:
        text = self.tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, tokenize=False
        )
        return self.encode(text) + self.encode(lead)

    def encode(self, text: str) -> list[int]:
        return list(self.tokenizer.encode(text, add_special_tokens=False))

    @torch.inference_mode()
    def generate(
        self, prompts: Sequence[list[int]], lengths: Sequence[int], **sampling: Any
    ) -> list[Exchange]:
        """One batch, greedy by default. Like any batch, it runs until its longest reply ends."""
        batch = self._padded(prompts, "left")
        settings: dict[str, Any] = {"do_sample": False, "repetition_penalty": 1.0}
        if sampling.get("temperature"):
            settings |= {"do_sample": True, "top_k": 0} | sampling
        output = self.model.generate(**batch, max_new_tokens=max(lengths), **settings)
        replies = output[:, batch["input_ids"].shape[1] :].tolist()
        return [(p, reply[:n]) for p, reply, n in zip(prompts, replies, lengths, strict=True)]

    @torch.inference_mode()
    def read(self, exchanges: Sequence[Exchange], layers: Sequence[int]) -> Iterator[torch.Tensor]:
        """Each reply's [layers, tokens, width], from padded batches that skip the model's head."""
        for first in range(0, len(exchanges), _ROWS_READ_TOGETHER):
            chosen = exchanges[first : first + _ROWS_READ_TOGETHER]
            batch = self._padded([prompt + reply for prompt, reply in chosen], "right")
            output = self.model.base_model(**batch, output_hidden_states=True, use_cache=False)
            for row, (prompt, reply) in enumerate(chosen):
                span = slice(len(prompt), len(prompt) + len(reply))
                yield torch.stack([output.hidden_states[layer][row, span] for layer in layers])

    def score(self, exchanges: Sequence[Exchange], tap: Tap) -> list[float]:
        """A probe's mean over each reply."""
        assert tap.weight is not None
        weight = tap.weight.to(self.model.device)
        return [
            float((streams.float() @ weight)[..., 0].sum(0).mean())
            for streams in self.read(exchanges, tap.layers)
        ]

    def _padded(self, rows: Sequence[list[int]], side: str) -> Any:
        padded = self.tokenizer.pad({"input_ids": rows}, padding_side=side, return_tensors="pt")
        return padded.to(self.model.device)


def by_length(exchanges: Sequence[Exchange]) -> list[Exchange]:
    return sorted(exchanges, key=lambda exchange: sum(map(len, exchange)))
