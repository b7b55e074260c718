"""A reader's compiled paths give what its method gives, and cover nearly all the rows of a real log."""

import json
import math
import random

import pytest
from msgspec.structs import asdict

from cachebill.core.symbols import opaque
from cachebill.logs import specialization
from cachebill.logs.files import find_files
from cachebill.logs.formats import FORMATS, get_reader_class
from cachebill.logs.reader import ParseContext, ReadSettings
from cachebill.logs.records.conventions import TokenConventionDetector
from cachebill.logs.specialization import specialize
from cachebill.logs.splits import InputSplit, read_split
from tests.gateway_logs import ROW_BUILDERS, generate_rows
from tests.mutation import mutate_row
from tests.sources import write_rows

SPECIALIZERS = {
    member.specializer
    for owner in (*map(get_reader_class, FORMATS), TokenConventionDetector)
    for member in vars(owner).values()
    if hasattr(member, "specializer")
}


@pytest.fixture
def set_warm_up(monkeypatch):
    """Discard all paths, and sample uncovered rows often after the given number."""

    def set_row_count(row_count):
        monkeypatch.setattr(specialization, "WARM_UP_ROW_COUNT", row_count)
        monkeypatch.setattr(specialization, "MIN_SAMPLE_INTERVAL", 1)
        monkeypatch.setattr(specialization, "SAMPLE_INTERVAL_GROWTH", 0.1)
        for specializer in SPECIALIZERS:
            specializer.reset()

    yield set_row_count
    monkeypatch.undo()
    for specializer in SPECIALIZERS:
        specializer.reset()


def read_content(path, for_bill):
    result = read_split(InputSplit(tuple(find_files([str(path)])), ReadSettings(for_bill=for_bill), 0))
    return asdict(result) | {"buffer": result.buffer.chunks}


@pytest.mark.parametrize("name", ROW_BUILDERS)
def test_paths_cover_most_rows_and_give_same_calls(tmp_path, set_warm_up, name):
    path = write_rows(tmp_path / name, generate_rows(name, 600, seed=1))
    set_warm_up(math.inf)
    expected = read_content(path, for_bill=True)
    set_warm_up(1)
    assert read_content(path, for_bill=True) == expected
    assert (sum(chunk.row_count for chunk in expected["buffer"]), expected["problems"]) == (600, [])
    for specializer in SPECIALIZERS:
        specializer.uncovered_row_count = 0
    assert read_content(path, for_bill=True) == expected
    assert max(specializer.uncovered_row_count for specializer in SPECIALIZERS) < 90


@pytest.mark.parametrize("for_bill", [True, False])
@pytest.mark.parametrize("name", [name for name in ROW_BUILDERS if not name.endswith(".parquet")])
def test_paths_give_same_result_for_mutated_rows(write_log, set_warm_up, name, for_bill):
    rng, rows = random.Random(name), list(generate_rows(name, 4, seed=2))
    path = write_log([*rows, *rows, *(mutate_row(rng.choice(rows), rng) for _ in range(250))])
    set_warm_up(math.inf)
    expected = read_content(path, for_bill)
    set_warm_up(1)
    assert read_content(path, for_bill) == expected


def create_reader(method):
    """Return a reader whose `read` is `method`, specialized."""
    reader = type("Reader", (), {"read": specialize(method)})()
    reader.context = ParseContext(ReadSettings())
    return reader


def test_specialize_falls_back_when_guard_fails(set_warm_up):
    def read(_, row):
        return row["total"] - row["cached"] if row["cached"] <= row["total"] else None

    set_warm_up(1)
    reader = create_reader(read)
    rows = [{"total": 9, "cached": 2}, {"total": 50, "cached": 8}, {"total": 1, "cached": 2}]
    assert [reader.read(row) for row in rows] == [7, 42, None]
    assert reader.read.specializer.uncovered_row_count == 2
    with pytest.raises(KeyError):
        reader.read({"total": 1})


def test_specialize_makes_each_effect_once_and_only_if_guards_pass(set_warm_up):
    def read(self, row):
        self.context.links.append((row["id"], self.context.line))
        return row["count"] > 0

    set_warm_up(1)
    reader = create_reader(read)
    for reader.context.line, count in enumerate([5, 6, 0]):
        reader.read({"id": count, "count": count})
    assert reader.context.links == [(5, 0), (6, 1), (0, 2)]


def test_specialize_rejects_path_that_differs_from_plain_run(set_warm_up):
    set_warm_up(1)
    reader = create_reader(lambda _, value: type(value) is str)
    assert [reader.read("a"), reader.read("b"), reader.read.specializer.path_count] == [True, True, 0]


def test_specialize_rejects_path_through_handled_exception(set_warm_up):
    def read(_, text):
        try:
            return opaque(int)(text)
        except ValueError:
            return 0

    set_warm_up(1)
    reader = create_reader(read)
    assert [reader.read(text) for text in ("many", "12", "13", "few")] == [0, 12, 13, 0]


def test_specialize_compiles_more_branches_than_python_can_nest(set_warm_up):
    set_warm_up(1)
    reader, models = create_reader(lambda _, model: [str(model)]), [f"model-{index}" for index in range(120)]
    for model in random.Random(1).choices(models, k=20_000):
        assert reader.read(model) == [model]
    reader.read.specializer.uncovered_row_count = 0
    assert [reader.read(model) for model in models] == [[model] for model in models]
    assert reader.read.specializer.uncovered_row_count < 20


def test_specialize_treats_row_text_as_data(set_warm_up):
    set_warm_up(1)
    reader, text = create_reader(lambda _, row: [(key, str(row[key])) for key in row]), "{0}'\"\n); raise SystemExit #"
    rows = [json.loads(json.dumps({text: text})) for _ in range(3)]
    assert [reader.read(row) for row in rows] == [[(text, text)]] * 3
    assert reader.read.specializer.uncovered_row_count == 1
