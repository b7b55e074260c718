"""A record for each class that `genai_prices.data` constructs. Each takes any field, and declares those in use."""

import re
from datetime import date, time
from decimal import Decimal
from types import SimpleNamespace


class Clause(SimpleNamespace):
    """A condition on a name. Its one field is named after the operator."""

    def is_match(self, text: str) -> bool:
        operator, operand = next(iter(vars(self).items()))
        if operator in ("or_", "and_"):
            return (any if operator == "or_" else all)(clause.is_match(text) for clause in operand)
        if operator == "regex":
            return bool(re.search(operand, text))
        return _STRING_OPERATORS[operator](text.lower(), operand.lower())


class ModelPrice(SimpleNamespace):
    """A `Decimal` or `TieredPrices` by price key."""


class Tier(SimpleNamespace):
    start: int
    price: Decimal


class TieredPrices(SimpleNamespace):
    base: Decimal
    tiers: list[Tier]


class StartDateConstraint(SimpleNamespace):
    start_date: date


class TimeOfDateConstraint(SimpleNamespace):
    start_time: time


class ConditionalPrice(SimpleNamespace):
    prices: ModelPrice
    constraint: StartDateConstraint | TimeOfDateConstraint | None = None


class PriceVariant(ConditionalPrice):
    when: dict[str, str]


class ModelInfo(SimpleNamespace):
    id: str
    match: Clause
    context_window: int | None = None
    prices: ModelPrice | list[ConditionalPrice] = []  # noqa: RUF012
    price_variants: list[PriceVariant] | None = None


class Provider(SimpleNamespace):
    id: str
    api_pattern: str
    pricing_urls: list[str] | None = None
    model_match: Clause | None = None
    provider_match: Clause | None = None
    fallback_model_providers: list[str] | None = None
    models: list[ModelInfo] = []  # noqa: RUF012


ClauseEquals = ClauseContains = ClauseStartsWith = ClauseEndsWith = ClauseRegex = ClauseOr = ClauseAnd = Clause
UsageExtractor = UsageExtractorMapping = ArrayMatch = SimpleNamespace

_STRING_OPERATORS = {
    "equals": str.__eq__,
    "contains": str.__contains__,
    "starts_with": str.startswith,
    "ends_with": str.endswith,
}
