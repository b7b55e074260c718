"""Reading the fields of JSON, or of an SDK's objects, that may have any shape."""

from typing import Any

from cachebill.core.problems import BadRowError
from cachebill.core.symbols import get_constant

Json = dict[str, Any]


def get_path(value: Any, path: str) -> Any:
    """Return the value at a dotted path, or None."""
    for name in path.split("."):
        value = value.get(name) if isinstance(value, dict) else None
    return value


def get_string(value: Any, path: str) -> str:
    """Return the string at a dotted path, or an empty one."""
    text = get_path(value, path)
    return text if isinstance(text, str) else ""


def get_objects(value: Any) -> list[Json]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def get_fields(value: object, name: str) -> dict[str, Any]:
    """Return the fields of a JSON object, or of an SDK's object with those that its types do not list."""
    if isinstance(value, dict):
        return value
    if not hasattr(value, "__dict__"):
        raise BadRowError(f"expected the {name} to be an object, but found {type(value).__name__}")
    extra = getattr(value, "__pydantic_extra__", None)
    return vars(value) | extra if extra else vars(value)


def get_member(value: object, name: str) -> object:
    """Return a field of a JSON object or of an SDK's."""
    return value.get(name) if isinstance(value, dict) else getattr(value, name, None)


def get_string_member(value: object, name: str) -> str:
    """Return `value` if it is a string, or else its field `name` if that is one, or else an empty string."""
    text = value if isinstance(value, str) else get_member(value, name)
    return get_constant(text) if isinstance(text, str) else ""
