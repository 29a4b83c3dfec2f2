"""Each real chat template on a tiny tokenizer, with a reply as that family of models writes it."""

import re
from dataclasses import dataclass

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import TokenizersBackend

from checkengine_probes.model.checkpoint import Checkpoint
from tests.support.models import THINK, TOOL_CALL, template_of

THOUGHT, ANSWER = "Maybe five. No.", "It is four."
TYPES = {"city": {"type": "string"}, "days": {"type": "integer"}}
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "weather",
            "description": "A forecast.",
            "parameters": {"type": "object", "properties": TYPES},
        },
    }
]
# The second city would be a number, but for its schema.
ARGUMENTS = [{"city": "Tromsø", "days": 2}, {"city": "1010"}]

JSON_CALLS = """
<tool_call>
{"name": "weather", "arguments": {"city": "Tromsø", "days": 2}}
</tool_call>
<tool_call>
{"name": "weather", "arguments": {"city": "1010"}}
</tool_call>"""
XML_CALLS = """

<tool_call>
<function=weather>
<parameter=city>
Tromsø
</parameter>
<parameter=days>
2
</parameter>
</function>
</tool_call>
<tool_call>
<function=weather>
<parameter=city>
1010
</parameter>
</function>
</tool_call>"""
GLM_CALLS = (
    "<tool_call>weather<arg_key>city</arg_key><arg_value>Tromsø</arg_value>"
    "<arg_key>days</arg_key><arg_value>2</arg_value></tool_call>"
    "<tool_call>weather<arg_key>city</arg_key><arg_value>1010</arg_value></tool_call>"
)
DEEPSEEK_CALLS = """<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>weather
```json
{"city": "Tromsø", "days": 2}
```<｜tool▁call▁end｜>
<｜tool▁call▁begin｜>function<｜tool▁sep｜>weather
```json
{"city": "1010"}
```<｜tool▁call▁end｜><｜tool▁calls▁end｜>"""

OPENED = f"{THOUGHT}\n</think>\n\n"
WHOLE = f"<think>\n{OPENED}"
QWEN_TAGS = (*THINK, *TOOL_CALL, "<tool_response>", "</tool_response>")
GLM_TAGS = (*QWEN_TAGS, "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>")


@dataclass(frozen=True)
class Family:
    reasoning: str = ""  # what comes before the answer, with thinking on
    calls: str = ""  # what comes after it
    tags: tuple = ()  # the tags that are one token each; any others are spelled out


FAMILIES = {
    "deepseek_r1_distill": Family(OPENED, DEEPSEEK_CALLS, THINK),
    "deepseekv3_v2": Family(WHOLE, DEEPSEEK_CALLS, THINK),
    "gemma": Family(),
    "gemma3": Family(),
    "gemma4": Family(f"<|channel>thought\n{THOUGHT}\n<channel|>"),
    "glm4_7": Family(f"{THOUGHT}</think>", GLM_CALLS, GLM_TAGS),
    "llama3_1": Family(),
    "mistral_nemo": Family(tags=("[INST]", "[/INST]")),
    "olmo3_think": Family(OPENED),
    "phi4_mini_reasoning": Family(WHOLE),
    "qwen2_5": Family("", JSON_CALLS, TOOL_CALL),
    "qwen3": Family(WHOLE, JSON_CALLS, QWEN_TAGS),
    "qwen3_5_think": Family(OPENED, XML_CALLS, QWEN_TAGS),
    "qwen3_6": Family(OPENED, XML_CALLS, QWEN_TAGS),
    "qwen3_8": Family(OPENED, XML_CALLS, QWEN_TAGS),
    "qwen3_coder": Family("", XML_CALLS, QWEN_TAGS),
    "qwen3_instruct_2507": Family("", JSON_CALLS, QWEN_TAGS),
    "qwen3_thinking_2507": Family(OPENED, JSON_CALLS, QWEN_TAGS),
    "smollm3": Family(f"<think>\n{THOUGHT}\n</think>\n", JSON_CALLS, (*QWEN_TAGS, "<code>")),
}
REFUSED = {"gptoss": "harmony"}

_SPECIAL = re.compile(r"<[|｜][^\s<>]*>|<\w+\|>|<(?:start|end)_of_turn>")
# As in Qwen's and Llama's tokenizers, line breaks join the punctuation before them.
_WORDS = r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"


def tokenizer_only(folder, template, tags=()):
    """A checkpoint with no weights, whose small vocabulary has the template's markers."""
    backend = Tokenizer(models.BPE())
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    words = pre_tokenizers.Split(Regex(_WORDS), "isolated")
    backend.pre_tokenizer = pre_tokenizers.Sequence([words, to_bytes])
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(initial_alphabet=to_bytes.alphabet(), show_progress=False)
    backend.train_from_iterator(
        [_SPECIAL.sub(" ", template), WHOLE + ANSWER, "Checking.\n\n"], trainer
    )
    backend.add_special_tokens(sorted(set(_SPECIAL.findall(template))))
    backend.add_tokens([AddedToken(tag, normalized=False) for tag in tags])
    tokenizer = TokenizersBackend(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    (folder / "generation_config.json").write_text("{}")
    return Checkpoint(folder.name, folder)


def checkpoint_of(folder, name):
    return tokenizer_only(folder / name, template_of(name), FAMILIES.get(name, Family()).tags)
