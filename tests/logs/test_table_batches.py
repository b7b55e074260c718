"""A gateway's table whose batches are read by workers gives the result of reading it in one process."""

import pytest

from cachebill import bill
from cachebill.core.executor import map_in_processes
from cachebill.logs import parsing, splits, tables
from cachebill.logs.tables import delimited
from tests.gateway_logs import ROW_BUILDERS, generate_rows
from tests.sources import write_rows

ROW_COUNT = 100


@pytest.fixture
def compare_bills(monkeypatch):
    """Return the bill of a table, asserted to be equal in batches, and whether the table was then read again."""

    def compute_bill(path, map_function=map):
        expected, delegations, rereads = bill(path, by="tag").to_dict(), [], []
        read_split = splits.read_split

        def map_batches(function, batches):
            delegations.append(function)
            monkeypatch.setattr(splits, "read_split", lambda split: rereads.append(split) or read_split(split))
            return map_function(function, batches)

        monkeypatch.setattr(tables, "_ENCODED_ROW_COUNT", 16)
        monkeypatch.setattr(parsing, "_MAX_LOCAL_TABLE_BYTES", 0)
        monkeypatch.setattr(splits, "map_in_processes", map_batches)
        assert (bill(path, by="tag").to_dict(), len(delegations)) == (expected, 1)
        return expected, bool(rereads)

    return compute_bill


@pytest.mark.parametrize("name", [name for name in ROW_BUILDERS if name.endswith((".csv", ".parquet"))])
def test_batches_give_whole_table_result(tmp_path, compare_bills, name):
    result, is_reread = compare_bills(write_rows(tmp_path / name, generate_rows(name, ROW_COUNT, seed=4)))
    assert (result["calls"]["priced"], is_reread) == (ROW_COUNT, False)


def test_workers_give_problems_in_order_of_whole_table(tmp_path, compare_bills, monkeypatch):
    monkeypatch.setattr("os.process_cpu_count", lambda: 2)
    rows = list(generate_rows("langfuse.csv", ROW_COUNT, seed=4))
    rows[3]["usageDetails"] = rows[40]["usageDetails"] = {"input": 10}
    rows[5]["usageDetails"] = rows[90]["usageDetails"] = {"input": -1}
    rows[70]["parentObservationId"], rows[70]["traceId"] = rows[20]["id"], rows[20]["traceId"]
    result, is_reread = compare_bills(write_rows(tmp_path / "log.csv", rows), map_in_processes)
    assert [problem["line"] for problem in result["problems"]] == [7, 92, 5, 42]
    assert (result["calls"]["duplicates"], is_reread) == (1, False)


def test_table_is_read_again_if_span_is_in_two_batches(tmp_path, compare_bills):
    rows = list(generate_rows("langfuse.csv", ROW_COUNT, seed=4))
    updated_row = rows[20] | {"usageDetails": {"input": 1, "output": 1}}
    result, is_reread = compare_bills(write_rows(tmp_path / "log.csv", [*rows, updated_row]))
    assert (result["calls"]["priced"], is_reread) == (ROW_COUNT, True)


def test_table_keeps_rows_before_error_that_abandons_it(tmp_path, compare_bills, monkeypatch):
    path = write_rows(tmp_path / "log.csv", generate_rows("helicone.csv", ROW_COUNT, seed=4))
    path.write_text(path.read_text() + "x" * 2**21)
    monkeypatch.setattr(delimited, "MAX_ROW_CHARACTERS", 2**20)
    result, is_reread = compare_bills(path)
    assert (result["calls"]["priced"], result["complete"], is_reread) == (ROW_COUNT, False, True)
