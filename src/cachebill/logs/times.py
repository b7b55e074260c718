"""Parsing times, time zones and periods as logs and people write them."""

import re
import time
from contextlib import suppress
from datetime import UTC, datetime, timedelta, tzinfo
lazy import zoneinfo

from cachebill.core.problems import BadRowError, CachebillError
from cachebill.rates.peak_hours import DAY_SECONDS

MIN_TIME, MAX_TIME = 1e9, 4.2e9  # 2001 to 2103
_NUMBER_TYPES = (int, float)
_parse_iso = datetime.fromisoformat
_NAIVE_EPOCH = datetime(1970, 1, 1)
_TIME_UNITS = tuple((10**exponent, MAX_TIME * 10**exponent) for exponent in (0, 3, 6, 9))
"""The ticks in a second, and the bound of a Unix time in that unit."""
_YEAR_FIRST = re.compile(r"(\d{4})[-/.](\d\d?)[-/.](\d\d?)(.*)")
_YEAR_LAST = re.compile(r"(\d\d?)([-/.])(\d\d?)\2(\d{4}|\d\d)\b(.*)")
_NAMED_MONTH = re.compile(
    r"(?:[a-z]{3,9},? )?(\d\d?[ -][a-z]{3,9}|[a-z]{3,9} \d\d?),?[ -](\d{4}|\d\d\b)(.*)", re.IGNORECASE
)
_CLOCK = re.compile(
    r"[T, ]*(?:(\d\d?):(\d\d)(?::(\d\d(?:[.,]\d+)?))?)? ?([AP]M)? ?(Z|UTC|GMT)? ?([-+]\d\d(?::?\d\d)?)?(?: UTC)?"
)
_TIME_OF_DAY = re.compile(r":|\dT\d|\d{9}|^\d{5}[.,]\d*[1-9]|^\d{4}-?\d\d-?\d\d \d", re.IGNORECASE)
_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_DURATION = re.compile(r"(\d{1,9}(?:\.\d+)?) ?(s|sec|second|m|min|minute|h|hr|hour|d|day|w|week)s?")
_UNIT_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": DAY_SECONDS, "w": 7 * DAY_SECONDS}
_DAYS_AGO = {"today": 0, "yesterday": 1}


def parse_time(value: object, zone: tzinfo = UTC) -> float:
    """Return Unix seconds for a date in any unambiguous notation or Unix time in any unit; 0 for an empty `value`.

    `zone` applies to a date that names none.
    """
    if not value:
        return 0.0
    seconds = None
    try:
        if isinstance(value, str):
            if (parsed := _parse_iso(value)).tzinfo is not None:
                seconds = parsed.timestamp()
            elif zone is UTC:
                seconds = (parsed - _NAIVE_EPOCH).total_seconds()
            else:
                seconds = parsed.replace(tzinfo=zone).timestamp()
        elif isinstance(value, _NUMBER_TYPES):
            seconds = float(value) if 0 <= value < MAX_TIME else _scale_unix_time(value)
        if seconds and MIN_TIME <= seconds < MAX_TIME:
            return seconds
    except ValueError, OverflowError:
        pass
    with suppress(ValueError, OverflowError):
        seconds = _parse_other_notation(value.strip(), zone) if isinstance(value, str) else None
        if seconds == 0 or (seconds and MIN_TIME <= seconds < MAX_TIME):
            return seconds
    raise BadRowError(f"expected a time since 2001, as ISO 8601 or Unix time, but found {str(value)[:40]!r}")


def has_time_of_day(text: str) -> bool:
    """Return whether `text`, a time as a log or a spreadsheet has it, is more precise than a date."""
    return bool(_TIME_OF_DAY.search(text))


def align_day(utc_midnight: float, zone: tzinfo) -> float:
    """Return the first time with the date of `utc_midnight` both in `zone` and in UTC, which rates and exports use."""
    return max(utc_midnight, datetime.fromtimestamp(utc_midnight, UTC).replace(tzinfo=zone).timestamp())


def parse_duration(text: str) -> float | None:
    """Return the seconds in a duration such as `30m`, `1h`, `7d` or `2 weeks`, or None if `text` is not one."""
    match = _DURATION.fullmatch(text.strip().lower())
    return float(match[1]) * _UNIT_SECONDS[match[2][0]] if match and not match[0].endswith("ms") else None


def parse_zone(name: str | None) -> tzinfo:
    """Return the zone for an IANA name in any letter case, or for an offset such as +09:00."""
    if not name or name.upper() in ("UTC", "Z"):
        return UTC
    with suppress(ValueError):
        return datetime.strptime(name.upper().removeprefix("UTC"), "%z").tzinfo or UTC
    with suppress(KeyError, ValueError, OSError):
        return zoneinfo.ZoneInfo(name)
    for known_name in zoneinfo.available_timezones():
        if known_name.lower() == name.lower():
            return zoneinfo.ZoneInfo(known_name)
    raise CachebillError(f"expected a time zone such as Europe/Paris or +09:00, but found {name!r}")


def parse_period(since: object, until: object, zone: tzinfo, now: float | None = None) -> tuple[float, float]:
    """Return the period [start, end) in Unix seconds. A date as `until` includes that whole day.

    A duration, `today` and `yesterday` are relative to `now`, which defaults to the system clock.
    """
    start, _ = parse_bound("--since", str(since or ""), zone, now)
    end, is_date = parse_bound("--until", str(until or ""), zone, now)
    if end and is_date:
        end = (datetime.fromtimestamp(end, zone) + timedelta(days=1)).timestamp()
    if end and end <= start:
        raise CachebillError(f"--until {until} is not after --since {since}")
    return start, end or MAX_TIME


def is_relative_time(text: str) -> bool:
    """Return whether `text`, as `--since` takes it, is relative to the present."""
    word = text.strip().lower()
    return word in _DAYS_AGO or parse_duration(word.removesuffix(" ago")) is not None


def parse_bound(option: str, text: str, zone: tzinfo, now: float | None = None) -> tuple[float, bool]:
    """Return the time that `text`, the value of `option`, names, and whether it is a date without a time of day."""
    now = time.time() if now is None else now
    word = text.strip().lower()
    if word in _DAYS_AGO:
        text = str(datetime.fromtimestamp(now, zone).date() - timedelta(days=_DAYS_AGO[word]))
    elif (seconds := 0.0 if word == "now" else parse_duration(word.removesuffix(" ago"))) is not None:
        return max(now - seconds, MIN_TIME), False
    try:
        return parse_time(text, zone), not has_time_of_day(text)
    except BadRowError as error:
        raise CachebillError(f"{option}: {error}. It also takes 30m, 1h, 7d, 2w, today or yesterday.") from None


def _scale_unix_time(number: float) -> float | None:
    for ticks_per_second, max_ticks in _TIME_UNITS:
        if number < max_ticks:
            return number / ticks_per_second if number >= 0 else None
    return None


def _parse_other_notation(text: str, zone: tzinfo) -> float | None:
    if match := _YEAR_FIRST.fullmatch(text):
        year, month, day, clock = match.groups()
    elif match := _YEAR_LAST.fullmatch(text):
        day, separator, month, year, clock = match.groups()
        if int(month) > 12:
            day, month = month, day
        elif separator != "." and int(day) <= 12 and int(day) != int(month):
            raise BadRowError(f"cannot tell the day from the month in {text[:40]!r}; write dates as 2027-01-31")
    elif match := _NAMED_MONTH.fullmatch(text):
        day_and_month, year, clock = match.groups()
        day, month_name = sorted(re.split("[ -]", day_and_month))
        month = str(_MONTHS.index(month_name[:3].lower()) + 1)
    else:
        return _scale_unix_time(float(text or 0))
    if not (match := _CLOCK.fullmatch(clock.upper())):
        return None
    hour, minute, second, meridiem, utc, offset = match.groups("")
    hours = int(hour or 0) % 12 + 12 * (meridiem == "PM") if meridiem else int(hour or 0)
    if offset or utc:
        zone = datetime.fromisoformat(f"2001-01-01T00:00{offset}").tzinfo or UTC
    parsed = datetime(int(year.rjust(3, "0").rjust(4, "2")), int(month), int(day), hours, int(minute or 0), tzinfo=zone)
    return parsed.timestamp() + float(second.replace(",", ".") or 0)
