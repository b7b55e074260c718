"""The bill alone."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from decimal import Decimal
from operator import attrgetter
from typing import Unpack

from msgspec import Struct
from msgspec.structs import asdict, replace

from cachebill.api.dataset import DatasetOptions, PartitionedDataset, load_dataset, open_dataset
from cachebill.api.partition import partition_by_time
from cachebill.billing.bill import Bill, CallCounts, Cost, Tokens
from cachebill.core.dimension_names import parse_dimension_names
from cachebill.core.partitions import Partitions
from cachebill.core.problems import CachebillError
from cachebill.diagnose.causes import Basis
from cachebill.logs.reading import Paths
lazy from cachebill.billing.cost_audit import CostAudit, audit_logged_costs, sum_logged_costs
lazy from cachebill.billing.dimensions import resolve_dimension
lazy from cachebill.billing.ledger import Ledger
lazy from cachebill.billing.reconciliation import Reconciliation
lazy from cachebill.billing.reconciliation import reconcile as reconcile_ledgers
lazy from cachebill.billing.summary import build_bill


class Group(Struct, frozen=True, kw_only=True):
    """The bill of the calls that have one value for each dimension in `key`."""

    key: dict[str, str]
    calls: CallCounts
    tokens: Tokens
    cost: Cost
    without_caching: Decimal
    saved: Decimal
    hit_rate: float
    complete: bool


class BillResult(Bill, frozen=True, kw_only=True):
    evidence: Basis = Basis.BILLED
    by: tuple[str, ...] = ()
    groups: tuple[Group, ...] = ()
    logged_cost: CostAudit | None = None
    reconciliation: Reconciliation | None = None


def bill(
    paths: Paths = (),
    *,
    by: str | Iterable[str] = (),
    model: str | None = None,
    reconcile: Paths | None = None,
    **options: Unpack[DatasetOptions],
) -> BillResult:
    """Return what the calls in some logs cost, and what they would have cost without caching.

    `by` names what to group by: day, model, provider, session, project, tag:NAME and more. `model` is for calls whose
    log names none. `reconcile` is the provider's usage export, to compare the logs with.
    """
    with open_dataset(paths, partition_by_time, for_bill=True, **(options | {"default_model": model})) as dataset:
        dimension_names, ledgers = parse_dimension_names(by), dataset.partitions.map(attrgetter("ledger"))
        result = BillResult(
            **asdict(dataset.bill),
            by=dimension_names,
            groups=build_groups(dataset, dimension_names),
            logged_cost=audit_logged_costs(ledgers.collect(sum_logged_costs)),
        )
        if not reconcile:
            return result
        export = load_dataset(reconcile, for_bill=True, **(options | {"source": None}))
        if shared_files := dataset.log.files.keys() & export.log.files.keys():
            raise CachebillError(f"{min(shared_files)} is among both the logs and the export; keep the export apart")
        reconciliation = reconcile_ledgers(ledgers, export.ledger, export.log.skipped)
    return replace(result, reconciliation=reconciliation, problems=(*result.problems, *export.log.problems))


def build_groups(
    dataset: PartitionedDataset, dimension_names: Sequence[str], ledgers: Partitions[Ledger] | None = None
) -> tuple[Group, ...]:
    """Return the bill of each group, in the order of the keys. `ledgers` replace the logged usage."""
    if not dimension_names:
        return ()
    zone = dataset.log.zone
    groups = dataset.itemize_by(
        lambda calls: {name: resolve_dimension(calls, name, zone) for name in dimension_names}, ledgers
    )
    bills = ((key, build_bill(groups.pop(key), dataset.catalog)) for key in list(groups))
    return tuple(
        Group(
            key=dict(zip(dimension_names, key, strict=True)),
            calls=group_bill.calls,
            tokens=group_bill.tokens,
            cost=group_bill.cost,
            without_caching=group_bill.without_caching,
            saved=group_bill.saved,
            hit_rate=round(group_bill.tokens.hit_rate, 4),
            complete=group_bill.complete,
        )
        for key, group_bill in bills
    )
