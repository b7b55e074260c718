"""The base of every result type."""

from decimal import Decimal
from typing import Any

import msgspec

_JSON_TYPES = frozenset((str, int, float, bool))


class Result(msgspec.Struct, frozen=True, kw_only=True):
    """The fields are the keys of the JSON output. Money is a `Decimal` in US dollars, unrounded."""

    schema: int = 1

    def to_dict(self) -> dict[str, Any]:
        """Return the result as `--format json` prints it."""
        fields: dict[str, Any] = _encode_decimals(msgspec.to_builtins(self, builtin_types=(Decimal,)))
        return fields


def _encode_decimals(value: Any) -> Any:
    value_type = type(value)  # Several times as fast as class patterns, on a result with a million groups.
    if value_type is dict:
        return {key: item if type(item) in _JSON_TYPES else _encode_decimals(item) for key, item in value.items()}
    if value_type is Decimal:
        # By default, a small amount would print as 1.5E-7, and equal amounts with different runs of zeros.
        digits = f"{value:f}" if value else "0"
        return digits.rstrip("0").rstrip(".") if "." in digits else digits
    return list(map(_encode_decimals, value)) if value_type in (list, tuple) else value
