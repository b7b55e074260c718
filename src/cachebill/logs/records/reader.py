"""The base class of the formats whose rows are flat records, or API pages of them."""

from collections.abc import Iterable, Mapping, Sequence
from decimal import Decimal
from typing import ClassVar

import msgspec

from cachebill.core.call import Call
from cachebill.core.problems import BadRowError
from cachebill.core.symbols import get_constant, opaque
from cachebill.logs.labels import Fields
from cachebill.logs.reader import Reader
from cachebill.logs.records.cells import ERROR_COLUMN, TOTALS_NOTICE, to_text
from cachebill.logs.records.columns import ColumnAliases, Layout
from cachebill.logs.records.counts import read_counts
from cachebill.logs.records.fields import ENDPOINT_FIELDS, build_record_call, parse_amount_field
from cachebill.logs.records.nesting import Record, parse_objects
from cachebill.logs.records.pagination import report_pagination
from cachebill.providers.usage.counts import Counts
from cachebill.providers.usage.spellings import normalize_field_name
from cachebill.rates.card import RateCard
from cachebill.rates.catalog import Catalog, load_catalog

NO_CACHE_COUNTS_NOTICE = (
    "Some rows give no cache counts, so all their input is priced as uncached and no saving can be seen."
)

_MIN_CACHEABLE_TOKENS = 512
_COST_TOLERANCE = Decimal("0.01")
_RECORD_DECODER = msgspec.json.Decoder(Record)
_CATEGORY_FIELDS = frozenset((*ENDPOINT_FIELDS, "call_type", "status", "response_cache_hit", "cache_enabled"))
"""They have few distinct values, and a reader's branches depend on them."""
_PAGE_KEYS = ("data", "rows", "records", "items", "results", "logs", "calls", "requests")
_PAGE_KEY_SET = frozenset(_PAGE_KEYS)


class RecordReader(Reader):
    client: ClassVar[str] = ""
    column_names: ClassVar[Mapping[str, str]] = {}
    """This logger's column names for a field, which replace the default ones."""
    signature_keys: ClassVar[Sequence[str]] = ()
    """Sets of keys, separated by spaces. A record that has every key of one set is in this format."""
    aliases: ColumnAliases

    def __init_subclass__(cls) -> None:
        cls.aliases = ColumnAliases(cls.column_names)

    @classmethod
    def matches_format(cls, row: Record) -> bool:
        present = {normalize_field_name(name) for record in cls.list_records(row)[:20] for name in record}
        return any(present.issuperset(map(normalize_field_name, keys.split())) for keys in cls.signature_keys)

    @staticmethod
    def list_records(row: Record) -> list[Record]:
        """Return the records of `row` if it is an API page, and otherwise `row` itself."""
        if "model" not in row and not _PAGE_KEY_SET.isdisjoint(row):
            for name in _PAGE_KEYS:
                if isinstance(row.get(name), list):
                    return parse_objects(row[name])
        return [row]

    def read(self, row: bytes) -> Iterable[Call]:
        record = _RECORD_DECODER.decode(row)
        if ERROR_COLUMN in record and (row_error := record[ERROR_COLUMN]):
            if row_error != TOTALS_NOTICE:
                raise BadRowError(to_text(row_error))
            self.context.notices.add(TOTALS_NOTICE)
            return ()
        records = self.list_records(record)
        if records and records[0] is record:
            return self.read_record(record)
        report_pagination(self.context, self.client, record, records)
        return self.context.read_items(records, self.read_record)

    def read_record(self, record: Record) -> Iterable[Call]:
        raise NotImplementedError

    def read_fields(self, record: Record, layout: Layout | None = None) -> tuple[Fields, Counts]:
        """Return the text fields and the counts of a flat `record`, under their canonical names."""
        layout = layout or self.aliases.get_layout(record)
        fields: Fields = {}
        for field, name in layout.text_columns:
            if field in fields or (cell := record[name]) is None:
                continue
            if value := to_text(get_constant(cell) if field in _CATEGORY_FIELDS else cell):
                fields[field] = value
        counts = read_counts(record, layout, self.context)
        if "ttl" in fields:
            counts.ttl = fields["ttl"].lower()
        return fields, counts

    def report_missing_cache_counts(self, call: Call, fields: Fields, remedy: str) -> None:
        """Note that `call` has usage but no cache counts, and report a gap if its logged cost implies caching."""
        self.context.notices.add(NO_CACHE_COUNTS_NOTICE)
        if call.usage.prompt < _MIN_CACHEABLE_TOKENS:
            return
        logged_usd = parse_amount_field(fields, "cost", self.context)
        if logged_usd and _implies_caching(logged_usd, call, self.context.settings.catalog):
            self.context.report_gap("the cache counts of calls whose logged cost is not the uncached price", remedy)
            call.logged_usd = ""

    def skip_cached_response(self, gateway: str) -> None:
        self.context.notices.add(f"Responses from {gateway}'s own response cache cost nothing, and are not calls.")
        self.context.duplicates += 1

    def build_call(self, fields: Fields, counts: Counts, *, summed: bool = False) -> Call:
        """Return the call that `fields` describe, with its usage not yet set."""
        if "model" not in fields and not counts.has_input:
            raise BadRowError("expected a model and token counts, but the row has neither")
        return build_record_call(fields, self.context, self.client, summed)


@opaque
def _implies_caching(logged_usd: Decimal, call: Call, catalog: Catalog | None) -> bool:
    card = (catalog or load_catalog()).get_card(call.endpoint, call.time, call.usage.prompt)
    if not isinstance(card, RateCard) or card.read is None:
        return False
    uncached_usd = call.usage.prompt * card.input + call.usage.output * card.output
    return abs(logged_usd - uncached_usd) > uncached_usd * _COST_TOLERANCE
