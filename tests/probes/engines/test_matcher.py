"""The embedded engine holds a reply to its grammar, and leaves its neighbours alone."""

import asyncio
import json

import pytest

from checkengine_probes.chat.grammar import Constraint, grammar_for
from checkengine_probes.engines.base import Sampling, prepare_for_grammars
from checkengine_probes.system.errors import BadRequest
from tests.probes.engines.rig import EXACT, collect, tokens_of

pytestmark = pytest.mark.anyio

SCHEMA = {"type": "object", "properties": {"river": {"enum": ["Nile", "Seine"]}}}
SCHEMA |= {"required": ["river"], "additionalProperties": False}


@pytest.fixture
def engine_name():
    return "transformers"


@pytest.mark.parametrize(
    "settings",
    [{}, {"temperature": 1.0, "top_k": 5, "top_p": 0.9, "repetition_penalty": 1e-300}],
    ids=["greedy", "sampled"],
)
async def test_a_random_model_is_held_to_a_schema_beside_a_free_reply(tiny, settings):
    await prepare_for_grammars(tiny.engine)
    prompt = tiny.ask("Name a river.")
    grammar, ids = grammar_for(tiny.chat, prompt, Constraint(SCHEMA)), list(prompt.ids)
    held, free = await asyncio.gather(
        collect(tiny.engine, ids, 40, grammar=grammar, stop_ids=tiny.chat.stop_ids, **settings),
        collect(tiny.engine, ids, 20),
    )
    assert json.loads(tiny.chat.tokenizer.decode(tokens_of(held)))["river"] in ("Nile", "Seine")
    assert tiny.reply_drift(ids, held).max() < EXACT
    assert tokens_of(free) == tokens_of(await collect(tiny.engine, ids, 20))


async def test_a_random_model_makes_the_named_call(tiny):
    tools = [{"type": "function", "function": {"name": "River", "parameters": SCHEMA}}]
    prompt = tiny.chat.render([{"role": "user", "content": "Name a river."}], tools)
    grammar = grammar_for(tiny.chat, prompt, Constraint(tools=tools, tool_name="River"))
    reply = await tiny.generate(prompt, Sampling(80, grammar=grammar))
    [call] = reply.tool_calls
    assert (reply.finish_reason, call.name) == ("tool_calls", "River")
    assert call.arguments["river"] in ("Nile", "Seine")


@pytest.mark.parametrize(
    "grammar",
    ["start: nothing", 'start: "a" many\nmany: ' + " | ".join(f'"b" "{n}"' for n in range(3000))],
    ids=["at once", "midway"],
)
async def test_a_grammar_that_fails_ends_only_its_own_reply(tiny, grammar):
    refused, steps = await asyncio.gather(
        collect(tiny.engine, [5, 6], 8, grammar=grammar),
        collect(tiny.engine, [5, 6], 8),
        return_exceptions=True,
    )
    assert isinstance(refused, BadRequest)
    assert len(steps) == 8
