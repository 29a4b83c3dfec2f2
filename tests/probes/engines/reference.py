"""What the engines must agree with: plain transformers in float32, and none of our code."""

import numpy as np
import torch
from transformers import AutoModelForCausalLM


class Reference:
    def __init__(self, path, **config):
        self.model = AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32, **config)

    @torch.no_grad()
    def rows(self, ids, start, layers, weight):
        """[tokens, layers, projections] from one teacher-forced pass."""
        decoder, before_norm = self.model.base_model, []
        is_mamba = self.model.config.model_type == "mamba"
        norm = decoder.norm_f if is_mamba else decoder.norm
        with norm.register_forward_pre_hook(lambda _, args: before_norm.append(args[0])):
            states = decoder(torch.tensor([ids]), output_hidden_states=True).hidden_states
        if is_mamba:  # it lists no embedding, and its last block both before and after the norm
            states = [None, *states[:-1]]
        states = [*states[:-1], *before_norm]  # the last entry has been through the final norm
        projected = [states[k][0, start:] @ w for k, w in zip(layers, weight, strict=True)]
        return np.stack(projected, axis=1)

    @torch.no_grad()
    def logits(self, ids, count=1):
        """The logits after each of the last `count` tokens."""
        return self.model(torch.tensor([ids]), logits_to_keep=count).logits[0]
