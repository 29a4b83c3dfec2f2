"""The ways in which models set their reasoning apart from their answer."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Reasoning:
    """A reply is `open`, `pad`, the reasoning, `pad`, `close`, `gap`, and then the answer."""

    open: str
    close: str
    pad: str = "\n"
    gap: str = "\n\n"
    optional: bool = False  # with nothing to think, the model writes no tags either

    @property
    def ending(self) -> str:
        """What closes reasoning that the model has not closed itself."""
        return self.pad + self.close

    def shut(self, prompt: str) -> str:
        """The prompt, and then what the model writes when it has nothing to think."""
        if prompt.rstrip().endswith(self.close):
            return prompt
        opening = "" if prompt.rstrip().endswith(self.open) else self.open + self.pad * 2
        return prompt + opening + self.close + self.gap


THINK = Reasoning("<think>", "</think>")
SMOLLM3 = replace(THINK, gap="\n")
GLM = replace(THINK, pad="", gap="")
MAGISTRAL = Reasoning("[THINK]", "[/THINK]", pad="", gap="", optional=True)
GEMMA = Reasoning("<|channel>thought", "<channel|>", gap="", optional=True)
