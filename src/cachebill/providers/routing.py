"""The provider, API, model, region and tier of a call, from its URL or its provider's name."""

import re
from functools import lru_cache
from urllib.parse import unquote

from msgspec.structs import replace

from cachebill.core.call import UNKNOWN_REGION, Api, Endpoint
from cachebill.rates.hosts import load_host_table, match_host_rules
from cachebill.rates.price_lists import get_host_id, load_price_lists

STANDARD_SPEEDS = frozenset(("", "standard", "normal", "default", "auto", "unknown", "not_available"))
"""What loggers write as the `speed` of a call that is not in fast mode."""

_API_PATHS: tuple[tuple[str, Api], ...] = (
    ("/completions", "chat"),
    ("/responses", "responses"),
    ("/messages", "anthropic"),
    ("/converse", "converse"),
    ("generatecontent", "gemini"),
    ("/interactions", "gemini"),
    ("/publishers/anthropic/", "anthropic"),
)
_OTEL_PROVIDER_PREFIXES = ("azure.ai.", "gcp.")
"""OpenTelemetry's names for these providers look like host names."""
_URL_SIGNS = re.compile(r"[/:]|\.(com|ai|io|net|org|dev|aws|cn|xyz)$|\..*\.")
_URL = re.compile(r"(?:\w+://)?(?:[^/?#]*@)?([^/?#:]*)[^/?#]*([^?#]*)")
_VERTEX_MODEL = re.compile(r"vertex_ai/|claude-[-\w]+@")
_MODEL_IN_PATH = re.compile(r"/model/(.+)/(?:converse|invoke)[-\w]*$|/models/([^/:]+):")


@lru_cache(maxsize=4096)
def parse_endpoint(url_or_provider: str, model: str = "") -> Endpoint:
    """Return the endpoint for `url_or_provider`, a URL or a provider's name.

    A Bedrock model id in the URL overrides `model`, since only it shows whether the endpoint is regional.
    """
    if not _URL_SIGNS.search(url_or_provider) or url_or_provider.startswith(_OTEL_PROVIDER_PREFIXES):
        name = re.sub(r"[ .]", "_", url_or_provider.strip().lower())
        provider = "vertex" if not name and _VERTEX_MODEL.match(model) else _find_provider_by_name(name)
        region = UNKNOWN_REGION if provider == "vertex" else ""  # Only a URL shows whether the endpoint is regional.
        return Endpoint(model, provider, region=region, service=match_host_rules(load_host_table().name, name).endpoint)
    host, path = next(_URL.finditer(url_or_provider.strip())).groups()
    host, path = host.lower().removesuffix("."), unquote(path)
    api: Api = next((api for segment, api in _API_PATHS if segment in path.lower()), "")
    if (match := _MODEL_IN_PATH.search(path)) and not (model and "application-inference-profile" in path):
        model = match[1].rpartition("/")[2] if match[1] else model or match[2]
    if not api and "/invoke" in path and "anthropic" in model:
        api = "anthropic"
    provider, endpoint, region = match_host_rules(load_host_table().url, host + (path or "/"))
    return Endpoint(model, provider or _find_provider_by_url(host, path), api, region=region, service=endpoint)


def normalize_tier(name: str | None) -> str:
    """Return the service tier that a provider logs as `name`: "" for the standard tier, and `name` if it is unknown."""
    tier = (name or "").strip().lower()
    return load_host_table().tiers.get(tier, tier)


def apply_rate_settings(endpoint: Endpoint, speed: object, inference_geo: object) -> Endpoint:
    """Return `endpoint` with the `speed` and `inference_geo` of a request. An unknown speed is a tier with no rate."""
    if isinstance(speed, str) and (speed := speed.lower()) not in STANDARD_SPEEDS and speed.isalpha():
        endpoint = replace(endpoint, fast=True) if speed == "fast" else replace(endpoint, tier=speed[:40])
    if isinstance(inference_geo, str) and len(inference_geo) == 2:
        endpoint = replace(endpoint, region=inference_geo.lower())
    return endpoint


@lru_cache(maxsize=4096)
def is_provider_address(address: str) -> bool:
    """Return whether `address` is the URL or host name of a known provider, and not the application's own."""
    return "." in address and bool(get_host_id(parse_endpoint(address).provider))


def set_completion_window(endpoint: Endpoint, window: object) -> Endpoint:
    """Return `endpoint` on the tier of OpenAI's background completion `window`, whose discount is not published."""
    return replace(endpoint, tier=f"{window} background") if window in ("2h", "8h") else endpoint


def _find_provider_by_name(name: str) -> str:
    """Return the id of the provider called `name`, or `name` itself if it is unknown."""
    spellings = (name, name.replace("_", "-"), re.sub(r"[-_]?ai$", "", name), name.replace("_", ""), f"{name}ai")
    return name and next(filter(None, map(get_host_id, spellings)), name)


def _find_provider_by_url(host: str, path: str) -> str:
    """Return the id of the price list for this URL, or `host` itself if there is none."""
    origin = f"https://{host}"
    for provider_id, provider in load_price_lists().items():
        # A pattern may stop before the top-level domain, but no further label of the host may follow it.
        if (match := re.match(provider.api_pattern, origin + path)) and "." not in origin[match.end() :]:
            return provider_id
    return host
