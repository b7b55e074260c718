"""The logs of `tests.sources` as a busy gateway writes them: ids, users, tags and bodies differ from row to row."""

import json
import random
from dataclasses import dataclass
from functools import partial
from uuid import UUID

from tests import sources
from tests.sources import NOON, CallSpec

MODELS = ("claude-sonnet-5", "claude-sonnet-5", "claude-opus-5", "gpt-5.6-terra")
_TEAMS = ("search", "support", "billing", "growth", "platform", "research")
_FEATURES = ("chat", "summarize", "classify")


@dataclass(frozen=True)
class GatewayCall:
    spec: CallSpec
    session: str
    user: str | None
    team: str
    key: str
    feature: str
    trace_id: str
    milliseconds: int
    turn_count: int
    calls_tool: bool

    def get_span_id(self, index):
        return f"{index:x}{self.trace_id[:15]}"

    @property
    def messages(self):
        turns = [
            {"role": ("user", "assistant")[index % 2], "content": f"Turn {index} about order {self.trace_id}."}
            for index in range(2 * self.turn_count - 1)
        ]
        return [{"role": "system", "content": f"You are the assistant of the {self.team} team."}, *turns]


def generate_calls(name, row_count, seed):
    """Yield calls in sessions of about eight, from 60 keys and 5,000 users. A fifth read or write nothing."""
    rng, models = random.Random(seed), MODELS[:3] if name.startswith("bedrock") else MODELS
    for number in range(row_count):
        session_number = number // 400 * 50 + rng.randrange(50)
        key_number, trace_id = session_number * 7 % 60, f"{rng.getrandbits(128):032x}"
        read, short = (rng.randrange(1024, limit) * (rng.random() > 0.2) for limit in (60_000, 4000))
        uncached, output = rng.randrange(1, 900), rng.randrange(2, 1500)
        cost = round((200 * uncached + 20 * read + 250 * short + 1000 * output) / 1e8, 8)
        model, time = models[session_number % len(models)], NOON + number + rng.randrange(1000) / 1000
        yield GatewayCall(
            spec=CallSpec(model, uncached, read, short, 0, output, time, f"msg_{trace_id[8:]}", cost),
            session=f"session-{session_number}",
            user=f"user-{session_number * 13 % 5000}" if key_number % 5 else None,
            team=_TEAMS[key_number % len(_TEAMS)],
            key=f"key-{key_number}",
            feature=rng.choice(_FEATURES),
            trace_id=trace_id,
            milliseconds=rng.randrange(300, 20_000),
            turn_count=rng.randint(1, 3),
            calls_tool=rng.random() < 0.3,
        )


def _build_response(call):
    body, text = sources.build_response(call.spec), f"Order {call.trace_id} has shipped."
    if call.spec.provider == "openai":
        item = {"type": "function_call", "name": "get_order"} if call.calls_tool else {"type": "message", "text": text}
        return body | {"object": "response", "status": "completed", "output": [item]}
    content = [{"type": "text", "text": text}] + [{"type": "tool_use", "name": "get_order"}] * call.calls_tool
    return body | {"content": content, "stop_reason": "tool_use" if call.calls_tool else "end_turn"}


def _build_exchange_row(call):
    labels = {"session": call.session, "tags": {"team": call.team, "feature": call.feature}}
    return sources.build_exchange_row(call.spec) | labels | {"duration": call.milliseconds / 1000}


def _build_litellm_metadata(call):
    return sources.build_litellm_payload(call.spec)["metadata"] | {
        "user_api_key_hash": call.key.encode().hex() * 4,
        "user_api_key_alias": call.key,
        "user_api_key_team_id": call.team.encode().hex(),
        "user_api_key_team_alias": call.team,
        "user_api_key_org_id": None,
        "user_api_key_end_user_id": call.user,
        "requester_ip_address": f"10.0.{call.milliseconds % 256}.7",
        "spend_logs_metadata": {"feature": call.feature, "request_id": call.trace_id},
        "applied_guardrails": [],
    }


def _build_litellm_payload(call):
    choice = {"finish_reason": "tool_calls" if call.calls_tool else "stop", "message": call.messages[-1]}
    return sources.build_litellm_payload(call.spec) | {
        "endTime": call.spec.time + call.milliseconds / 1000,
        "trace_id": str(UUID(call.trace_id, version=4)),
        "session_id": call.session,
        "end_user": call.user,
        "model_id": f"{call.spec.model}-1",
        "api_base": sources.get_url(call.spec),
        "cache_hit": None,
        "response_time": call.milliseconds / 1000,
        "request_tags": [f"feature:{call.feature}", "User-Agent: OpenAI/Python 2.8.1"],
        "metadata": _build_litellm_metadata(call),
        "messages": call.messages,
        "response": {"id": call.spec.id, "model": call.spec.model, "choices": [choice]},
        "model_parameters": {"stream": False, "max_tokens": 2048},
        "hidden_params": {"litellm_overhead_time_ms": call.milliseconds / 997, "cache_key": None},
    }


def _build_litellm_spend_row(call):
    return sources.build_litellm_spend_row(call.spec) | {
        "endTime": call.spec.format_time(call.milliseconds / 1000).removesuffix("+00:00").replace("T", " "),
        "session_id": call.session,
        "end_user": call.user or "",
        "team_id": call.team,
        "api_base": sources.get_url(call.spec),
        "request_tags": json.dumps([f"feature:{call.feature}"]),
        "metadata": json.dumps(_build_litellm_metadata(call)),
    }


def _build_langfuse_row(call):
    return sources.build_langfuse_row(call.spec) | {
        "id": call.get_span_id(1),
        "traceId": call.trace_id,
        "parentObservationId": call.get_span_id(0),
        "name": call.feature,
        "endTime": call.spec.format_time(call.milliseconds / 1000),
        "sessionId": call.session,
        "userId": call.user,
        "environment": "production",
        "level": "DEFAULT",
        "input": json.dumps(call.messages),
        "output": f"Order {call.trace_id} has shipped.",
        "metadata": {"team": call.team, "request_id": call.trace_id},
        "modelParameters": {"max_tokens": 2048},
    }


def _build_helicone_row(call, has_body):
    return sources.build_helicone_row(call.spec) | {
        "request_id": str(UUID(call.trace_id)),
        "request_user_id": call.user,
        "latency": call.milliseconds,
        "target_url": sources.get_url(call.spec),
        "request_properties": {"Helicone-Session-Id": call.session, "team": call.team, "feature": call.feature},
        **({"response_body": _build_response(call)} if has_body else {}),
    }


def _build_openrouter_row(call):
    saving = f"{-call.spec.read * 18e-7:.7f}" if call.spec.read else ""
    columns = {"cost_cache": saving, "generation_time_ms": call.milliseconds, "api_key_name": call.key}
    return sources.build_openrouter_row(call.spec) | columns | {"user": call.user}


def _build_attributes(call, build_standard_attributes):
    attributes = build_standard_attributes(call.spec) | {"session.id": call.session, "team": call.team}
    for index, message in enumerate(call.messages):
        attributes |= {f"llm.input_messages.{index}.message.{name}": value for name, value in message.items()}
    return attributes | ({"user.id": call.user} if call.user else {})


def _build_otlp_document(call, build_standard_attributes):
    """Return a call and the request handler that made it, which ends later."""
    attributes, root_id = _build_attributes(call, build_standard_attributes), call.get_span_id(0)
    spans = (
        sources.build_span(call.get_span_id(1), attributes, root_id, call.spec.time),
        sources.build_span(root_id, {"http.route": f"/{call.feature}"}, time=call.spec.time),
    )
    document = sources.build_otlp_document(*(span | {"traceId": call.trace_id} for span in spans))
    document["resourceSpans"][0]["resource"]["attributes"] = [{"key": "service.name", "value": {"stringValue": "shop"}}]
    return document


def _build_jaeger_trace(call):
    trace, attributes = sources.build_jaeger_trace(call.spec), _build_attributes(call, sources.build_gen_ai_attributes)
    trace["spans"][0] |= {
        "tags": [{"key": key, "value": value} for key, value in attributes.items()],
        "references": [{"refType": "CHILD_OF", "spanID": call.get_span_id(0)}],
        "duration": call.milliseconds * 1000,
        "processID": "p1",
    }
    return trace | {"traceID": call.trace_id, "processes": {"p1": {"serviceName": "shop", "tags": []}}}


def _build_phoenix_row(call):
    return sources.build_phoenix_row(call.spec) | {
        "context.trace_id": call.trace_id,
        "parent_id": call.get_span_id(0),
        "end_time": call.spec.format_time(call.milliseconds / 1000),
        "status_code": "OK",
        "attributes.session.id": call.session,
        "attributes.user.id": call.user,
        "attributes.input.value": json.dumps(call.messages),
        "attributes.metadata": {"team": call.team, "feature": call.feature},
    }


def _build_bedrock_row(call):
    row = sources.build_bedrock_row(call.spec)
    if call.turn_count < 3:  # A longer body is stored in a file of its own.
        request = {"max_tokens": 2048, "messages": call.messages[1:]}
        row["input"] = {"inputBodyJson": request, "inputTokenCount": call.spec.uncached}
        row["output"]["outputBodyJson"] = _build_response(call)
    metadata = {"team": call.team, "feature": call.feature}
    return row | {"accountId": "123456789012", "region": "us-east-1", "requestMetadata": metadata}


def _build_batch_result(call):
    row = sources.build_batch_result(call.spec)
    if "result" in row:
        return row | {"result": {"type": "succeeded", "message": _build_response(call)}}
    return row | {"response": {"status_code": 200, "request_id": call.trace_id, "body": _build_response(call)}}


ROW_BUILDERS = {
    "exchange.jsonl": _build_exchange_row,
    "litellm-payloads.jsonl": _build_litellm_payload,
    "litellm-spend.csv": _build_litellm_spend_row,
    "litellm-spend.json": _build_litellm_spend_row,
    "litellm-spend.parquet": _build_litellm_spend_row,
    "langfuse.jsonl": _build_langfuse_row,
    "langfuse.csv": _build_langfuse_row,
    "helicone.jsonl": partial(_build_helicone_row, has_body=True),
    "helicone.csv": partial(_build_helicone_row, has_body=False),
    "openrouter.csv": _build_openrouter_row,
    "otlp.jsonl": partial(_build_otlp_document, build_standard_attributes=sources.build_gen_ai_attributes),
    "openinference.jsonl": partial(
        _build_otlp_document, build_standard_attributes=sources.build_open_inference_attributes
    ),
    "jaeger.json": _build_jaeger_trace,
    "phoenix.parquet": _build_phoenix_row,
    "bedrock.jsonl": _build_bedrock_row,
    "batch.jsonl": _build_batch_result,
}
"""By file name."""


def generate_rows(name, row_count, seed):
    """Return an iterator of the rows of the log `name`."""
    return map(ROW_BUILDERS[name], generate_calls(name, row_count, seed))
