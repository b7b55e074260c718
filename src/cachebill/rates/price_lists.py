"""The price lists of genai-prices: the provider and model that a name refers to, and its prices on a date."""

from collections.abc import Iterator
from datetime import UTC, datetime, time
from decimal import Decimal
from functools import cache, lru_cache

from msgspec import Struct

from cachebill.rates.genai import load_providers
from cachebill.rates.genai.types import Clause, ConditionalPrice, ModelInfo, Provider, TieredPrices
from cachebill.rates.hosts import find_provider, load_host_table, match_host_rules
from cachebill.rates.names import BEDROCK_ID, list_spellings, normalize_to_family, strip_compact_date

type Prices = dict[str, Decimal]
"""By genai-prices price key, such as `input_mtok` or `web_searches_kcount`."""
type ListPrices = dict[str, Decimal | TieredPrices]
"""As `Prices`, where a price may depend on the prompt size."""


class ModelPrices(Struct, frozen=True):
    """One model on one provider's price list."""

    provider: str
    model: ModelInfo

    @property
    def id(self) -> str:
        return self.model.id

    @property
    def context_tokens(self) -> int | None:
        return self.model.context_window

    @property
    def source(self) -> str:
        urls = load_price_lists()[self.provider].pricing_urls or []
        return ", from ".join(["Prices: genai-prices", *urls[:1]])

    def get_change_times(self) -> set[float]:
        """Return the times at which any of the model's prices changed."""
        periods = self.model.prices if isinstance(self.model.prices, list) else []
        return {*map(_get_start_time, periods), *map(_get_start_time, self.model.price_variants or ())} - {0}

    def get_standard_prices(self, timestamp: float, *, is_peak: bool) -> ListPrices:
        """Return the standard tier's prices. Those limited to some hours of the day apply only if `is_peak`."""
        periods = self.model.prices
        if not isinstance(periods, list):
            return _to_dict(periods)
        active = [
            period
            for period in periods
            if _get_start_time(period) <= timestamp and (is_peak or not hasattr(period.constraint, "start_time"))
        ]
        return _to_dict((active or periods[:1])[-1].prices) if periods else {}

    def get_tier_prices(self, tier: str, timestamp: float) -> tuple[ListPrices, ListPrices] | None:
        """Return the prices of `tier` and the standard prices that they replace, or None if it is not listed.

        A tier's first date is when it was verified, not when it began, so earlier calls get the same ratio.
        """
        variants = [variant for variant in self.model.price_variants or () if tier in variant.when.values()]
        if not variants:
            return None
        timestamp = max(timestamp, min(map(_get_start_time, variants)))
        variant = next(variant for variant in variants if _get_start_time(variant) <= timestamp)
        return _to_dict(variant.prices), self.get_standard_prices(timestamp, is_peak=False)


def get_thresholds(prices: ListPrices) -> list[int]:
    """Return the prompt sizes above which any of `prices` changes, in ascending order."""
    return sorted({tier.start for price in prices.values() if not isinstance(price, Decimal) for tier in price.tiers})


def resolve_prices(prices: ListPrices, prompt_tokens: int) -> Prices:
    """Return the prices that a prompt of `prompt_tokens` pays."""

    def resolve_price(price: TieredPrices) -> Decimal:
        exceeded = [(tier.start, tier.price) for tier in price.tiers if prompt_tokens > tier.start]
        return max(exceeded)[1] if exceeded else price.base

    return {key: price if isinstance(price, Decimal) else resolve_price(price) for key, price in prices.items()}


@cache
def load_price_lists() -> dict[str, Provider]:
    """Return the price lists bundled with genai-prices, by provider id.

    Prices that the host program downloads with `UpdatePrices` are not used, so a bill depends on versions alone.
    """
    return {provider.id: provider for provider in load_providers()}


@lru_cache(maxsize=4096)
def get_host_id(name: str) -> str:
    """Return the id of the provider called `name`, or "" if there is none."""
    name = name.lower()
    if not name or "." in name:  # A host name that contains a provider's name is not that provider.
        return ""
    price_lists = load_price_lists()
    if name in price_lists or find_provider(name):
        return name
    listed = (key for key, provider in price_lists.items() if _matches_clause(provider.provider_match, name))
    return match_host_rules(load_host_table().name, name).provider or next(listed, "")


def get_price_list_id(name: str) -> str:
    """Return the id of the price list of the provider called `name`: as `get_host_id`, but `google` for Vertex."""
    host_id = get_host_id(name)
    provider = find_provider(host_id)
    return (provider and provider.price_list) or host_id


@lru_cache(maxsize=4096)
def get_vendor(model: str) -> str:
    """Return the provider whose rates apply to `model` when the log names none, or "" if it is unknown."""
    prefix, separator, _ = model.partition("/")
    if BEDROCK_ID.match(model.rpartition("/")[2]):
        return "aws"
    if separator and (provider := get_price_list_id(prefix)):
        return provider
    for name in list_spellings(model):
        listed = (key for key, provider in load_price_lists().items() if _matches_clause(provider.model_match, name))
        if vendor := next(listed, "") or match_host_rules(load_host_table().model, name).provider:
            return vendor
    return "openai" if _find_in_price_list("openai", model) else ""


def find_model_prices(model: str, provider: str) -> ModelPrices | None:
    """Return the prices of `model` on the list of `provider`, or on its vendor's if `provider` charges those."""
    if provider not in load_price_lists():
        return None
    for name in list_spellings(model):
        # Without its prefix, the id of a global Bedrock endpoint would match the more expensive regional entry.
        if (prices := _find_in_price_list(provider, name)) and not (
            "global." in model and prices.id.startswith("regional.")
        ):
            return prices
    prefix, _, vendor_id = model.rpartition("/")
    vendor = get_vendor(vendor_id)
    if vendor in _get_resold_vendors(provider):
        return find_model_prices(model, vendor)
    # OpenRouter lists a model under its vendor's prefix, and without the date that its exports append.
    return _find_in_price_list(provider, f"{prefix or vendor}/{strip_compact_date(vendor_id)}")


def iter_model_prices() -> Iterator[ModelPrices]:
    """Yield every model of every price list."""
    return (ModelPrices(key, model) for key, provider in load_price_lists().items() for model in provider.models)


def _get_resold_vendors(provider: str) -> tuple[str, ...]:
    if (override := find_provider(provider)) and override.resells is not None:
        return override.resells
    return tuple(load_price_lists()[provider].fallback_model_providers or ())


def _find_in_price_list(provider: str, name: str) -> ModelPrices | None:
    # genai-prices matches many names by prefix, which would price a new model as an older one. A match counts only
    # if `name` differs from an id that the entry spells out by no more than a host prefix and a date.
    models = _index_models(provider)
    if name in models:
        return ModelPrices(provider, models[name])
    for model in models.values():
        if model.match.is_match(name.lower()) and normalize_to_family(name) in map(
            normalize_to_family, [model.id, *_iter_literals(model.match)]
        ):
            return ModelPrices(provider, model)
    return None


@cache
def _index_models(provider: str) -> dict[str, ModelInfo]:
    return {model.id.lower(): model for model in load_price_lists()[provider].models}


def _matches_clause(clause: Clause | None, name: str) -> bool:
    return clause is not None and clause.is_match(name)


def _iter_literals(clause: Clause) -> Iterator[str]:
    for operator, operand in vars(clause).items():
        if isinstance(operand, list):
            yield from (literal for child in operand for literal in _iter_literals(child))
        elif operator != "regex":
            yield operand


def _to_dict(prices: object) -> ListPrices:
    return {key: price for key, price in vars(prices).items() if price is not None and not key.startswith("_")}


def _get_start_time(period: ConditionalPrice) -> float:
    start_date = getattr(period.constraint, "start_date", None)
    return datetime.combine(start_date, time(), UTC).timestamp() if start_date else 0
