import json
import os
from datetime import UTC, datetime
from pathlib import Path
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

from cachebill.cli import main
from cachebill.rates import catalog, schedule

os.environ["LITELLM_LOCAL_MODEL_COST_MAP"] = "True"
# Tests must not write to the user's cache directory, and many read one file twice to compare two code paths.
os.environ["CACHEBILL_NO_INDEX"] = "1"
os.environ["CACHEBILL_KEY"] = "tests"
# Undated calls take the rates in force now. A fixed date keeps their prices and notices the same on any day.
catalog.clock = schedule.clock = SimpleNamespace(time=datetime(2027, 1, 7, tzinfo=UTC).timestamp)


@pytest.fixture(scope="session")
def shared_data():
    """The directory of public recordings and traces, which is not part of this repository."""
    directory = Path(__file__).parents[2] / "shared" / "data"
    if not directory.is_dir():
        pytest.skip("the public recordings are not in ../shared/data")
    return directory


@pytest.fixture
def run():
    """Run the command line. The result has `exit_code`, `stdout` and `stderr`."""
    return lambda *args, **options: CliRunner().invoke(main, list(map(str, args)), catch_exceptions=False, **options)


@pytest.fixture
def write_log(tmp_path):
    """Write rows as JSON Lines and return the path."""

    def write_rows(rows, name="calls.jsonl"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
        return path

    return write_rows
