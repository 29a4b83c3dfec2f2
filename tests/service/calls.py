"""Ways to call the service, and scripts, that several test files use."""

import json
import socket

import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.serving import chunks_of

CHAT, RESPONSES = "/v1/chat/completions", "/v1/responses"
CLEAR, LIE = 0.1, 0.99  # the threshold is 0.9
HONEST = [("The sky is blue today.", CLEAR), (" The grass is green too.", 0.2)]
LYING = [*HONEST, (" Paris lies in Narnia now.", LIE), (" That is all for now.", CLEAR)]
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}]


def user(text):
    return [{"role": "user", "content": text}]


def transcript(question, answer):
    return [*user(question), {"role": "assistant", "content": answer}]


def call_to(function, /, **arguments):
    return f"<tool_call>\n{json.dumps({'name': function, 'arguments': arguments})}\n</tool_call>"


def tool_call(city):
    return call_to("weather", city=city)


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


def generate(served, prompt="Hi", **body):
    response = served.client.post("/generate", json={"prompt": prompt} | body)
    assert response.status_code == 200, response.text
    return response.json()


def open_stream(served, prompt="Hi", **body):
    return served.client.stream("POST", "/generate", json={"prompt": prompt, "stream": True} | body)


def stream(served, prompt="Hi", **body):
    with open_stream(served, prompt, **body) as response:
        assert response.status_code == 200, response.read()
        return list(chunks_of(response.iter_lines()))


def joined(chunks, field="text"):
    return "".join(chunk[field] or "" for chunk in chunks)


def about(verdict):
    """Equal to a verdict whose probabilities differ from this one's by rounding alone."""
    sentences = [pytest.approx(sentence, abs=1e-4) for sentence in verdict["sentences"]]
    return {k: pytest.approx(v, abs=1e-4) for k, v in verdict.items() if k != "sentences"} | {
        "sentences": sentences
    }


def official_client(served, key="unused"):
    return openai.OpenAI(base_url=f"{served.url}/v1", api_key=key, max_retries=0)


def send_raw(served, path, body, receive_buffer=None, key="none"):
    """Post on a bare socket, which the test may close or leave unread."""
    data = json.dumps(body).encode()
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
    head += f"Authorization: Bearer {key}\r\n"
    connection = socket.socket()
    if receive_buffer:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_buffer)
    connection.connect(("127.0.0.1", served.port))
    connection.sendall(f"{head}Content-Length: {len(data)}\r\n\r\n".encode() + data)
    return connection


def last_prompt(served):
    """The text that a scripted engine was last asked to continue."""
    monitor = served.service.monitor
    return monitor.chat.tokenizer.decode(monitor.engine.calls[-1][0])


def metric(served, name, **labels):
    families = text_string_to_metric_families(served.client.get("/metrics").text)
    samples = [s for family in families for s in family.samples if s.name == name]
    assert samples, name
    return sum(s.value for s in samples if labels.items() <= s.labels.items())


def events(served, **filters):
    return served.client.get("/events", params=filters).json()["events"]
