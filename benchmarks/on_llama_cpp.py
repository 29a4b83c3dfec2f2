"""llama.cpp on a checkpoint's weights, driven through its C interface with no text or HTTP."""

import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import gguf
import llama_cpp
import numpy as np
from safetensors import safe_open

from checkengine_probes.model.checkpoint import Checkpoint

_CONTEXT, _MAX_SEQUENCES = 4096, 16


class Peer:
    def __init__(self, context: Any, vocabulary: int) -> None:
        self._context, self._vocabulary = context, vocabulary
        self._batch = llama_cpp.llama_batch_init(_CONTEXT, 0, 1)

    def generate(self, prompts: Sequence[Sequence[int]], lengths: Sequence[int]) -> int:
        """Greedy replies in one batch, which each leaves as it ends. Returns their tokens."""
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self._context), False)
        chats, pending = [list(ids) for ids in prompts], dict.fromkeys(range(len(prompts)), 0)
        ends = [len(ids) + length for ids, length in zip(prompts, lengths, strict=True)]
        while pending:
            for number, token in zip(pending, self._step(chats, pending), strict=True):
                chats[number].append(token)
            pending = {n: len(chats[n]) - 1 for n in pending if len(chats[n]) < ends[n]}
        return sum(map(len, chats)) - sum(map(len, prompts))

    def _step(self, chats: Sequence[Sequence[int]], starts: dict[int, int]) -> list[int]:
        """Read each of these chats from its start, and choose its next token."""
        batch, row, last_rows = self._batch, 0, []
        for number, start in starts.items():
            for position in range(start, len(chats[number])):
                batch.token[row], batch.pos[row] = chats[number][position], position
                batch.n_seq_id[row], batch.seq_id[row][0], batch.logits[row] = 1, number, False
                row += 1
            batch.logits[row - 1] = True
            last_rows.append(row - 1)
        batch.n_tokens = row
        if status := llama_cpp.llama_decode(self._context, batch):
            raise RuntimeError(f"llama_decode returned {status}")
        logits = (llama_cpp.llama_get_logits_ith(self._context, row) for row in last_rows)
        return [int(np.ctypeslib.as_array(own, [self._vocabulary]).argmax()) for own in logits]


@contextmanager
def open_peer(checkpoint: Checkpoint, weights: str) -> Iterator[Peer]:
    """`weights` is a GGUF type, such as BF16 or Q8_0."""
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "model.gguf")
        _convert(checkpoint, file, gguf.GGMLQuantizationType[weights])
        llama_cpp.llama_backend_init()
        model = llama_cpp.llama_model_load_from_file(
            bytes(file), llama_cpp.llama_model_default_params()
        )
        settings = llama_cpp.llama_context_default_params()
        settings.n_ctx = settings.n_batch = _CONTEXT
        settings.n_seq_max, settings.kv_unified = _MAX_SEQUENCES, True
        settings.n_threads = settings.n_threads_batch = os.cpu_count()
        context = llama_cpp.llama_init_from_model(model, settings)
        try:
            yield Peer(context, checkpoint.config.vocab_size)
        finally:
            llama_cpp.llama_free(context)
            llama_cpp.llama_model_free(model)


def _convert(checkpoint: Checkpoint, file: Path, kind: Any) -> None:
    """For timing alone: it has no tokenizer, and its heads are not reordered for llama.cpp."""
    config, writer = checkpoint.config, gguf.GGUFWriter(file, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(_CONTEXT)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for part in checkpoint.path.glob("model*.safetensors"):
        with safe_open(part, "pt") as tensors:
            for name in tensors.offset_keys():
                values = tensors.get_tensor(name).float().numpy()
                own = kind if values.ndim == 2 else gguf.GGMLQuantizationType.F32
                renamed = names.get_name(name, try_suffixes=[".weight"])
                writer.add_tensor(renamed, gguf.quantize(values, own), raw_dtype=own)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
