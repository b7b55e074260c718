"""Parsing values as JSON, a database or a spreadsheet wrote them. A `BadRowError` from here quotes no text."""

import re
from decimal import Decimal
from math import isfinite
from typing import Any
from unicodedata import normalize

import msgspec

from cachebill.core.problems import BadRowError
from cachebill.core.symbols import get_constant, opaque
from cachebill.providers.usage.counts import MAX_TOKENS
from cachebill.rates.peak_hours import DAY_SECONDS

ERROR_COLUMN = " error"
"""The key under which a table says why a row cannot be used. No column name starts with a space."""
TOTALS_NOTICE = "A totals row is left out, so that nothing counts twice."
TOTALS_LABEL = (
    r"^\s*(?:(?i:(?:grand |sub-? ?)?totals?|sum(?:me|a)?|gesamt\w*|totale|totaal|合計|合计|总计|итого)"
    r"(?i: ?\(.{1,30}\)| (?:for|of|général|general|usage|tokens|result)\b.{0,30})?|\S+ (?:Total|Subtotal))[: ]*$"
)
"""A pattern for both Python and Polars. Excel's subtotals are labeled like `gpt-4o Total`."""
PLACEHOLDER_IDS = frozenset(
    (
        *("", "-", "--", "?", "0", "-1", "n/a", "#n/a", "na", "<na>", "nan", "null", "(null)", "nil", "none"),
        *("undefined", "unknown", "missing", "empty", "(blank)", "not available", "redacted", "[redacted]"),
        *("<redacted>", "00000000-0000-0000-0000-000000000000"),
    )
)
"""What loggers write in place of an id that they do not have."""

_MAX_AMOUNT = Decimal(10**9)
BLANKS = frozenset({"", "-", "null", "none", "nan", "<na>", "\\n"})
_GROUPED_INTEGER = re.compile(r"[1-9]\d{0,2}(?:([,.'\u2019\s])\d{3})(?:\1\d{3})*(?:(?!\1)[.,]0+)?")
# Exactly three zeros after the mark are a thousands group.
_INTEGER = re.compile(r"\d+(?:[.,](?:0{1,2}|0{4,}))?|\d(?:[.,]\d+)?[eE]\+?\d{1,2}")
_AMOUNT = re.compile(r"(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d{1,2})?")
_NUMERIC_TIME = re.compile(r"(?:[4-6]\d{4}|1\d{9,18})(?:[.,]\d+)?")
_TICKS_BY_DIGIT_COUNT = {13: 1e3, 16: 1e6, 19: 1e9}
"""The ticks in a second of a Unix time in milliseconds, microseconds or nanoseconds."""
_MONTH = re.compile(r"\d{4}-\d\d")
_SERIAL_DAY_OF_1970 = 25569
_AMBIGUOUS_COMMA = re.compile(r"[1-9]\d{0,2},\d{3}")


@opaque
def to_text(value: object) -> str:
    """Return a scalar as stripped text; empty for a null in any spelling, an object or a list."""
    if type(value) is not str:
        if type(value) is float and isfinite(value):
            return msgspec.json.encode(value).decode()  # Three times as fast as `str`.
        return "" if value is None or isinstance(value, (dict, list)) else str(value)
    value = value.strip()
    return "" if len(value) < 5 and value.lower() in BLANKS else value


def parse_flag(value: object) -> bool:
    """Return whether `value` spells true."""
    return to_text(get_constant(value)).lower() in ("true", "1", "1.0", "yes", "y", "t")


def parse_count(value: Any) -> int | None:
    """Return a nonnegative integer, or None for a blank. A count has no fraction, so 1,234 and 1.234 are both 1234."""
    return value if value.__class__ is int and 0 <= value <= MAX_TOKENS else _parse_count_cell(value)


@opaque
def _parse_count_cell(value: object) -> int | None:
    if type(value) is str and value.isdecimal() and len(value) < 16:
        return int(value)
    if not to_text(value) and not isinstance(value, dict | list):
        return None
    number = _parse_integer(value)
    if number is None or not 0 <= number <= MAX_TOKENS or number % 1:
        raise BadRowError(f"expected a whole number from 0 up, found {_describe_value(value)}")
    return int(number)


@opaque
def parse_amount(cell: str) -> Decimal:
    """Return a nonnegative number of dollars or seconds, written with a decimal point or a decimal comma."""
    is_number = _AMOUNT.fullmatch(digits := cell) or _AMOUNT.fullmatch(digits := _strip_number_format(cell))
    if not is_number or (number := Decimal(digits)) > _MAX_AMOUNT:
        raise BadRowError(f"expected a number from 0 to a billion, found {_describe_value(cell)}")
    return number


@opaque
def normalize_time_cell(cell: str) -> str | float:
    """Return a time in a form that `parse_time` takes. A spreadsheet's unformatted date counts days since 1899."""
    if ":" in cell:
        return cell
    if len(cell) in _TICKS_BY_DIGIT_COUNT and cell[0] == "1" and cell.isdecimal():  # As every span has it.
        return float(cell) / _TICKS_BY_DIGIT_COUNT[len(cell)]
    if not _NUMERIC_TIME.fullmatch(cell):
        return f"{cell}-01" if len(cell) == 7 and _MONTH.fullmatch(cell) else cell
    number = float(cell.replace(",", "."))
    return number if number > 1e9 else round((number - _SERIAL_DAY_OF_1970) * DAY_SECONDS, 3)


def _parse_integer(value: object) -> Decimal | None:
    if type(value) is float and value.is_integer():
        return Decimal(value)
    cell = to_text(value)
    if type(value) is str and (match := _GROUPED_INTEGER.fullmatch(cell)):
        return Decimal(cell.replace(match[1], "").replace(",", "."))
    return Decimal(cell.replace(",", ".")) if _INTEGER.fullmatch(cell) else None


def _strip_number_format(cell: str) -> str:
    """Return `cell` without a currency sign or thousands separators, and with a decimal point."""
    digits = re.sub(r"(?i)usd|us\$|[$\s'\u2019]", "", normalize("NFKC", cell))
    if _AMBIGUOUS_COMMA.fullmatch(digits):
        raise BadRowError(f"the comma in {digits} may mark decimals or thousands: save it with a decimal point")
    if digits.count(",") == 1 and digits.rfind(",") > digits.rfind("."):
        return digits.replace(".", "").replace(",", ".")
    return digits.replace(",", "")


def _describe_value(value: object) -> str:
    """Return `value` for a message, unless it could be prompt text."""
    cell = to_text(value)
    return cell if re.fullmatch(r"[-+#$\d.,:/!\seET]{1,32}|#?[nN]/[aA]|#ERROR!", cell) else "something else"
