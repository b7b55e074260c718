"""The attributes of a span, in the conventions of OpenTelemetry, OpenLLMetry, OpenInference, the AI SDK and others."""

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from cachebill.core.call import compute_digest
from cachebill.core.symbols import get_constant, opaque
from cachebill.logs.labels import (
    Fields,
    detect_framework,
    join_beta_headers,
    may_be_tag,
    select_listed_tags,
    select_tags,
)
from cachebill.logs.records.cells import to_text
from cachebill.logs.records.columns import is_unknown_count
from cachebill.logs.records.nesting import Record, get_object, parse_json_text
from cachebill.logs.span_batches import Role
from cachebill.providers.usage.spellings import get_count_field

ATTRIBUTE_NAMES = {
    "model": "gen_ai.response.model llm.response.model llm.model_name ai.response.model gen_ai.request.model "
    "llm.request.model embedding.model_name ai.model.id model",
    "request_model": "gen_ai.request.model llm.request.model ai.model.id",
    "provider": "anthropic.provider gen_ai.provider.name llm.provider gen_ai.system llm.system ai.model.provider",
    "url": "gen_ai.openai.api_base server.address",
    "address": "url.full http.url",
    "id": "gen_ai.response.id ai.response.id",
    "request_id": "request_id anthropic.request.id",
    "session": "gen_ai.conversation.id session.id conversation.id",
    "thread": "agent_id",
    "version": "service.version",
    "tier": "response.service_tier request.service_tier",
    "speed": "response.speed request.speed",
    "region": "response.inference_geo request.inference_geo",
    "ttl": "cache_ttl",
    "effort": "effort gen_ai.request.reasoning.level",
    "milliseconds": "duration_ms",
    "cost": "gen_ai.usage.cost gen_ai.cost.total_cost llm.cost.total operation.cost cost_usd",
    "stop_reason": "gen_ai.response.finish_reasons ai.response.finishReason anthropic.message.stop_reason stop_reason "
    "llm.finish_reason gen_ai.completion.0.finish_reason",
    "framework": "ai.request.headers.user-agent user_agent.original http.request.header.user-agent",
    "beta_headers": "ai.request.headers.anthropic-beta http.request.header.anthropic-beta",
    "user": "user.id enduser.id",
    "tag.app": "service.name",
    "tag.agent": "gen_ai.agent.name",
    "tag.environment": "deployment.environment.name deployment.environment",
}
"""The attributes of each field, in order of precedence."""

_KIND_ATTRIBUTES = ("openinference.span.kind", "gen_ai.operation.name", "traceloop.span.kind", "llm.request.type")
_ROLES: dict[str, Role] = {
    **dict.fromkeys(("llm", "chat", "completion", "text_completion", "generate_content", "embedding"), "call"),
    **dict.fromkeys(("embeddings", "generation"), "call"),
    **dict.fromkeys(("agent", "invoke_agent", "invoke_workflow", "workflow", "chain", "task"), "agent"),
    **dict.fromkeys(("tool", "execute_tool"), "tool"),
}
_PROVIDER_METADATA, _INVOCATION_PARAMETERS = "ai.response.providerMetadata", "llm.invocation_parameters"
_TAG_LISTS = ("tag.tags", "langfuse.trace.tags")
_KNOWN_ATTRIBUTES = frozenset(
    (
        *" ".join(ATTRIBUTE_NAMES.values()).split(),
        *_KIND_ATTRIBUTES,
        *_TAG_LISTS,
        *("ai.operationId", "output.value", "metadata", _PROVIDER_METADATA, _INVOCATION_PARAMETERS),
    )
)
_RATE_SETTING = re.compile(r"(?i)(?:^|\.)(?:(service_?tier|traffic_?type)|speed|inference_geo)$")
_PROVIDERS_OWN_COUNT = re.compile(
    r"gen_ai\.usage\.details\.(input|output|thoughts|tool_use_prompt|.*_tool_use_prompt)_t"
)
"""Pydantic AI repeats these beside its own input and output counts, which already include them."""
_METADATA_PREFIX = re.compile(
    r"(ai\.telemetry|langsmith|langfuse(\.trace|\.observation)?)\.metadata\.|metadata\."
    r"|traceloop\.association\.properties\."
)
_STANDARD_NAMESPACE = re.compile(
    r"(gen_ai|llm|ai|anthropic|openai|gcp|aws|embedding|openinference|traceloop|langfuse|logfire|graph|tool|retrieval"
    r"|http|url|server|client|net|network|rpc|db|code|exception|error|event|operation|span|otel|internal|telemetry"
    r"|process|host|os|container|k8s|resource|service|terminal|llm_request|managed_settings|parent|prompt)\."
    r"|(success|attempt|canonical_model|cache_outcome|query_source\w*|\w*_(ms|size|micros))$"
)
_NON_PROVIDERS = ("gcp.vertex.agent", "langchain")
_PROVIDER_ALIASES = {"firstparty": "anthropic", "foundry": "azure"}
_FOREIGN_MODELS = {"openai": ("claude", "gemini"), "gemini": ("claude", "gpt"), "anthropic": ("gemini", "gpt")}
"""By SDK, the models that show that it was pointed at another host."""
_RESPONSE_ID = re.compile(r'(?:\{\s*"id":\s*"|time-[-\d]+_)?((?:chatcmpl-|resp_|msg_)[-\w]+)')


@lru_cache(maxsize=16384)
def is_relevant(attribute: str) -> bool:
    """Return whether any function here reads `attribute`. Most of a span's attributes are prompt text."""
    return bool(_get_field_name(attribute) or _get_tag_key(attribute))


def select_field_attributes(attributes: Mapping[str, Any]) -> Record:
    """Return the attributes that hold counts or the fields of `ATTRIBUTE_NAMES`, with their values unwrapped."""
    selected = {}
    for attribute in attributes:
        if name := _get_field_name(attribute):
            is_invalid_count = isinstance(value := attributes[attribute], list) and get_count_field(name)
            selected[name] = value if is_invalid_count else _unwrap_value(value)  # Joined, [7, 234] would be 7,234.
    if "service_tier" in to_text(parameters := selected.get(_INVOCATION_PARAMETERS)):
        selected.setdefault("request.service_tier", get_object(parameters).get("service_tier"))
    if metadata := get_object(selected.get(_PROVIDER_METADATA)):
        usage = get_object(metadata, "anthropic", "usage")
        selected.setdefault("response.service_tier", get_object(metadata, "openai").get("serviceTier"))
        selected["cache_creation_input_tokens"] = get_object(metadata, "anthropic").get("cacheCreationInputTokens")
        selected |= {f"cache_creation.{name}": count for name, count in get_object(usage, "cache_creation").items()}
    return selected


def select_attribute_tags(attributes: Mapping[str, Any]) -> Fields:
    """Return the tags among `attributes`: metadata, tag lists, and attributes outside the standard namespaces."""
    metadata = {key: attributes[name] for name in attributes if (key := _get_tag_key(name))}
    tags = (
        select_tags(get_object(attributes.get("metadata")) | metadata) if metadata or "metadata" in attributes else {}
    )
    for name in _TAG_LISTS:
        if isinstance(listed := parse_json_text(attributes.get(name)), list):
            tags |= select_listed_tags(listed)
    return tags


def parse_role(kind: object) -> Role:
    return _ROLES.get(to_text(get_constant(kind)).lower(), "")


def find_role(attributes: Mapping[str, Any]) -> Role:
    if operation := to_text(attributes.get("ai.operationId")):
        return "call" if ".do" in operation else "tool" if "tool" in operation else "agent"
    for name in _KIND_ATTRIBUTES:
        if name in attributes and (role := parse_role(attributes[name])):
            return role
    return ""


def normalize_span_fields(fields: Fields, scope: str) -> None:
    """Reduce `url` and `provider` to what identifies the biller, and set `framework` from a User-Agent or `scope`."""
    if "url" in fields and ("." not in fields["url"] or fields["url"].replace(".", "").isdigit()):
        del fields["url"]
    if "address" in fields:
        fields["address"] = fields["address"].partition("?")[0]
    identifiers = scope, fields.pop("framework", ""), "langchain" * (fields.get("provider", "").lower() == "langchain")
    if framework := next(filter(None, map(detect_framework, identifiers)), ""):
        fields["framework"] = framework
    if "provider" in fields:
        fields["provider"] = _get_billing_provider(fields["provider"], fields.get("model", ""))
    if "beta_headers" in fields:
        fields["beta_headers"] = join_beta_headers(fields["beta_headers"])


@opaque
def find_response_id(*candidates: object) -> int:
    """Return the digest of a response id that starts a span's output or is part of its own id, or 0."""
    for candidate in candidates:
        text = candidate.get("id") if isinstance(candidate, dict) else candidate
        if isinstance(text, str) and (match := _RESPONSE_ID.match(text.lstrip())):
            return compute_digest(match[1])
    return 0


@lru_cache(maxsize=16384)
def _get_field_name(attribute: str) -> str:
    """Return the name under which `attribute` is read as a field or a count, or an empty string."""
    if match := _RATE_SETTING.search(attribute):
        setting = "service_tier" if match[1] else match[0].removeprefix(".")
        return f"{'request' if 'request' in attribute else 'response'}.{setting}"
    if attribute in _KNOWN_ATTRIBUTES:
        return attribute
    is_count = is_unknown_count(attribute) or (re.search("oken|usage", attribute) and get_count_field(attribute))
    return attribute if is_count and not _PROVIDERS_OWN_COUNT.match(attribute) else ""


@lru_cache(maxsize=16384)
def _get_tag_key(attribute: str) -> str:
    if match := _METADATA_PREFIX.match(attribute):
        return attribute[match.end() :]
    if attribute in ("service.namespace", "k8s.namespace.name", "k8s.deployment.name"):
        return attribute
    is_custom = not (_STANDARD_NAMESPACE.match(attribute) or _get_field_name(attribute))
    return attribute if is_custom and may_be_tag(attribute) else ""


def _unwrap_value(value: object) -> object:
    """Return a list as text, and the number in `{"intValue": 5}`, which some exporters store as it was sent."""
    if isinstance(value, list):
        return _join_values(value)
    if isinstance(value, dict) or (isinstance(value, str) and value.startswith('{"intValue"')):
        return get_object(value).get("intValue", value)
    return value


@opaque
def _join_values(values: list[object]) -> str:
    return ",".join(map(str, values))


@lru_cache(maxsize=1024)
def _get_billing_provider(system: str, model: str) -> str:
    provider = _PROVIDER_ALIASES.get(system.lower(), system.lower()).replace("az.ai", "azure.ai")
    if not provider.startswith(("aws.", "azure.", "gcp.")):
        provider = provider.partition(".")[0]
    return "" if provider in _NON_PROVIDERS or model.startswith(_FOREIGN_MODELS.get(provider, ())) else provider
