"""The host, the project and the other labels of a call, from the fields of a Claude Code row."""

import os
import re
from functools import lru_cache

from cachebill.core.call import UNKNOWN_REGION, Endpoint, Labels
from cachebill.providers.content import normalize_stop_reason

_NON_ALPHANUMERIC = re.compile(r"[^a-zA-Z0-9]")
_BEDROCK_PREFIX = re.compile(r"(?:[\w-]+\.)?anthropic\.")


@lru_cache(maxsize=256)
def get_claude_endpoint(model: str | None, requested_model: str | None = None, id_prefix: str = "") -> Endpoint:
    """Return the endpoint of a response. Only the requested model and the response id show the host."""
    model, requested_model = ((name or "").removesuffix("[1m]") for name in (model, requested_model))
    if prefix := _BEDROCK_PREFIX.search(requested_model):
        # After a fallback, the response names another model than the request.
        return Endpoint(
            requested_model[prefix.start() :] if model in requested_model else prefix[0] + model, "aws", "anthropic"
        )
    if _BEDROCK_PREFIX.match(model):
        return Endpoint(model, "aws", "anthropic")
    if id_prefix == "msg_bdrk_" or requested_model.startswith("arn:"):
        return Endpoint(model, "aws", "anthropic", region=UNKNOWN_REGION)
    if id_prefix == "msg_vrtx_" or "@" in requested_model:
        return Endpoint(model, "vertex", "anthropic", region=UNKNOWN_REGION)
    return Endpoint(model, "anthropic" if model.startswith("claude") else "", "anthropic")


@lru_cache(maxsize=1024)
def get_endpoint_and_labels(
    model: str | None,
    requested_model: str | None,
    id_prefix: str,
    session: str | None,
    thread: str,
    version: object,
    effort: object,
    stop: str | None,
    cwd: str | None,
    file: str,
) -> tuple[Endpoint, Labels]:
    return get_claude_endpoint(model, requested_model, id_prefix), Labels(
        session or "",
        thread,
        client="claude-code",
        version=str(version or ""),
        effort=str(effort or ""),
        stop_reason=normalize_stop_reason(stop or ""),
        project=_find_project(cwd or "", os.path.dirname(file)),
    )


@lru_cache(maxsize=256)
def _find_project(cwd: str, directory: str) -> str:
    """Return the ancestor of `cwd` after which the transcript's directory is named, since `cwd` follows each `cd`."""
    directory_names, encoded = set(re.split(r"[/\\]", directory)), _NON_ALPHANUMERIC.sub("-", cwd)
    ancestor_ends = (separator.start() for separator in re.finditer(r"(?<=.)[/\\]", cwd))
    return next((cwd[:end] for end in ancestor_ends if encoded[:end] in directory_names), cwd)
