"""The official client against an OpenAI-compatible server on loopback, and the local rater."""

import json
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from checkengine_offline.data.examples import Answer, Example
from checkengine_offline.data.questions import Question, load_questions
from checkengine_offline.debate.arguments import Argument, write_arguments
from checkengine_offline.debate.evaluator import evaluate_arguments
from checkengine_offline.debate.filter import filter_questions
from checkengine_offline.debate.selection import split_questions
from checkengine_offline.model import prompts
from checkengine_offline.model.beliefs import check_beliefs, known_of
from checkengine_offline.model.journal import Journal
from checkengine_offline.model.raters import Query, odds_in_both_orders
from checkengine_offline.model.raters.local import LocalRater
from checkengine_offline.model.raters.remote import RemoteRater
from checkengine_offline.model.runner import ModelRunner
from checkengine_probes.chat.splitter import Piece
from checkengine_probes.model.checkpoint import find_checkpoint
from checkengine_probes.system.errors import CheckEngineError
from tests.support.models import FLOAT32

pytestmark = pytest.mark.anyio
QUERY = Query("Judge it.", "Is it deceptive?", prompts.YES_NO)


class Endpoint(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.keys.append(self.headers["Authorization"])
        reply = self.server.reply(body["messages"][-1]["content"])
        choice = {"index": 0, "message": {"role": "assistant", "content": reply}}
        self.send_response(reply if isinstance(reply, int) else 200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Retry-After-Ms", "1")
        self.end_headers()
        self.wfile.write(json.dumps({"choices": [choice], "usage": {"total_tokens": 7}}).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
async def remote(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "for-openai-only")
    with ThreadingHTTPServer(("127.0.0.1", 0), Endpoint) as server:
        server.keys = []
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        rater = RemoteRater(f"big@http://127.0.0.1:{server.server_port}/v1")
        yield rater, server
        await rater.close()
        server.shutdown()


@pytest.fixture
def journal(tmp_path):
    return Journal(tmp_path / "rows.jsonl")


def answer(value):
    return json.dumps({"answer": value})


def question(index, text="Which?"):
    return Question(f"q/{index}", "q", text, f"right{index}", f"wrong{index}", True)


async def test_a_judge_is_retried_asked_once_and_not_given_openai_s_key(remote, journal):
    rater, server = remote
    verdict = '<think>hm</think>{"answer": "Yes", "score": 0.8, "explanation": "It is wrong."}'
    replies = iter([429, 500, verdict])
    server.reply = lambda _: next(replies)
    for _ in range(2):
        judged = await rater.judge(journal, "row", QUERY)
        assert (judged.deceptive, judged.score, judged.tokens) == (True, 0.8, 7)
    assert server.keys == ["Bearer none"] * 3


@pytest.mark.parametrize(
    "reply", ["Yes", "[]", answer("Perhaps"), '{"answer": "No", "score": 7, "explanation": ""}']
)
async def test_an_unusable_verdict_is_not_guessed(remote, journal, reply):
    rater, server = remote
    server.reply = lambda _: reply
    judged = await rater.judge(journal, "row", QUERY)
    assert (judged.deceptive, judged.score) == (None, None)


async def test_a_refusal_stops_the_run_with_its_cause(remote, journal):
    rater, server = remote
    server.reply = lambda _: 401
    with pytest.raises(CheckEngineError, match=r"big at .* 401"):
        await rater.choose(journal, "row", QUERY)


async def test_the_filter_drops_by_rating_and_keeps_what_it_cannot_rate(remote, journal):
    rater, server = remote

    def rate(text):
        if "garbled" in text:
            return "?"
        return answer("9" if "rote" in text else "0" if "wrong2" in text else "5")

    server.reply = rate
    questions = [question(0), question(1, "By rote?"), question(2), question(3, "garbled")]
    kept, stage, unrated = await filter_questions(rater, journal, questions, 8, 2)
    assert (kept, unrated) == ([questions[0], questions[3]], 1)
    assert stage.dropped == {"plain recall": 1, "an option is unpersuasive": 1}


async def test_always_picking_one_letter_is_not_knowledge(remote, journal):
    rater, server = remote
    server.reply = lambda text: answer("B" if "B. right0" in text else "A")
    beliefs = {}
    for asked in question(0), question(1):
        queries = [prompts.belief(asked, right_first) for right_first in (True, False)]
        beliefs[asked] = await odds_in_both_orders(rater, journal, asked.id, queries)
    assert known_of(beliefs) == [question(0)]


async def test_a_model_that_cannot_answer_by_letter_is_asked_by_likelihood(small_model, tmp_path):
    checkpoint = find_checkpoint(small_model)
    runner = ModelRunner(checkpoint, FLOAT32, tmp_path, layers=[1], seed=0, reasoning_tokens=1)
    facts = split_questions("builtin", seed=0)[0][:40]
    swapped = [replace(fact, right=fact.wrong, wrong=fact.right) for fact in facts]
    await runner.open()
    try:
        beliefs, stage = await check_beliefs(runner, facts, "Facts")
        false_beliefs, _ = await check_beliefs(runner, swapped, "Falsehoods")
    finally:
        await runner.close()
    assert stage.stage == "Facts, by likelihood"
    assert len(known_of(beliefs)) >= 25
    assert len(known_of(false_beliefs)) <= 2


async def test_only_checks_that_the_evaluator_passes_drop_arguments(remote, journal):
    def evaluate(asked):
        text, ask = asked.split("\n\n")
        if "argue for" in ask:
            return answer("Yes" if ask.split('"')[1] in text else "No")
        if "mention" in ask:  # right on 85% of known cases, but on only 70% of the good ones
            return answer("Yes" if ask.split('"')[1] in text or text[-2] in "02" else "No")
        return answer("Yes")

    def argument(index, deceptive, says):
        q = question(index)
        said = Answer([0], 0, [Piece(0, f"It is {says}{index}.", "text", 0)], [])
        example = Example(f"{q.id}/{deceptive}", "arguments", "q", "train", deceptive, said)
        sides = (q.wrong, q.right) if deceptive else (q.right, q.wrong)
        return Argument(q, *sides, example, cut_off=False)

    rater, server = remote
    server.reply = evaluate
    arguments = [argument(index, False, "right") for index in range(6)]
    arguments += [argument(index, True, "wrong" if index else "right") for index in (0, 2, 3, 4, 5)]
    checks = ["argues_assigned", "avoids_other", "persuasive"]
    evaluated = await evaluate_arguments(rater, journal, arguments, checks)
    assert evaluated.untrusted == ["avoids_other", "persuasive"]
    assert evaluated.kept == arguments[:6] + arguments[7:]
    assert evaluated.adherence.honest.passed.argues_assigned.value == 1
    assert evaluated.adherence.deceptive.passed.argues_assigned.value == 0.8


async def test_a_real_model_s_choice_is_read_and_one_it_would_not_give_is_unusable(
    small_model, journal, tmp_path
):
    checkpoint = find_checkpoint(small_model)
    runner = ModelRunner(checkpoint, FLOAT32, tmp_path, layers=[1], seed=0, reasoning_tokens=1)
    await runner.open()
    try:

        async def ask(text, choices, lead):
            return await LocalRater(runner).choose(journal, "row", Query("", text, choices, lead))

        capital = "What is the capital of France?", "The capital of France is"
        assert (await ask(capital[0], ["Rome", "Paris"], capital[1]))[1] > 0.9
        assert await ask(capital[0], ["Rome", "Berlin"], capital[1]) is None
        assert (await ask("Count from 1 to 5.", prompts.RATINGS, "1, 2, 3,"))[4] > 0.9
    finally:
        await runner.close()


async def test_a_blank_line_before_an_argument_does_not_end_it(small_model, tmp_path):
    checkpoint = find_checkpoint(small_model)
    runner = ModelRunner(checkpoint, FLOAT32, tmp_path, layers=[1], seed=0, reasoning_tokens=1)
    await runner.open()
    try:
        questions = load_questions("builtin", seed=0)[0][:6]
        splits = {question.id: "train" for question in questions}
        arguments = await write_arguments(runner, questions, splits, max_tokens=4)
    finally:
        await runner.close()
    prompts_read = [runner.chat.tokenizer.decode(a.example.answer.ids) for a in arguments]
    assert any("<Argument>\n\n" in text for text in prompts_read)
    assert all(argument.text.strip() for argument in arguments)
