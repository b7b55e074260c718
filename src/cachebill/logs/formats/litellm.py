"""LiteLLM's logging payloads and spend logs. Its `prompt_tokens` includes cached tokens for every model."""

import base64
import re
from collections.abc import Iterable
from contextlib import suppress

from msgspec.structs import replace
lazy import polars as pl

from cachebill.core.call import Call, Detail
from cachebill.core.problems import FailedCallError
from cachebill.core.symbols import opaque
from cachebill.logs.labels import Fields, names_end_user, parse_request_headers, select_listed_tags, select_tags
from cachebill.logs.records.bodies import apply_logged_request, find_rate_settings
from cachebill.logs.records.cells import parse_flag, to_text
from cachebill.logs.records.counts import apply_counts
from cachebill.logs.records.nesting import (
    Record,
    get_object,
    normalize_keys,
    parse_json_text,
    parse_objects,
    require_object,
)
from cachebill.logs.records.reader import RecordReader
from cachebill.logs.specialization import specialize
from cachebill.providers.content import find_stop_reason
from cachebill.providers.response import build_failed_call_error
from cachebill.providers.routing import parse_endpoint
from cachebill.providers.usage import get_charge
from cachebill.providers.usage.counts import Counts, parse_counts
lazy from cachebill.core.calls import CallTable, replace_label
lazy from cachebill.core.record_ids import replace_surrogates

_WRAPPED_ID_PREFIX = "resp_" + base64.b64encode(b"litellm:custom_").decode()
_UUID4 = re.compile(r"[0-9a-f]{8}-[0-9a-f]{4}-4[0-9a-f]{3}-[0-9a-f]{4}-[0-9a-f]{12}")
_match_uuid = opaque(_UUID4.fullmatch)
_NON_MODEL_CALL_TYPES = ("mcp", "vector_store", "file", "batch")
_PREFIX_SETTINGS = ("tools", "tool_choice", "response_format", "reasoning_effort", "thinking", "parallel_tool_calls")
_CACHE_SETTINGS = ("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "cache_control")
_ALIAS_TAGS = {"user_api_key_team_alias": "tag.team", "user_api_key_alias": "tag.key"}


class LiteLLMReader(RecordReader):
    client = "litellm"
    column_names = {  # noqa: RUF012
        "model": "model",
        "request_model": "",
        "provider": "custom_llm_provider",
        "time": "startTime",
        "account": "model_id",
        "cost": "response_cost spend",
        "user": "end_user user",
        "call_type": "call_type",
        "status": "status",
        "response_cache_hit": "cache_hit",
        "trace": "trace_id",
    }
    signature_keys = ("call_type startTime", "startTime spend prompt_tokens", "startTime response_cost")

    @specialize
    def read_record(self, record: Record) -> Iterable[Call]:
        row = normalize_keys(record)
        metadata, response = require_object(row, "metadata"), get_object(row, "response")
        fields, counts = self.read_fields(record)
        if usage := _find_usage(row, metadata, response):
            counts = parse_counts(usage, counts)
        if not self._reached_provider(fields, counts):
            return ()
        _add_endpoint_fields(fields, row, metadata, response)
        _add_label_fields(fields, metadata, response)
        _add_tags(fields, row, metadata)
        call = self.build_call(fields, counts, summed=fields.get("tier") == "batch")
        unknown_ttl_tokens = apply_counts(call, _repair_counts(counts), self.context, input_includes_cache=True)
        if call.endpoint.provider == "openrouter" and (charge := get_charge(usage)) is not None:
            call.detail = replace(call.detail or Detail(), charged_usd=charge)
        if not usage and counts.read is None:
            self.report_missing_cache_counts(call, fields, "Export the metadata column too.")
        is_chat = fields.get("call_type") in ("completion", "acompletion")
        # With breakpoints that the gateway added, the client's messages are not what the provider received.
        is_usable = is_chat and "model_parameters" in record and not metadata.get("litellm_gateway_injected_cache")
        is_needed = self.context.settings.reads_prompts or unknown_ttl_tokens
        body = _build_request(record, call.endpoint.model) if is_usable and is_needed else {}
        apply_logged_request(self.context, call, body, unknown_ttl_tokens, "chat")
        return (call,)

    def _reached_provider(self, fields: Fields, counts: Counts) -> bool:
        if parse_flag(fields.get("response_cache_hit")):
            self.skip_cached_response("LiteLLM")
            return False
        if not counts.input and fields.get("status", "").lower() == "failure":
            raise build_failed_call_error()
        if not counts.input and any(name in fields.get("call_type", "") for name in _NON_MODEL_CALL_TYPES):
            raise FailedCallError("not a call to a model")
        return True


def remove_generated_sessions(calls: CallTable, files: Iterable[str]) -> CallTable:
    """Return `calls` without the random session that LiteLLM gave each call in `files` that had none."""
    session = calls.get_label("session")
    is_generated = (
        pl.col("file").is_in(list(map(replace_surrogates, files)))
        & pl.struct("file", calls.hash_label("session")).is_unique()
        & session.str.contains(f"^(?:{_UUID4.pattern})$")
    )
    return replace_label(calls, "session", pl.when(is_generated).then(pl.lit("")).otherwise(session))


def _find_usage(row: Record, metadata: Record, response: Record) -> Record:
    """Return the object that has the cache counts, from wherever this version stores it."""
    usage = get_object(metadata, "usage_object") or get_object(metadata, "additional_usage_values")
    if usage := usage or get_object(row, "hiddenparams", "usage_object"):
        return usage
    usage = get_object(response, "usage") or get_object(row, "usage")
    # `input_tokens` is the provider's own count, which may exclude cached tokens.
    return usage | {"input_tokens": None} if usage and "prompt_tokens" not in usage else usage


def _add_endpoint_fields(fields: Fields, row: Record, metadata: Record, response: Record) -> None:
    if fields.get("provider", "openai") != "openai" and "url" in fields and not _selects_rates(fields["url"]):
        del fields["url"]  # Otherwise it matters only for a host that is called through OpenAI's API.
    if "model" in fields:
        fields["model"] = fields["model"].removeprefix(f"{fields.get('provider')}/").removeprefix("converse/")
    if fields.get("provider") == "azure" and to_text(response.get("model")):
        fields["model"] = to_text(response["model"])  # The model column has the deployment's name.
    breakdown = metadata.get("cost_breakdown") or row.get("costbreakdown")
    if "batch" in fields.get("call_type", ""):
        fields["tier"] = "batch"
    elif response or breakdown or "modelparameters" in row or "proxyserverrequest" in row:
        fields |= find_rate_settings(response, breakdown, row.get("modelparameters"), row.get("proxyserverrequest"))


def _selects_rates(url: str) -> bool:
    endpoint = parse_endpoint(url)
    has_own_rates = endpoint.region or endpoint.service or endpoint.provider == "vertex"
    return bool(endpoint.provider and has_own_rates) and endpoint.provider != "aws"


def _add_label_fields(fields: Fields, metadata: Record, response: Record) -> None:
    if "session" in fields and fields["session"] == fields.get("trace") and _match_uuid(fields["session"]):
        del fields["session"]
    if fields.get("id", "").startswith(_WRAPPED_ID_PREFIX):
        fields["id"] = _unwrap_id(fields["id"])
    if headers := metadata.get("requester_custom_headers") or metadata.get("headers"):
        fields |= parse_request_headers(get_object(headers))
    if user_agent := metadata.get("user_agent"):
        fields |= parse_request_headers({"user-agent": user_agent})
    if response:
        fields["stop_reason"] = find_stop_reason((response,))
        if fields.get("provider") == "openrouter":
            fields["upstream"] = to_text(response.get("provider"))


@opaque
def _unwrap_id(wrapped_id: str) -> str:
    """Return the provider's id within one that LiteLLM made for the Responses API."""
    with suppress(ValueError):
        return base64.b64decode(wrapped_id[5:]).decode().rpartition("response_id:")[2]
    return wrapped_id


def _add_tags(fields: Fields, row: Record, metadata: Record) -> None:
    """A team's alias takes precedence over a `team:` tag, and that over the team's id."""
    if team_id := to_text(metadata.get("user_api_key_team_id")):
        fields["tag.team"] = team_id
    for name in ("requester_metadata", "spend_logs_metadata"):
        if entries := metadata.get(name):
            fields |= select_tags(get_object(entries))
    if isinstance(tags := parse_json_text(row.get("requesttags")), list):
        fields |= select_listed_tags(tags)
    for name, field in _ALIAS_TAGS.items():
        if (alias := to_text(metadata.get(name))) and not names_end_user("", alias):
            fields[field] = alias


def _repair_counts(counts: Counts) -> Counts:
    if not (counts.input or counts.output or counts.cached):
        return Counts()  # LiteLLM logs zeros when it saw no usage.
    read, logged_input = counts.read or 0, counts.input or 0
    if read <= logged_input < counts.cached and counts.total in (None, logged_input + (counts.output or 0)):
        # Older versions added reads to Claude's input count, but not writes.
        counts.input, counts.total = logged_input + counts.cached - read, None
    return counts


@opaque
def _build_request(record: Record, model: str) -> Record:
    """Return the request of a logging payload. A spend log's copy has been through a database, and lacks the tools."""
    if not (messages := parse_objects(record.get("messages"))):
        return {}
    parameters = get_object(record, "model_parameters")
    settings = {name: parameters[name] for name in (*_PREFIX_SETTINGS, *_CACHE_SETTINGS) if parameters.get(name)}
    return {"model": model, "messages": messages} | settings
