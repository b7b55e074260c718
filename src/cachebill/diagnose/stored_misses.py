"""The misses that an export stores, because it lacks the request bodies or the other calls that showed them."""

from collections.abc import Iterator

import msgspec
import polars as pl

from cachebill.billing.rating import RatedCalls
from cachebill.core.money import to_cost, to_usd
from cachebill.core.problems import CachebillError
from cachebill.diagnose.causes import SURCHARGE_CAUSES
from cachebill.diagnose.costs import add_miss_costs
from cachebill.diagnose.misses import Miss, build_miss_table
from cachebill.logs.formats.export_schema import StoredMiss


def store_misses(calls: RatedCalls, misses: pl.DataFrame, *, is_subset: bool) -> dict[int, list[StoredMiss]]:
    """Return, by `call_index`, the misses of each call whose diagnosis cannot be repeated from the exported usage.

    That is any call if the log has request bodies, or if the export `is_subset` of the calls that were diagnosed.
    """
    # A range has no stored form, and needs no other call's cache entry, so it is inferred again.
    has_range = pl.col("call_index").is_in(misses.drop_nulls("max_cost")["call_index"].implode())
    needs_context = pl.lit(is_subset or bool(calls.prompts)) & ~has_range
    call_indexes = calls.frame.filter(needs_context | _get_stored_json(calls).is_not_null())["call_index"]
    rows = misses.filter(pl.col("call_index").is_in(call_indexes.implode()), ~pl.col("cause").is_in(SURCHARGE_CAUSES))
    stored: dict[int, list[StoredMiss]] = {call_index: [] for call_index in call_indexes}
    for row in rows.with_columns(has_usage=calls.frame["has_usage"][rows["call_index"]]).iter_rows(named=True):
        row["usd"] = None if row["has_usage"] or row["cost"] is None else to_usd(row["cost"])
        fields = {name: row[name] for name in StoredMiss.__struct_fields__}
        stored[row["call_index"]].append(msgspec.convert(fields, StoredMiss))
    return stored


def restore_misses(calls: RatedCalls, observations: pl.DataFrame, misses: pl.DataFrame) -> pl.DataFrame:
    """Return `misses` with the stored misses of exported calls, at the current rates, in place of inferred ones."""
    if not any(detail.origin for detail in calls.details):
        return misses
    rows = calls.frame.filter(pl.col("prompt_id").is_null()).select("call_index", json=_get_stored_json(calls))
    rows = rows.drop_nulls()
    restored = build_miss_table(miss for row in rows.iter_rows() for miss in _decode_misses(*row))
    has_usage = calls.frame["has_usage"][restored["call_index"]]
    priced = add_miss_costs(calls, observations, restored.filter(has_usage))
    return pl.concat(
        [misses.join(rows, "call_index", "anti", maintain_order="left"), priced, restored.filter(~has_usage)]
    )


def _get_stored_json(calls: RatedCalls) -> pl.Expr:
    return calls.map_details(lambda detail: detail.origin and detail.origin.misses, pl.Binary)


def _decode_misses(call_index: int, content: bytes) -> Iterator[Miss]:
    for stored in msgspec.json.decode(content, type=list[StoredMiss]):
        cost = to_cost(stored.usd) if stored.usd is not None and stored.usd.is_finite() else None
        try:
            yield msgspec.convert(msgspec.structs.asdict(stored) | {"call_index": call_index, "cost": cost}, Miss)
        except msgspec.ValidationError as error:
            raise CachebillError(f"a miss in an export is altered, or is from a newer release: {error}") from None
