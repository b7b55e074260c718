"""The labels that a log carries: tags to group by, the end user, and the framework that built the request.

Tags are printed by default, so prompt text, per-request ids, credentials and end-user ids never become tags.
"""

import re
from collections.abc import Iterable, Mapping
from functools import lru_cache
from itertools import chain
from typing import Any

from cachebill.core.call import AGENTS, Labels
from cachebill.core.call_buffer import TERMINATOR, CallChunk
from cachebill.core.symbols import get_constant, opaque
from cachebill.providers.content import normalize_stop_reason

Fields = dict[str, str]
"""Text values by canonical field name, where the name of a tag starts with `tag.`. Blank values are omitted."""


def _parse_words(words: str) -> frozenset[str]:
    return frozenset(words.split())


_TEXT_LABELS = _parse_words("session account cache_key version effort thread user upstream framework beta_headers")
_MAX_TAG_LENGTH, _MAX_TAG_WORDS = 64, 4
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_END_USER_WORDS = _parse_words(
    "user users userid username enduser email mail customer person author caller sender visitor member phone ip "
    "ipaddress first last full distinct subject patient employee contact ssn iban dob birthday address"
)
_TEXT_WORDS = _parse_words(
    "prompt input output message messages content text query question answer instruction instructions completion "
    "response body description summary title comment context document search args arguments result error url path"
)
_SECRET_WORDS = _parse_words(
    "secret password passwd pwd passphrase token tokens credential credentials auth authorization apikey cookie hash "
    "jwt"
)
_PERSON_NAME_WORDS = _parse_words("name client owner display account holder assignee reviewer")
_PERSON_NAME = re.compile(r"[^\W\d_a-z][^\W\d_A-Z]+(?: [^\W\d_a-z][^\W\d_A-Z]+){1,2}")
_PER_REQUEST_WORDS = _parse_words(
    "id ids uuid guid trace span session conversation thread timestamp time date at checkpoint"
)
_OWNER_WORDS = _parse_words("team project org organization tenant app workspace department feature experiment")
VERSION_WORDS = _parse_words("version release commit build revision")
_NAME_WORDS = VERSION_WORDS | _OWNER_WORDS
_CREDENTIAL = (
    r"((gh[pousr]|github_pat|glpat|xox[a-z]|hf|gsk|xai)[-_]\S{8}|[sp]k[-_]|A[KS]IA[A-Z0-9]{12}|AIza|eyJ|Bearer )"
)
_CREDENTIAL_LINE = re.compile(rf"\n{_CREDENTIAL}")
_PRIVATE_VALUE = re.compile(
    r"[^\s@]+@[^\s@]+\.[A-Za-z]{2,}|://|^(\d{1,3}\.){3}\d{1,3}$"  # An address
    r"|^(?!20\d\d-)\+?(?:[-() ]{0,2}\d){9,}$"  # A phone, card or identity number
    rf"|^{_CREDENTIAL}"
)
_search_private_value = opaque(_PRIVATE_VALUE.search)
_UNIQUE_VALUE = re.compile(r"(?i)[0-9a-f]{16}|[0-9a-f]{8}-[0-9a-f]{4}-|\d{7}|\d\d:\d\d|^[{\[]")
_FRAMEWORKS = (
    ("claude-code", r"claude[-_](cli|code)"),
    ("codex", r"^codex([-_/ ]|$)"),
    ("kilo", r"^kilo(-?code)?([-/ ]|$)"),
    ("opencode", r"^opencode"),
    ("openclaw", r"^openclaw"),
    ("pi", r"^pi([/ ]|-coding-agent)"),
    ("qwen-code", r"^qwen-?code"),
    ("gemini-cli", r"^gemini-?cli"),
    ("copilot", r"^githubcopilot|^(github[-.])?copilot([-/]|$)"),
    ("cline", r"^cline([-/ ]|$)"),
    ("langchain", r"langchain|langgraph"),
    ("pydantic-ai", r"pydantic[-_]ai"),
    ("openai-agents", r"openai[-_.]agents|^agents/"),
    ("vercel-ai", r"^ai(/|$)|ai-sdk"),
    ("litellm", r"litellm"),
    ("boto3", r"boto(3|core)"),
    ("anthropic-typescript", r"anthropic\w*/js"),
    ("anthropic-python", r"anthropic\w*/python|instrumentation\.anthropic"),
    ("openai-typescript", r"openai/js"),
    ("openai-python", r"openai/python|instrumentation\.openai"),
    ("google-genai", r"google[-_]genai"),
)
"""Patterns for a User-Agent or an instrumentation scope. An agent or framework precedes the SDKs that it wraps."""


def build_labels(fields: Mapping[str, str], client: str = "") -> Labels:
    """Return the labels among `fields`. A coding agent that built the request takes the place of `client`."""
    client = fields["framework"] if fields.get("framework") in AGENTS else client
    tags = tuple(sorted((field[4:], value) for field, value in fields.items() if field.startswith("tag.")))
    texts = {name: fields[name] for name in _TEXT_LABELS if name in fields}
    return Labels(client=client, tags=tags, stop_reason=normalize_stop_reason(fields.get("stop_reason")), **texts)


def is_label_field(field: str) -> bool:
    """Return whether `build_labels` reads `field`."""
    return field in _TEXT_LABELS or field == "stop_reason" or field.startswith("tag.")


def select_tags(metadata: Mapping[str, Any]) -> Fields:
    """Return the entries of free-form `metadata` that are safe and useful as tags, and the end user's id."""
    fields: Fields = {}
    for key in filter(_may_be_selected, metadata):
        if isinstance(value := metadata[key], str | int | float) and (field := _classify_entry(key, value)):
            fields.setdefault(get_constant(field), value.strip() if isinstance(value, str) else _format_number(value))
    return fields


@opaque
def select_listed_tags(tags: Iterable[object]) -> Fields:
    """Return `select_tags` of a list of tags, in which `key:value` is an entry and a bare name has the value `true`."""
    fields: Fields = {}
    for tag in tags:
        if isinstance(tag, str):
            fields |= _parse_listed_tag(tag)
    return fields


def names_end_user(key: str, value: str = "") -> bool:
    """Return whether the label `key`, or its `value`, identifies a person."""
    words = split_words(key)
    is_attribute_of_user = not words.isdisjoint(("agent", "tier", "plan", "type", "role", "segment", "group"))
    return (not words.isdisjoint(_END_USER_WORDS) and not is_attribute_of_user) or (
        "@" in value and bool(_search_private_value(value))
    )


def has_private_labels(chunk: CallChunk) -> bool:
    """Return whether `chunk` has an end user's id or a cache key, or a label that may be text, an address or a secret.

    A log's own session, account and name columns become labels whatever they hold.
    """
    labels = chunk.shared_labels
    if chunk.has_users or any(label.cache_key for label in labels):
        return True
    # Ids may differ on every call, so they are searched as one string.
    ids = "\n".join(("", *(label.thread for label in labels), chunk.sessions.decode().replace(TERMINATOR, "\n")))
    if "@" in ids or " " in ids or _CREDENTIAL_LINE.search(ids):
        return True
    names = {name for label in labels for name in chain((label.account, label.version), *label.tags)}
    return not all(map(_is_printable, names - {""}))


def may_be_tag(key: str) -> bool:
    """Return whether `select_tags` keeps any value under `key`."""
    return bool(_classify_entry(key, "value"))


@opaque
def parse_request_headers(headers: Mapping[str, Any]) -> Fields:
    """Return the `framework`, `client` and `beta_headers` fields that HTTP request `headers` show."""
    fields: Fields = {}
    for name, value in headers.items():
        if name.lower() == "user-agent" and (framework := detect_framework(str(value))):
            fields |= {"framework": framework, **({"client": framework} if framework in AGENTS else {})}
        elif name.lower() == "anthropic-beta" and (betas := join_beta_headers(value)):
            fields["beta_headers"] = betas
    return fields


@opaque
def join_beta_headers(value: object) -> str:
    """Return `anthropic-beta` values, given as a header or a list, sorted and joined by commas."""
    return ",".join(sorted(set(re.findall(r"[\w.-]+", str(value or "")))))


@opaque
@lru_cache(maxsize=1024)
def detect_framework(identifier: str) -> str:
    """Return the framework that a User-Agent or an instrumentation scope's name shows, or an empty string."""
    identifier = identifier.strip().lower()
    return next((framework for framework, pattern in _FRAMEWORKS if re.search(pattern, identifier)), "")


@lru_cache(maxsize=4096)
def _parse_listed_tag(tag: str) -> Fields:
    key, separator, value = map(str.strip, tag.partition(":"))
    if key.lower() == "user-agent":
        return parse_request_headers({key: value})
    if separator:
        return select_tags({key: value})
    is_id = _UNIQUE_VALUE.search(key) or (names_end_user(key) and any(map(str.isdigit, key)))
    return {f"tag.{key}": "true"} if _is_printable(key) and not is_id else {}


@lru_cache(maxsize=4096)
def _may_be_selected(key: str) -> bool:
    """Return whether `select_tags` keeps any value under `key`, as a tag or as the end user's id."""
    return may_be_tag(key) or bool(_classify_entry(key, "user@example.com"))


@opaque
def _format_number(number: float) -> str:
    return str(number).lower()


@opaque
def _classify_entry(key: str, value: str | float) -> str:
    """Return the field for a metadata entry: `tag.KEY`, `user`, or an empty string to drop it."""
    if isinstance(value, str):
        return _classify_text_entry(key, value) if len(value) <= 4 * _MAX_TAG_LENGTH else ""
    # A number is a measurement, unless its key says that it names something.
    is_name = isinstance(value, bool) or not split_words(key).isdisjoint(_NAME_WORDS)
    return _classify_text_entry(key, str(value)) if is_name else ""


@lru_cache(maxsize=8192)
def _classify_text_entry(key: str, value: str) -> str:
    words, value = split_words(key), value.strip()
    if not value or not words.isdisjoint(_SECRET_WORDS) or {"api", "key"} <= words:
        return ""
    if names_end_user(key, value):
        return "user" if words <= {"user", "userid", "enduser", "end", "id"} else ""
    is_person = words <= _PERSON_NAME_WORDS and _PERSON_NAME.fullmatch(value)
    if is_person or not (_is_printable(key) and _is_printable(value)):
        return ""
    if not words.isdisjoint(VERSION_WORDS) or (words & _OWNER_WORDS and words - _OWNER_WORDS <= {"id", "name"}):
        return f"tag.{key}"
    is_text = not words.isdisjoint(_TEXT_WORDS) and "name" not in words
    return "" if is_text or not words.isdisjoint(_PER_REQUEST_WORDS) or _UNIQUE_VALUE.search(value) else f"tag.{key}"


def _is_printable(text: str) -> bool:
    """Return whether `text` is short enough to be a name and not a sentence, and is no address or credential."""
    is_short = 0 < len(text) <= _MAX_TAG_LENGTH and len(text.split()) <= _MAX_TAG_WORDS
    return is_short and text.isprintable() and not _PRIVATE_VALUE.search(text)


@lru_cache(maxsize=4096)
def split_words(key: str) -> frozenset[str]:
    """Return the lowercase words of a key in snake case, camel case or any other."""
    return frozenset(word.lower() for word in _WORD.findall(key))
