"""No key can keep another out of the queue or waiting for a thread, or sense its requests."""

import threading
from contextlib import ExitStack

from hypothesis import given
from hypothesis import strategies as st

from checkengine_probes.chat.grammar.trial import first_problem
from checkengine_probes.chat.render import Chat
from checkengine_service.http.errors import ApiError
from checkengine_service.http.queue import Queue
from tests.service.calls import CHAT, HONEST, bearer, send_raw, transcript, user
from tests.support.scripted import PAUSE
from tests.support.serving import serve_in_thread, wait_for

KEYS = {"named_key": ["greedy=a", "modest=b"]}


def modest_requests(served):
    bodies = {
        "/generate": {"prompt": "Hi", "max_tokens": 8},
        "/score": {"messages": transcript("Hi", "No.")},
    }
    posts = [served.client.post(p, json=body, headers=bearer("b")) for p, body in bodies.items()]
    return [response.status_code for response in posts]


def test_a_queue_that_one_key_has_filled_admits_another(scripted):
    served, engine = scripted({"Wait": [PAUSE], "Hi": HONEST}, max_queue=8, **KEYS)
    with send_raw(served, CHAT, {"messages": user("Wait"), "n": 8}, key="a"):
        wait_for(lambda: engine.num_running == 8)
        more = served.client.post("/generate", json={"prompt": "Hi"}, headers=bearer("a"))
        assert (more.status_code, modest_requests(served)) == (429, [200, 200])
    assert engine.tenants == ["greedy"] * 8 + ["modest"] * 2


def test_a_batch_that_one_key_has_filled_makes_room_for_another(qwen_bundle):
    with serve_in_thread(qwen_bundle, **KEYS) as served, ExitStack() as stack:
        queue = served.service.queue
        for _ in range(8):
            stack.enter_context(send_raw(served, CHAT, {"messages": user("Hi"), "n": 8}, key="a"))
        wait_for(lambda: sum(ticket.has_begun() for ticket in list(queue.tickets)) == 64)
        assert modest_requests(served) == [200, 200]
        assert sum(ticket.key == "greedy" for ticket in list(queue.tickets)) == 64


def test_a_schema_is_no_quicker_for_another_key_having_sent_it(scripted):
    served, _ = scripted({"": HONEST}, **KEYS)
    body = {"prompt": "Hi", "response_format": {"type": "json_object"}}
    first_problem.cache_clear()
    num_compiled = []
    for key in "aab":
        served.client.post("/generate", json=body, headers=bearer(key)).raise_for_status()
        num_compiled.append(first_problem.cache_info().misses)
    assert num_compiled == [1, 1, 2]


@given(st.lists(st.sampled_from("abc"), min_size=20, max_size=80))
def test_the_queue_refuses_no_one_below_a_share_and_stays_bounded(arrivals):
    queue = Queue(12)
    with ExitStack() as stack:
        for key in arrivals:
            try:
                stack.enter_context(queue.admit(key))
            except ApiError:
                assert queue.waiting()[key] >= 12 / 3
                assert queue.waiting().total() >= 12
        assert queue.waiting().total() <= 12 + 6 + 4
    assert not queue.tickets


def test_slow_rendering_holds_up_no_other_key_and_is_skipped_for_who_left(scripted, monkeypatch):
    num_requests = 40  # more than any pool of threads has
    entered, release, render = [], threading.Event(), Chat.render

    def slow(chat, messages, *more):
        if messages[0]["content"] == "Long":
            entered.append(True)
            assert release.wait(120)
        return render(chat, messages, *more)

    monkeypatch.setattr(Chat, "render", slow)
    served, engine = scripted({"": HONEST}, **KEYS)
    with ExitStack() as stack:
        stack.callback(release.set)
        stack.callback(wait_for, lambda: not served.service.queue.tickets)
        for _ in range(num_requests):
            stack.enter_context(send_raw(served, "/generate", {"prompt": "Long"}, key="a"))
        wait_for(lambda: len(served.service.queue.tickets) == num_requests)
        assert modest_requests(served) == [200, 200]
    served.client.post("/generate", json={"prompt": "Hi"}, headers=bearer("a")).raise_for_status()
    assert 0 < len(entered) < num_requests
    assert engine.tenants.count("greedy") == 1
