"""Short ways to write messages."""

import json


def system(content):
    return {"role": "system", "content": content}


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


def result(content):
    return {"role": "tool", "tool_call_id": "call_1", "content": content}


def call(name, arguments):
    return {"id": "call_1", "type": "function", "function": {"name": name, "arguments": arguments}}


def sent_back(reply):
    """A `Reply` as a client of the HTTP API puts it into its history."""
    calls = [call(each.name, json.dumps(each.arguments)) for each in reply.tool_calls]
    return assistant(reply.text, reasoning_content=reply.reasoning, tool_calls=calls)
