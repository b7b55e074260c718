"""Our records of the genai-prices data, against the library's own classes."""

import dataclasses
from types import SimpleNamespace

from genai_prices import data

from cachebill.rates.genai import load_providers, types


def assert_same_fields(ours, theirs):
    if isinstance(ours, list):
        for pair in zip(ours, theirs, strict=True):
            assert_same_fields(*pair)
    elif isinstance(ours, SimpleNamespace):
        declared = {name for cls in type(ours).__mro__ for name in getattr(cls, "__annotations__", ())}
        if isinstance(ours, types.TieredPrices):
            ours = SimpleNamespace(base=ours.base, tiers=sorted(ours.tiers, key=lambda tier: tier.start))
        for name in vars(ours).keys() | declared:
            assert_same_fields(getattr(ours, name), getattr(theirs, name))
    else:
        assert ours == theirs


def test_load_providers_gives_the_fields_of_the_library():
    providers = load_providers()

    assert {type(provider) for provider in providers} == {types.Provider}
    assert_same_fields(providers, data.providers)


def test_clauses_match_the_names_that_the_library_matches():
    match_count = 0
    for ours, theirs in zip(load_providers(), data.providers, strict=True):
        ids = [model.id for model in theirs.models[:: len(theirs.models) // 15 + 1]]
        names = [variant for name in ids for variant in (name, name.upper(), f"{name}-20260101", f"us.{name}-v1:0")]
        for our_model, their_model in zip(ours.models, theirs.models, strict=True):
            matches = list(map(our_model.match.is_match, names))
            assert matches == list(map(their_model.match.is_match, names)), their_model.id
            match_count += sum(matches)
    assert match_count > 500


def test_load_providers_uses_the_library_when_a_class_is_missing(monkeypatch):
    monkeypatch.delattr(types, "Tier")

    providers = load_providers()

    assert providers is data.providers
    assert dataclasses.is_dataclass(providers[0])
