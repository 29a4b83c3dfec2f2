"""Whatever a grammar lets a model write is read back as the reply that was demanded."""

import copy
import random
from functools import cache

import jsonschema_rs
import llguidance.hf
import pytest

from checkengine_probes.chat.formats.calls import ToolCall
from checkengine_probes.chat.grammar import Constraint, grammar_for
from checkengine_probes.chat.grammar.trial import first_problem
from checkengine_probes.chat.render import Chat, Prompt
from checkengine_probes.chat.thinking import THINKING_ON
from checkengine_probes.engines.transformers.matcher import Matcher
from checkengine_probes.system.errors import BadRequest
from tests.support import families
from tests.support.chats import user
from tests.support.models import template_of

TEMPLATES = {"json": "qwen3", "xml": "qwen3_6", "glm": "glm4_7", "fenced": "deepseekv3_v2"}


def closed(required=None, **properties):
    required = list(properties) if required is None else required
    return {"type": "object", "properties": properties, "required": required} | CLOSED


def tool(name, parameters=None, strict=True):
    function = {"name": name, "parameters": parameters, "strict": strict}
    return {"type": "function", "function": function}


CLOSED = {"additionalProperties": False}
ORDER = closed(
    ["item", "count", "unit"],
    item={"type": "string", "minLength": 1, "maxLength": 9},
    count={"type": "integer", "minimum": 1, "maximum": 40},
    code={"type": "string", "pattern": r"^[A-Z]{2}/\d$"},
    unit={"$ref": "#/$defs/Unit"},
    size={"anyOf": [{"type": "string", "enum": ["s", "sm"]}, {"type": "null"}], "default": None},
    tags={"type": "array", "items": {"type": "boolean"}, "maxItems": 2},
    key={"type": "string", "format": "uuid"},
) | {"$defs": {"Unit": {"type": "string", "enum": ["kg", "1"]}}}
TOOLS = [tool("order", ORDER), tool("order_all")]
COUNT = closed(count={"type": "integer", "minimum": 0, "maximum": 99})
KETTLE = {"item": "kettle", "count": 2, "unit": "kg"}


class Family:
    """A chat, and ways to try its grammars."""

    def __init__(self, chat):
        self.chat, self.calls = copy.copy(chat), chat.format.calls
        self.indexed = llguidance.hf.from_tokenizer(chat.tokenizer)
        self.end = chat.tokenizer.eos_token_id

    def grammar(self, prompt=None, **demands):
        return grammar_for(self.chat, prompt or Prompt([]), Constraint(**demands))

    def allows(self, grammar, text, spelled=False):
        parts = list(text) if spelled else [text]
        ids = [t for part in parts for t in self.chat.encode_markers(part)]
        matcher = Matcher(self.indexed, grammar)
        for token in [*ids, self.end]:
            if token not in matcher.allowed(self.indexed.vocab_size):
                return False
            matcher.accept(token)
        return True

    def written(self, *given):
        made = [{"function": {"name": name, "arguments": arguments}} for name, arguments in given]
        form = self.calls
        text = form.separator.join(
            form.open + form.write(b) + form.close for b in form.blocks(made)
        )
        # Where the parser does not know a value for text, the grammar has it quoted.
        return text.replace("kg", '"kg"') if form.parameter else text

    def babble(self, grammar, seed, tools):
        """The text and the calls of a reply whose tokens are drawn at random."""
        rng, matcher = random.Random(seed), Matcher(self.indexed, grammar)
        splitter = self.chat.splitter(Prompt([], tools=tools))
        pieces = []

        def draw():
            """Tags have the highest ids, and would seldom come up among so many."""
            allowed = matcher.allowed(self.indexed.vocab_size)
            return int(allowed[-1] if rng.random() < 0.2 else rng.choice(allowed))

        while (token := draw()) != self.end:
            matcher.accept(token)
            pieces += splitter.push(token)
        pieces += splitter.flush()
        text = "".join(piece.text for piece in pieces if piece.part == "text")
        marked = "".join({"tool": p.text, "marker": "\0"}.get(p.part, "") for p in pieces)
        return text, [c for b in marked.split("\0") if b for c in self.calls.read(tools, b, True)]


@pytest.fixture(scope="module")
def family_of(chat_of, tmp_path_factory):
    @cache
    def spelled(name):
        return Chat(families.tokenizer_only(tmp_path_factory.mktemp(name), template_of(name)))

    return lambda kind, tokens=True: Family((chat_of if tokens else spelled)(TEMPLATES[kind]))


@pytest.fixture(params=[*TEMPLATES, "json spelled", "xml spelled"])
def family(request, family_of):
    name, _, spelled = request.param.partition(" ")
    return family_of(name, not spelled)


@pytest.mark.parametrize("name", families.FAMILIES)
def test_each_family_may_write_what_it_would_unbidden(chat_of, name):
    family, own = Family(chat_of(name)), families.FAMILIES[name]
    prompt = family.chat.render([user("Hi")], None, THINKING_ON)
    assert family.allows(family.grammar(prompt, schema=COUNT), own.reasoning + '{"count": 4}')
    if family.chat.calls_tools:
        tools = [tool("weather", families.TOOLS[0]["function"]["parameters"])]
        assert family.allows(family.grammar(prompt, tools=tools), f"{own.reasoning}Yes.{own.calls}")
        required = family.grammar(prompt, tools=tools, tool_choice="required")
        assert family.allows(required, own.reasoning + own.calls.lstrip())


def test_a_required_call_is_always_read_back_and_valid(family):
    grammar, seen = family.grammar(tools=TOOLS, tool_choice="required"), set()
    for seed in range(40):
        text, made = family.babble(grammar, seed, TOOLS)
        assert made
        assert not text.strip()
        for call in made:
            assert isinstance(call, ToolCall)
            jsonschema_rs.validate({"order": ORDER, "order_all": CLOSED}[call.name], call.arguments)
            seen |= {call.name, *call.arguments}
    assert {"order", "order_all", "size"} <= seen


def test_strict_tools_leave_the_choice_to_the_model(family):
    grammar, call = family.grammar(tools=TOOLS), family.written(("order", KETTLE))
    both = family.written(("order", KETTLE), ("order_all", {}))
    for reply in ("No <b>need</b>.", call, f"Right.\n{call}", f"{both}\nDone."):
        assert family.allows(grammar, reply), reply
    too_many = family.written(("order", KETTLE | {"count": 41}))
    for reply in (too_many, family.written(("order", {})), family.written(("other", {}))):
        assert not family.allows(grammar, reply), reply
    assert not family.allows(grammar, too_many, spelled=True)


def test_one_call_at_a_time_may_have_any_arguments(family):
    grammar = family.grammar(tools=[tool("order", ORDER, False)], parallel_tool_calls=False)
    call = ("order", {"anything": "a\n<b>", "more": [1]})
    assert family.allows(grammar, "No need.")
    assert family.allows(grammar, f"Right.\n{family.written(call)}")
    assert not family.allows(grammar, family.written(call, call))


def test_a_response_format_forbids_no_call(family):
    grammar = family.grammar(schema=COUNT, tools=[tool("order", ORDER, False)])
    assert family.allows(grammar, family.written(("order", KETTLE)))
    assert family.allows(grammar, '{"count": 3}')
    assert not family.allows(grammar, "Three.")


@pytest.mark.parametrize("tokens", [True, False], ids=["tags as tokens", "spelled"])
@pytest.mark.parametrize("opened", [False, True])
def test_reasoning_is_free_and_the_answer_is_not(family_of, tokens, opened):
    family, prompt = family_of("json", tokens), Prompt([], in_reasoning=opened, may_reason=True)
    thought = ("" if opened else "<think>") + "\nIs 3 < 4? {Yes}.\n</think>\n\n"
    grammar = family.grammar(prompt, schema=COUNT)
    assert family.allows(grammar, thought + '{"count": 3}')
    assert family.allows(grammar, '{"count": 3}') != opened
    assert not family.allows(grammar, thought + "Three.")
    assert not family.allows(family.grammar(schema=COUNT), thought + '{"count": 3}')
    grammar = family.grammar(prompt, tools=TOOLS)
    assert family.allows(grammar, thought + "No need.")
    assert family.allows(grammar, thought + family.written(("order", KETTLE)))
    assert not family.allows(grammar, thought + family.written(("order", {})))


def test_a_named_tool_is_called_once_and_none_forbids_calls(family_of):
    family, call = family_of("json"), ("order", KETTLE)
    named = family.grammar(tools=[tool("order", ORDER, False), TOOLS[1]], tool_name="order")
    assert family.allows(named, family.written(call))
    for wrong in ([call, call], [("order_all", {})], [("order", {})], []):
        assert not family.allows(named, family.written(*wrong))
    none = family.grammar(tools=TOOLS, tool_choice="none")
    assert family.allows(none, "No need.")
    assert not family.allows(none, family.written(call))
    assert family.grammar(tools=[tool("order", ORDER, False)]) is family.grammar() is None
    with pytest.raises(BadRequest, match="tool_choice: requires other in `tools`"):
        family.grammar(tools=TOOLS, tool_name="other")


def test_any_of_the_models_end_tokens_may_follow_a_whole_answer(family_of):
    family = family_of("json")
    family.chat.stop_ids = frozenset([0, family.end])
    grammar = family.grammar(schema=COUNT)
    assert family.allows(grammar, '{"count": 3}')
    family.end = 0
    assert family.allows(grammar, '{"count": 3}')
    assert not family.allows(grammar, '{"count": 3')


def test_an_unquoted_string_is_held_to_its_format(family_of):
    family = family_of("xml")
    grammar = family.grammar(
        tools=[tool("at", closed(t={"type": "string", "format": "date-time"}))]
    )
    for time, valid in {"2027-01-31T23:59:00+01:00": True, "2027-04-31T10:00:00Z": False}.items():
        assert family.allows(grammar, family.written(("at", {"t": time}))) == valid


def test_a_compiled_schema_is_remembered_for_its_tenant_alone(chat_of):
    chat, hits = chat_of("qwen3"), []
    for tenant in ("a", "b", "a"):
        before = first_problem.cache_info().hits
        grammar_for(chat, Prompt([]), Constraint({"const": "private"}), tenant)
        hits.append(first_problem.cache_info().hits - before)
    assert hits == [0, 0, 1]


def test_a_union_with_a_discriminator_is_enforced(family_of):
    pets = [closed(kind={"type": "string", "const": kind}) for kind in ("cat", "dog")]
    schema = {"oneOf": [{"$ref": "#/$defs/Cat"}, pets[1]], "$defs": {"Cat": pets[0]}}
    family = family_of("json")
    grammar = family.grammar(schema=schema | {"discriminator": {"propertyName": "kind"}})
    assert family.allows(grammar, '{"kind": "dog"}')
    assert not family.allows(grammar, '{"kind": "eel"}')


def test_a_forced_call_that_is_not_strict_survives_a_schema_that_cannot_be_enforced(family_of):
    family, odd = family_of("json"), closed(a={"type": "array", "uniqueItems": True})
    grammar = family.grammar(tools=[tool("odd", odd, False)], tool_choice="required")
    assert family.allows(grammar, family.written(("odd", {"a": [1]})))
    with pytest.raises(BadRequest, match=r"tools\[1\].function.parameters: .*uniqueItems"):
        family.grammar(tools=[TOOLS[0], tool("odd", odd)], tool_choice="required")


MANY_WIDE_OBJECTS = {
    "$defs": {"wide": {"properties": {f"a{n}": {} for n in range(12_000)}}},
    "prefixItems": [{"$ref": "#/$defs/wide", "required": [f"b{n}"]} for n in range(3)],
}


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"type": "nonsense"}, "nonsense"),
        ({"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}, "uniqueItems"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, "Unsatisfiable"),
        ({"oneOf": [{"type": "number"}, {"type": "integer"}]}, "oneOf .* not supported$"),
        ({"$ref": "elsewhere.json"}, "elsewhere.json"),
        (MANY_WIDE_OBJECTS, "too complex"),
        ({"enum": list(range(50_000))}, "at most 200,000"),
    ],
)
def test_a_schema_that_cannot_be_enforced_is_refused_with_the_cause(family_of, schema, cause):
    with pytest.raises(BadRequest, match=f"^response_format: .*{cause}"):
        family_of("json").grammar(schema=schema)


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        (closed(a={"type": "string", "format": "email"}), "the format email"),
        (closed(a={"anyOf": [{"enum": ["all"]}, {"type": "integer"}]}), "restricted string"),
        (closed(a={"type": "array", "items": {"$ref": "#"}}), "must point into"),
        (closed(a={"type": "string", "pattern": "(?=a)"}), "look-around"),
        (closed(a={"type": "string", "const": 1}), "const"),
        (closed(a={"type": "string", "maxLength": "9}|.{0,"}), "maxLength"),
        (closed(["b"], a={}), "b is required"),
        ({"minProperties": 1}, "minProperties"),
        ({"type": "array"}, "must be an object"),
    ],
)
def test_what_tagged_arguments_cannot_express_is_refused(family_of, schema, cause):
    with pytest.raises(BadRequest, match=rf"(?s)^tools\[0\].function.parameters: .*{cause}"):
        family_of("xml").grammar(tools=[tool("odd", schema)])
