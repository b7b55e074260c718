"""Findings: the rows of the `misses` table, grouped so that one change by one owner fixes each group."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime
from decimal import Decimal
from operator import attrgetter
from typing import Any

import polars as pl
import polars.selectors as cs
from msgspec import Struct, convert, field
from msgspec.structs import replace

from cachebill.billing.bill import ZERO
from cachebill.billing.rating import RatedCalls
from cachebill.core.formatting import format_count
from cachebill.core.money import to_usd
from cachebill.core.record_ids import number_distinct_values
from cachebill.diagnose.causes import HISTORY_CAUSES, SCOPE_CAUSES, Basis, Cause
from cachebill.diagnose.misses import IS_WASTE, Miss
from cachebill.diagnose.observations import map_is_agent
from cachebill.diagnose.owners import Owner, Owners, get_owners
from cachebill.diagnose.wording import FindingContext, describe_evidence, recommend_fix
from cachebill.rates.cache_models import get_cache_model

_MAX_EXAMPLES = 3
_MAX_PROVIDER_REASONS = 3
_SLICE_ROW_COUNT = 200_000
_API_INDEPENDENT_CAUSES = (Cause.PREFIX_CHANGED, *SCOPE_CAUSES, *HISTORY_CAUSES)
"""Their fixes name no API field, so one finding covers all APIs."""


class SourceLocation(Struct, frozen=True):
    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}" if self.line else self.file


class Example(Struct, frozen=True, omit_defaults=True):
    file: str
    line: int
    tokens: int
    compared_with: SourceLocation | None = None
    before: str = ""
    after: str = ""
    """With `before`, the text around the change. Empty unless the user asked for prompt text."""


class Finding(Struct, frozen=True, kw_only=True):
    """The field names are JSON keys, which `docs/explain.md` describes."""

    cause: Cause
    calls: int
    usd: Decimal
    evidence: str
    where: str | None
    fix: str
    basis: Basis
    waste: bool = True
    max_usd: Decimal | None = None
    tokens: int = 0
    unpriced: int = 0
    character: int | None = None
    changes: str | None = None
    fix_first: tuple[Cause, ...] = ()
    models: tuple[str, ...] = ()
    owner: Owner = field(default_factory=dict)
    began: datetime | None = None
    examples: tuple[Example, ...] = ()


def build_findings(calls: RatedCalls, misses: pl.DataFrame) -> list[Finding]:
    """Return the findings of any subset of the rows of `misses`, the most expensive first."""
    return [finding for finding, _ in build_findings_with_misses(calls, misses)]


def build_findings_with_misses(calls: RatedCalls, misses: pl.DataFrame) -> list[tuple[Finding, pl.DataFrame]]:
    """Return each finding of `build_findings` with the calls, sizes and costs of its rows of `misses`."""
    if misses.is_empty():
        return []
    owners = get_owners(calls)
    rows = _assign_finding_ids(calls, misses, owners)
    groups = _sum_findings(rows)
    parts = rows.select("finding_id", "call_index", "token_count", "cost", "max_cost", "idle_seconds").partition_by(
        "finding_id"
    )
    findings = (
        (replace(_summarize_group(calls, misses, group), owner=owners.identify_owner(part, "token_count")), part)
        for group, part in zip(groups.iter_rows(named=True), parts, strict=True)
    )
    return sorted(findings, key=lambda pair: _get_sort_key(pair[0]))


def _get_sort_key(finding: Finding) -> tuple[Decimal, bool, int, str, str]:
    return -finding.usd, not finding.waste, -finding.tokens, finding.cause, finding.where or ""


def build_finding(context: FindingContext) -> Finding:
    """Return the finding of one call that cost nothing."""
    miss = context.miss
    return Finding(
        cause=miss.cause,
        calls=1,
        usd=ZERO,
        evidence=describe_evidence(context),
        where=miss.json_path or None,
        fix=recommend_fix(context),
        basis=miss.basis,
        waste=miss.cause.is_waste,
        character=miss.character_index,
        changes=miss.value_type.value if miss.value_type else None,
        models=(context.endpoint.model,),
    )


def sum_waste(findings: Iterable[Finding]) -> Decimal:
    return sum((finding.usd for finding in findings if finding.waste), ZERO)


def _assign_finding_ids(calls: RatedCalls, misses: pl.DataFrame, owners: Owners) -> pl.DataFrame:
    """Return `misses` with `row_index`, `finding_id` and some columns of their calls."""
    call_columns = calls.frame.select("endpoint_id", "rate_period_id", "labels_id", "detail_id")[misses["call_index"]]
    rows = misses.hstack([*call_columns, owners.get_owner_ids().gather(misses["call_index"])]).with_row_index(
        "row_index"
    )
    period_key = ["endpoint_id", "rate_period_id"]
    periods = rows[period_key].unique()
    api_rows = [
        (
            get_cache_model(rules := calls.cache_rules[period_id]).get_marker_field(calls.endpoints[endpoint_id].api),
            rules.minimum_tokens,
        )
        for endpoint_id, period_id in periods.iter_rows()
    ]
    schema = {"marker_field": pl.Categorical(), "minimum_tokens": pl.Int32()}
    periods = periods.hstack(pl.DataFrame(api_rows, schema=schema, orient="row"))
    rows = rows.hstack(rows[period_key].join(periods, period_key, maintain_order="left").drop(period_key))
    cause, is_agent = pl.col("cause"), map_is_agent(calls)
    keys = [
        cause,
        *(pl.when(IS_WASTE).then(name) for name in ("group_key", "basis", "is_extrapolated")),
        pl.when(IS_WASTE, ~cause.is_in(_API_INDEPENDENT_CAUSES)).then("marker_field"),
        pl.when(IS_WASTE, is_agent).then(calls.map_shared_labels(attrgetter("client"), pl.Categorical)),
        pl.when(is_agent, cause=Cause.EXPIRED).then(
            calls.map_shared_labels(lambda labels: bool(labels.thread), pl.Boolean)
        ),
        pl.when(IS_WASTE).then("owner_id"),
        pl.when(cause=Cause.BELOW_MINIMUM).then("minimum_tokens"),
    ]
    hashes = rows.select(key.alias(str(index)) for index, key in enumerate(keys)).hash_rows()
    return rows.with_columns(
        finding_id=pl.min("row_index").over(hashes),
        provider_reason=calls.map_details(attrgetter("miss_reason"), pl.String),
    )


def _sum_findings(rows: pl.DataFrame) -> pl.DataFrame:
    """Return a row for each `finding_id` in `rows`, in order.

    Polars streams sums. Each other aggregation has a query of its own, which holds only the columns that it needs.
    """
    token_count, row_index = pl.col("token_count"), pl.col("row_index")
    call_keys = rows["finding_id"].cast(pl.UInt64) * 2**32 + rows["call_index"]
    call_ids, first_rows = number_distinct_values(call_keys)
    all_rows, call_rows = rows.lazy(), rows.with_columns(call_cost=pl.col("cost").fill_null(0)).lazy()
    if len(first_rows) < rows.height:
        call_rows = rows.with_columns(call_cost=pl.sum("cost").over(call_ids))[first_rows].lazy()
    del call_keys, call_ids, first_rows
    totals = all_rows.group_by("finding_id").agg(
        pl.sum("cost", "token_count"),
        max_cost=pl.when(pl.col("max_cost").count() > 0).then(pl.coalesce("max_cost", "cost").sum()),
    )
    queries = (
        call_rows.group_by("finding_id").agg(
            call_count=pl.len(), unpriced_count=pl.col("cost").is_null().sum(), first_call_index=pl.min("call_index")
        ),
        all_rows.group_by("finding_id", "description", "json_path", "ttl_seconds")
        .agg(row_index.min(), weight=(token_count + 1).sum())
        .group_by("finding_id")
        .agg(typical_row=row_index.sort_by(-pl.col("weight"), row_index).first()),
        all_rows.select("finding_id", "fix_first")
        .drop_nulls()
        .group_by("finding_id")
        .agg(pl.col("fix_first").explode().drop_nulls().unique(maintain_order=True)),
        call_rows.select("finding_id", endpoint_ids="endpoint_id").unique().group_by("finding_id").all(),
        call_rows.filter(pl.col("provider_reason") != "")
        .group_by("finding_id")
        .agg(provider_reasons="provider_reason"),
        call_rows.filter(cause=Cause.EXPIRED).group_by("finding_id").agg(pl.col("idle_seconds").sort()),
        _select_examples(call_rows),
    )
    groups = totals.collect()
    for query in queries:
        groups = groups.join(query.collect(), "finding_id", "left")
    return groups.with_columns(cs.list().fill_null([])).sort("finding_id")


def _select_examples(call_rows: pl.LazyFrame) -> pl.LazyFrame:
    """Return the `example_rows` of each finding: its most expensive calls, which are selected a slice at a time."""
    keys = "call_cost", "token_count", "call_index"

    def select_top_rows(rows: pl.DataFrame) -> pl.DataFrame:
        return rows.sort(keys, descending=[True, True, False]).group_by("finding_id").head(_MAX_EXAMPLES)

    slices = call_rows.select("finding_id", "row_index", *keys).collect().iter_slices(_SLICE_ROW_COUNT)
    top_rows = select_top_rows(pl.concat(map(select_top_rows, slices)))
    return top_rows.lazy().group_by("finding_id").agg(example_rows="row_index")


def _summarize_group(calls: RatedCalls, misses: pl.DataFrame, group: dict[str, Any]) -> Finding:
    def get_miss(row_index: int) -> Miss:
        return convert(misses.row(row_index, named=True), Miss)

    examples = list(map(get_miss, group["example_rows"]))
    # A divergence is worded from its largest example, so that the character index and the excerpt belong together.
    miss = examples[0] if examples[0].divergence_token is not None else get_miss(group["typical_row"])
    row = calls.frame.row(examples[0].call_index, named=True)
    finding = build_finding(
        FindingContext(
            miss,
            calls.endpoints[row["endpoint_id"]],
            get_cache_model(calls.cache_rules[row["rate_period_id"]]),
            calls.labels[row["labels_id"]].client,
            group["token_count"] // group["call_count"],
            group["idle_seconds"],
            calls.labels[row["labels_id"]].thread,
        )
    )
    first_call = calls.get_call(group["first_call_index"])
    # The times of a block-hash trace are relative to an arbitrary origin.
    has_date = first_call.time and not (first_call.prompt and first_call.prompt.is_trace)
    return replace(
        finding,
        calls=group["call_count"],
        usd=to_usd(group["cost"]),
        max_usd=None if group["max_cost"] is None else to_usd(group["max_cost"]),
        evidence=" ".join([finding.evidence, *_describe_sources(miss, group["provider_reasons"])]),
        tokens=group["token_count"],
        unpriced=group["unpriced_count"],
        fix_first=tuple(map(Cause, group["fix_first"])),
        models=tuple(sorted({calls.endpoints[endpoint_id].model for endpoint_id in group["endpoint_ids"]})),
        began=datetime.fromtimestamp(int(first_call.time), UTC) if has_date else None,
        examples=tuple(_build_example(calls, example) for example in examples),
    )


def _describe_sources(miss: Miss, provider_reasons: Sequence[str]) -> Iterator[str]:
    if miss.is_extrapolated:
        yield "These calls have no logged bodies: the cause is inferred from calls that have one and similar usage."
    for reason, call_count in Counter(provider_reasons).most_common(_MAX_PROVIDER_REASONS):
        yield f"The provider reports {reason} on {format_count(call_count, 'call')}."


def _build_example(calls: RatedCalls, miss: Miss) -> Example:
    def get_location(call_index: int) -> SourceLocation:
        return SourceLocation(calls.frame["file"][call_index], calls.frame["line"][call_index])

    location = get_location(miss.call_index)
    compared_with = None if miss.compared_call_index is None else get_location(miss.compared_call_index)
    return Example(location.file, location.line, miss.token_count, compared_with, miss.old_text, miss.new_text)
