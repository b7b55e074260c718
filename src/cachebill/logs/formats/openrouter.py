"""OpenRouter's activity export, activity API and generation records. Input includes reads; output includes reasoning.

Writes are not logged. The charge is, and it is the bill, since the price depends on the upstream host.
"""

import re
from collections.abc import Iterable
from decimal import Decimal

from cachebill.core.call import Call, Detail, compute_digest
from cachebill.core.symbols import opaque
from cachebill.logs.labels import Fields
from cachebill.logs.records.cells import parse_flag
from cachebill.logs.records.counts import set_call_usage
from cachebill.logs.records.fields import parse_amount_field
from cachebill.logs.records.nesting import Record, get_object
from cachebill.logs.records.reader import RecordReader
from cachebill.logs.records.sums import keep_date, measure_period
from cachebill.logs.specialization import specialize
from cachebill.providers.usage.counts import Counts
from cachebill.rates.peak_hours import DAY_SECONDS

_AMOUNT_FIELDS = ("charge", "upstream_charge", "cache_cost", "cache_discount")
_MISSING_CHARGE = "the cache writes and the upstream host's price of OpenRouter rows that have no charge"
_NEGATIVE_AMOUNT = re.compile(r"[-\u2212](.+)|\((.+)\)|(.+)-")


class OpenRouterReader(RecordReader):
    client = "openrouter"
    column_names = {  # noqa: RUF012
        "model": "model_permaslug model",
        "account": "provider_name",  # Each upstream host has its own cache.
        "upstream": "provider_name",
        "milliseconds": "generation_time_ms generation_time",
        "input": "tokens_prompt prompt_tokens",
        "output": "tokens_completion completion_tokens",
        "read": "tokens_cached cached_tokens",
        "reasoning": "",
        "cost": "",
        "charge": "cost_total total_cost usage",
        "upstream_charge": "byok_usage_inference",
        "cache_cost": "cost_cache",
        "cache_discount": "cache_discount",
        "tag.key": "api_key_name",
    }
    signature_keys = (
        "generation_id tokens_prompt",
        "model_permaslug tokens_prompt",
        "model_permaslug prompt_tokens usage",
        "native_tokens_prompt",
    )

    @staticmethod
    def list_records(row: Record) -> list[Record]:
        return [get_object(row, "data")] if isinstance(row.get("data"), dict) else RecordReader.list_records(row)

    @specialize
    def read_record(self, record: Record) -> Iterable[Call]:
        if record.get("native_tokens_prompt") is not None:
            # A generation record's other counts come from a common tokenizer, and are not the billed ones.
            native = {name.removeprefix("native_"): record[name] for name in record if name.startswith("native_")}
            record = {name: record[name] for name in record if not name.startswith("native_")} | native
            if parse_flag(record.get("is_byok")):
                record["byok_usage_inference"] = record.get("upstream_inference_cost")
        fields, counts = self.read_fields(record)
        amounts = {name: fields.pop(name) for name in _AMOUNT_FIELDS if name in fields}
        call = self.build_call(fields | {"provider": "openrouter"}, counts, summed="requests" in fields)
        if call.endpoint.summed:
            call.duration = measure_period(fields) or DAY_SECONDS
            call.request_digest = compute_digest(
                repr((call.time, call.endpoint, call.labels, record.get("endpoint_id")))
            )
            keep_date(call, call.duration, self.context.settings.zone)
        if (charge := parse_amount_field(amounts, "charge", self.context)) is not None:
            # With the user's own key, OpenRouter charges a fee and the upstream host charges the rest.
            charge += parse_amount_field(amounts, "upstream_charge", self.context) or 0
            has_saving_column = "cost_cache" in record or "cache_discount" in record
            saving = self._parse_saving(amounts, counts) if has_saving_column else None
            call.detail = Detail(charged_usd=charge, charged_saving_usd=saving)
            counts.unknown_fields = ()  # Whatever they count is in the charge.
        elif counts.input and counts.write is None:
            self.context.report_gap(_MISSING_CHARGE, "Export the cost column too, with a value in each row.")
        is_inclusive = counts.input is None or counts.cached <= counts.input
        if not is_inclusive:  # The charge is still valid.
            self.context.report_problem(
                f"the input count of {counts.input} cannot include the {counts.cached} cached tokens"
            )
        set_call_usage(call, counts, self.context, input_includes_cache=is_inclusive)
        return (call,)

    def _parse_saving(self, amounts: Fields, counts: Counts) -> Decimal | None:
        """Return what caching saved, which is negative for a write. `cost_cache` is `cache_discount` negated."""
        for name, sign in (("cache_cost", -1), ("cache_discount", 1)):
            if cell := amounts.get(name):
                digits = _remove_minus_sign(cell)
                magnitude = parse_amount_field({name: digits}, name, self.context)
                return magnitude and magnitude * (sign if digits == cell else -sign)
        return None if counts.cached else Decimal(0)


@opaque
def _remove_minus_sign(cell: str) -> str:
    """Return `cell` without the marks of a negative amount, in any of a spreadsheet's notations."""
    return "".join(match.groups("")) if (match := _NEGATIVE_AMOUNT.fullmatch(cell)) else cell
