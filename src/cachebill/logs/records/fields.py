"""The fields of a record other than its counts, as a call that has no usage yet."""

import re
from decimal import Decimal
from functools import lru_cache

from msgspec.structs import replace

from cachebill.core.call import UNKNOWN_REGION, Call, Endpoint, Labels
from cachebill.core.problems import BadRowError
from cachebill.core.symbols import get_constant, opaque, replace_fields
from cachebill.core.usage import Usage
from cachebill.logs.exchanges import digest_id, parse_time_or_warn
from cachebill.logs.labels import Fields, build_labels, is_label_field
from cachebill.logs.reader import ParseContext
from cachebill.logs.records.cells import normalize_time_cell, parse_amount, parse_flag
from cachebill.providers.routing import apply_rate_settings, is_provider_address, normalize_tier, parse_endpoint
from cachebill.rates.peak_hours import DAY_SECONDS

BATCH_ID_PREFIXES = ("batch", "msgbatch_")

_MAX_DURATION_SECONDS = 30 * DAY_SECONDS
ENDPOINT_FIELDS = (
    *("url", "address", "provider", "model", "request_model"),
    *("batch", "tier", "speed", "region", "location", "band"),
)
_TIME_OF_DAY = re.compile(r"\d\d?:\d\d")
_TIER_SUFFIX = re.compile(r"[-_ ](tier|discount|on.demand|api)$")
_LONG_BAND = re.compile(r"[>≥]|over|above|long|[1-9]\d*k\s*[-+\u2013]", re.IGNORECASE)
_SHORT_BAND = re.compile(r"[<≤]|0|under|up to|short", re.IGNORECASE)
_BAND_BOUND = re.compile(r"([1-9]\d{0,3})\s*k", re.IGNORECASE)
_INFERENCE_PROFILE = re.compile(r"(?:.*/)?((?:us|us-gov|eu|apac|jp|au|ca|global)\.[a-z]+\.[^/]+)")
_CLOUD_REGIONS = {"vertex": r"us|eu|[a-z]+-[a-z]+\d+", "aws": r"(?!us-[ew])\w\w-[-a-z]+-\d"}
_NO_USAGE = Usage()
_to_float, _to_text = opaque(float), opaque(str)
_match_plain_decimal = opaque(re.compile(r"[0-9]{1,9}(?:\.[0-9]+)?(?:[eE]-[0-9]{1,2})?").fullmatch)


def build_record_call(fields: Fields, context: ParseContext, client: str, summed: bool) -> Call:
    """Return the call that `fields` describe, without usage. `summed` marks a row that sums many calls."""
    endpoint_fields = [(name, get_constant(fields[name])) for name in ENDPOINT_FIELDS if name in fields]
    time, date = fields.get("time", ""), fields.get("date", "")
    start_time = parse_time_or_warn(context, normalize_time_cell(_join_date(date, time) if date else time))
    call = Call(
        _build_record_endpoint(tuple(endpoint_fields), summed),
        _NO_USAGE,
        start_time,
        build_record_labels(fields, client),
    )
    call.response_id = digest_id(fields.get("id", ""))
    if "seconds" in fields or "milliseconds" in fields:
        seconds = _to_float(_normalize_amount(fields, "seconds", context) or 0)
        call.duration = seconds or _to_float(_normalize_amount(fields, "milliseconds", context) or 0) / 1000
    elif "end" in fields and call.time and not summed:
        call.duration = parse_time_or_warn(context, normalize_time_cell(fields["end"])) - call.time
    if not 0 <= call.duration < _MAX_DURATION_SECONDS:
        call.duration = 0.0
    if (cost := _normalize_amount(fields, "cost", context)) and context.settings.for_bill:
        call.logged_usd = cost
    return call


def build_record_labels(fields: Fields, client: str) -> Labels:
    """Return `build_labels` of `fields`, from a cache."""
    names = _select_shared_labels(tuple(fields))
    labels = _build_shared_labels(client, names, *map(fields.__getitem__, names))
    if "session" in fields or "user" in fields:
        return replace_fields(labels, session=fields.get("session", ""), user=fields.get("user", ""))
    return labels


def parse_amount_field(fields: Fields, field: str, context: ParseContext) -> Decimal | None:
    """Return a cost or a duration. An invalid one gives None and a warning, so that its row is still billed."""
    try:
        return parse_amount(fields[field]) if field in fields else None
    except BadRowError as error:
        context.report_problem(f"{field}: {error}; it is ignored")
        return None


def _normalize_amount(fields: Fields, field: str, context: ParseContext) -> str:
    """Return `parse_amount_field` as decimal text, which most cells already are. Empty stands for None."""
    if field in fields and _match_plain_decimal(fields[field]):
        return fields[field]
    return "" if (amount := parse_amount_field(fields, field, context)) is None else _to_text(amount)


@opaque
def _join_date(date: str, time: str) -> str:
    return f"{date} {time}" if _TIME_OF_DAY.match(time) else time or date


@lru_cache(maxsize=1024)
def _select_shared_labels(names: tuple[str, ...]) -> tuple[str, ...]:
    """Return the label fields among `names`, except the two that have too many distinct values to be cached."""
    return tuple(name for name in names if is_label_field(name) and name not in ("session", "user"))


@opaque
@lru_cache(maxsize=16384)
def _build_shared_labels(client: str, names: tuple[str, ...], *values: str) -> Labels:
    return build_labels(dict(zip(names, values, strict=True)), client)


@lru_cache(maxsize=4096)
def _build_record_endpoint(items: tuple[tuple[str, str], ...], summed: bool) -> Endpoint:
    fields = dict(items)
    get = fields.get
    endpoint = _build_endpoint(
        get("url") or (address if is_provider_address(address := get("address", "")) else get("provider", "")),
        get("model", ""),
        get("request_model", ""),
        "batch" if parse_flag(batch := get("batch", "")) or batch.startswith(BATCH_ID_PREFIXES) else get("tier", ""),
        get("speed", ""),
        get("region", ""),
    )
    if endpoint.region in ("", UNKNOWN_REGION) and (location := get("location", "").lower()):
        if _is_regional(endpoint, location):
            endpoint = replace(endpoint, region=location)
        elif location == "global":
            endpoint = replace(endpoint, region="")
    return _apply_context_band(endpoint, get("band", "")) if summed else endpoint


def _is_regional(endpoint: Endpoint, location: str) -> bool:
    """Return whether `location` is a regional endpoint of Vertex, or one of Bedrock outside its commercial US ones."""
    pattern = _CLOUD_REGIONS.get(endpoint.provider)
    return bool(pattern and re.fullmatch(pattern, location))


def _apply_context_band(endpoint: Endpoint, band: str) -> Endpoint:
    band_tokens = int(bound[1]) * 1000 if (bound := _BAND_BOUND.search(band)) else 0
    if _LONG_BAND.match(band):
        return replace(endpoint, summed="long", band_tokens=band_tokens)
    return replace(endpoint, summed="short" if _SHORT_BAND.match(band) else "unknown", band_tokens=band_tokens)


@lru_cache(maxsize=4096)
def _build_endpoint(
    url_or_provider: str, model: str, request_model: str, tier: str, speed: str, region: str
) -> Endpoint:
    if profile := _INFERENCE_PROFILE.fullmatch(request_model):
        # Only the requested id shows Bedrock's regional price. A logger may name the SDK's vendor as the provider.
        url_or_provider, model = "aws" if url_or_provider in ("", "anthropic") else url_or_provider, profile[1]
    endpoint = parse_endpoint(url_or_provider, "-".join(model.lower().split()) if " " in model else model)
    endpoint = replace(endpoint, tier=normalize_tier(_TIER_SUFFIX.sub("", tier.lower())))
    return apply_rate_settings(endpoint, speed, region)
