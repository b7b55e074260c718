"""How the APIs that return usage records say that another page follows."""

from contextlib import suppress

from cachebill.core.call import compute_digest
from cachebill.core.problems import BadRowError
from cachebill.logs.reader import Page, ParseContext
from cachebill.logs.records.nesting import Record, get_object, normalize_keys, parse_objects
from cachebill.logs.times import parse_time

_NEXT_PAGE_KEYS = (
    *("next", "nextpage", "nextcursor", "nexttoken", "nextpagetoken", "nexturl", "nextlink", "cursor"),
    *("continuationtoken", "nextcontinuationtoken", "odatanextlink", "lastevaluatedkey", "nextoffset", "nextpageurl"),
)
_HAS_NEXT_KEYS = ("hasmore", "hasnext", "hasnextpage", "truncated", "istruncated")
_TOTAL_COUNT_KEYS = ("totalitems", "totalcount", "totalrecords", "totalrows", "totalresults")
_PAGING_KEYS = frozenset(("page", "pagesize", "perpage", "limit", "offset", "next"))
"""Beside one of these, `total` and `count` are the number of records in all pages."""
_METADATA_KEYS = ("meta", "metadata", "responsemetadata", "pagination", "links", "paging", "pageinfo", "cursors")
_BUCKET_KEYS = (("starting_at", "ending_at"), ("start_time", "end_time"))


def report_pagination(context: ParseContext, client: str, page: Record, records: list[Record]) -> None:
    """Record `page`, a response from the API of `client`, so that a missing successor becomes a gap."""
    series, metadata = f"the {client} export", normalize_keys(page)
    for key in _METADATA_KEYS:
        metadata |= normalize_keys(get_object(metadata, key))
    number, page_count = metadata.get("page"), metadata.get("totalpages")
    if type(number) is int and type(page_count) is int:
        context.report_page(series, number < page_count, number, number + 1)
        if number > 1:
            context.report_page(series, True, 0, 1)  # The first page is required too.
        return
    count_keys = _TOTAL_COUNT_KEYS if _PAGING_KEYS.isdisjoint(metadata) else (*_TOTAL_COUNT_KEYS, "total", "count")
    if total_count := next((metadata[key] for key in count_keys if type(metadata.get(key)) is int), 0):
        digest = compute_digest(repr(records[:1]))
        context.pages.setdefault(Page(series, True, 0, 0, len(records), total_count, digest), context.file)
    has_cursor = any(map(metadata.get, _NEXT_PAGE_KEYS))
    has_next = next((bool(metadata[key]) for key in _HAS_NEXT_KEYS if key in metadata), has_cursor)
    # A page with no records does not show its format, and may end any series.
    context.report_page(series if records or has_next else "", has_next, *_get_time_range(page))


def _get_time_range(page: Record) -> tuple[float, float]:
    """Return the period that the time buckets of `page` cover, or zeros if it has none."""
    buckets = parse_objects(page.get("data"))
    for start_key, end_key in _BUCKET_KEYS:
        if buckets and all("results" in bucket for bucket in buckets) and end_key in buckets[0]:
            with suppress(BadRowError):
                start = min(parse_time(bucket.get(start_key)) for bucket in buckets)
                return start, max(parse_time(bucket.get(end_key)) for bucket in buckets)
    return 0, 0
