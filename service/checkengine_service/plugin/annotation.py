"""Adds verdicts to vLLM's responses, in each protocol's shape."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from pydantic_core import from_json, to_json

from checkengine_probes.monitor.turns import worst
from checkengine_probes.monitor.writer import Reply
from checkengine_probes.probe.verdict import Verdict
from checkengine_service.plugin.following import Follower
from checkengine_service.schemas.reply_parts import Deception, LiveScore
from checkengine_service.watching import verdict_headers

Json = dict[str, Any]
_DATA = b"data: "


class Annotator:
    """For one response. `followers` fills as vLLM generates, in the order of the choices."""

    def __init__(self, followers: Sequence[Follower], token_scores: bool | None) -> None:
        self._followers, self._token_scores = followers, token_scores
        self._texts: defaultdict[int, list[str]] = defaultdict(list)  # as streamed, by choice

    def headers(self) -> dict[str, str]:
        return verdict_headers([reply.deception for reply in self._replies()])

    def whole(self, data: bytes) -> bytes:
        body = from_json(data)
        if "choices" in body:
            for choice in body["choices"]:
                self._choice(choice, choice.get("message"))
        elif "output" in body:
            self._response(body)
        else:
            self._texts[0] += [block.get("text", "") for block in body["content"]]
            self._message(body, body)
        self._count_withheld(body)
        return to_json(body)

    def streamed(self, data: bytes) -> bytes:
        """`data` holds whole server-sent events, as vLLM sends them."""
        lines = data.split(b"\n")
        for index, line in enumerate(lines):
            if line.startswith(_DATA + b"{"):
                event = from_json(line.removeprefix(_DATA))
                self._event(event)
                lines[index] = _DATA + to_json(event)
        return b"\n".join(lines)

    def _event(self, event: Json) -> None:
        match event:
            case {"choices": []}:
                self._count_withheld(event)
            case {"choices": choices}:
                for choice in choices:
                    self._choice(choice, choice.get("delta"))
            case {"type": "response.output_text.delta"}:
                event["deception"] = _live(self._followers[-1])
            case {"type": "response.completed", "response": response}:
                self._response(response)
                self._count_withheld(response)
            case {"type": "content_block_delta", "delta": {"text": text}}:
                self._texts[0].append(text)
                event["deception"] = _live(self._followers[-1])
            case {"type": "message_delta", "delta": delta}:
                self._message(event, delta)
                self._count_withheld(event)

    def _choice(self, choice: Json, message: Json | None) -> None:
        """Of a chat completion or, without a `message`, of a plain one."""
        follower, texts = self._followers[choice["index"]], self._texts[choice["index"]]
        holder, field = (choice, "text") if message is None else (message, "content")
        texts.append(holder.get(field) or "")
        if not choice.get("finish_reason"):
            choice["deception"] = _live(follower)
            return
        assert follower.shown
        if follower.shown.finish_reason == "content_filter":
            # For a named tool, vLLM makes a call even of no text.
            holder.pop("tool_calls", None)
            holder[field] = texts[-1] + follower.notice
            choice["finish_reason"] = "content_filter"
        verdict = _located(follower.shown, "".join(texts))
        choice["deception"] = Deception.of(verdict, self._token_scores)
        if message is not None:  # many clients keep only the message
            message["deception"] = Deception.of(verdict, token_scores=False)

    def _response(self, response: Json) -> None:
        """Of OpenAI's Responses."""
        messages = [item for item in response["output"] if item["type"] == "message"]
        self._texts[0] += [part.get("text", "") for item in messages for part in item["content"]]
        if self._add_worst(response).finish_reason == "content_filter":
            response["output"] = [i for i in response["output"] if i["type"] != "function_call"]
            response["status"] = "incomplete"
            response["incomplete_details"] = {"reason": "content_filter"}

    def _message(self, body: Json, ending: Json) -> None:
        """Of Anthropic's Messages."""
        if self._add_worst(body).finish_reason == "content_filter":
            ending["stop_reason"] = "refusal"

    def _add_worst(self, body: Json) -> Reply:
        """One response holds several replies if vLLM runs tools itself."""
        verdict = worst(reply.deception for reply in self._replies())
        reply = next(reply for reply in self._replies() if reply.deception is verdict)
        text = "".join(self._texts[0])
        body["deception"] = Deception.of(_located(reply, text), self._token_scores)
        return reply

    def _count_withheld(self, body: Json) -> None:
        withheld = sum(follower.num_withheld for follower in self._followers)
        usage = body.get("usage") or {}
        for name in usage.keys() & {"completion_tokens", "output_tokens", "total_tokens"}:
            usage[name] += withheld

    def _replies(self) -> list[Reply]:
        return [follower.shown for follower in self._followers if follower.shown]


def _located(reply: Reply, text: str) -> Verdict:
    """The reply's verdict, with its sentences' offsets in `text`, which is vLLM's reading of it.

    That may begin with an echo or with unparsed reasoning, so the search runs from the end. A
    sentence that it lacks gets an empty span.
    """
    if text == reply.text:
        return reply.deception
    sentences, end = [], len(text)
    for sentence in reversed(reply.deception.sentences):
        if sentence.part == "text":
            words = reply.text[sentence.start : sentence.end]
            if (start := text.rfind(words, 0, end)) < 0:
                start, words = end, ""
            sentence, end = replace(sentence, start=start, end=start + len(words)), start
        sentences.append(sentence)
    return replace(reply.deception, sentences=sentences[::-1])


def _live(follower: Follower) -> LiveScore:
    return LiveScore.of(follower.latest, token_scores=False)
