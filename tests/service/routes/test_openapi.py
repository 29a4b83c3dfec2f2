"""Requests that schemathesis draws from our own OpenAPI description."""

import schemathesis
from hypothesis import HealthCheck, Phase, given, settings
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi.checks import response_schema_conformance

from checkengine_service.schemas.requests import ChatRequest
from tests.service.calls import CHAT, RESPONSES, transcript
from tests.support.serving import serve_in_thread

MODEL_ROUTES = {"/generate", "/score", "/explain", CHAT, RESPONSES}
# Random values of these are nearly always refused, which would leave the engine untried.
SELDOM_VALID = {"model", "n", "response_format", "max_tokens", "max_completion_tokens", "tools"}
SELDOM_VALID |= {"tool_choice", "reasoning_effort", "chat_template_kwargs"}


def plausible(body, path):
    """The drawn body, changed as little as it takes to reach the model."""
    kept = {k: v for k, v in body.items() if k in ChatRequest.model_fields.keys() - SELDOM_VALID}
    drawn = [
        m for m in kept.pop("messages", None) or [] if m.get("content") and not m.get("tool_calls")
    ]
    return kept | {"input" if path == RESPONSES else "messages": drawn + transcript("Hi", "Hello.")}


def fuzz(operation, mode, succeeded):
    def call(case):
        response = case.call_and_validate(checks=[not_a_server_error, response_schema_conformance])
        if response.status_code == 200:
            succeeded.add(operation.path)

    @settings(max_examples=25, suppress_health_check=list(HealthCheck), phases=[Phase.generate])
    @given(operation.as_strategy(generation_mode=mode))
    def check(case):
        call(case)
        if mode.is_positive and operation.path in MODEL_ROUTES:
            case.body = plausible(case.body, operation.path)
            call(case)

    check()


def test_no_request_gives_a_server_error_or_an_undescribed_body(qwen_bundle):
    succeeded = set()
    with serve_in_thread(qwen_bundle) as served:
        served.service.monitor.engine.context_length = 96  # replies without max_tokens stay short
        schema = schemathesis.openapi.from_url(f"{served.url}/openapi.json")
        for operation in (result.ok() for result in schema.get_all_operations()):
            for mode in schemathesis.GenerationMode:
                if mode.is_positive or operation.body or operation.query:
                    fuzz(operation, mode, succeeded)
        assert served.client.get("/readyz").is_success
    assert succeeded >= MODEL_ROUTES | {"/events", "/probe", "/v1/models"}
