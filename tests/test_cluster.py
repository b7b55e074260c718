"""`--cluster` against a real scheduler and two worker processes on loopback."""

import gc
import json
import os
import random
import signal
import time
from functools import partial

import dask
import pytest
from distributed import Client, LocalCluster, WorkerPlugin

import cachebill
from benchmarks.cluster import LOOPBACK
from cachebill.api.dataset import open_dataset
from cachebill.api.partition import partition_by_model
from cachebill.core import cluster
from cachebill.core.calls import CallTable
from cachebill.core.partitions import Partitions
from cachebill.logs import reading, split_planning
from tests import fault_injection, gateway_logs
from tests.test_partitions import generate_rows

STARTUP_TIMEOUT_SECONDS = 120
COMMANDS = ["bill --by day", "report --by model", "explain", "simulate --calls", "optimize", "check --max-waste 900"]


class KillOnce(WorkerPlugin):
    """Counts task starts in the file `counter_path`, and kills the worker that starts task number `task_number`."""

    def __init__(self, counter_path, task_number):
        self.counter_path, self.task_number = counter_path, task_number

    def transition(self, key, start, finish, **details):
        if finish == "executing":
            with open(self.counter_path, "ab", buffering=0) as file:
                file.write(b".")
                if file.tell() == self.task_number:
                    os.kill(os.getpid(), signal.SIGKILL)


def count_stored_values(client):
    return len(set().union(*client.has_what().values()))


def refuse_table(table, state):
    pytest.fail("a table of calls was unpickled in the caller")


@pytest.fixture(scope="module")
def local_cluster():
    with (
        # By default, LocalCluster permanently removes a worker that is absent 15 seconds after any earlier kill.
        dask.config.set({"distributed.deploy.lost-worker-timeout": "1h"}),
        LocalCluster(n_workers=2, threads_per_worker=1, memory_limit=0, **LOOPBACK) as running_cluster,
    ):
        yield running_cluster


@pytest.fixture
def client(local_cluster):
    """A client of a cluster that has both of its workers and no plugin from an earlier test."""
    with Client(local_cluster, timeout=STARTUP_TIMEOUT_SECONDS) as connected_client:
        connected_client.wait_for_workers(2, timeout=STARTUP_TIMEOUT_SECONDS)
        yield connected_client
        connected_client.wait_for_workers(2, timeout=STARTUP_TIMEOUT_SECONDS)
        if "kill" in local_cluster.scheduler.worker_plugins:
            connected_client.unregister_worker_plugin("kill")


@pytest.fixture
def logs(write_log, tmp_path, monkeypatch):
    """Usage rows, repeated rows and a bad line, in several splits, by a relative path."""
    rows = generate_rows(random.Random(0))[:400]
    write_log([*rows[::2], "not a call"], "logs/a.jsonl")
    write_log(rows[1::2] + rows[:6], "logs/b.jsonl")
    monkeypatch.setattr(reading, "create_splits", partial(split_planning.create_splits, split_bytes=30_000))
    monkeypatch.chdir(tmp_path)
    return "logs"


@pytest.fixture
def run_on_cluster(client, logs, run):
    """A function that runs a command on the cluster and returns its JSON."""

    def run_command(command):
        result = run(*command.split(), logs, "--format", "json", "--cluster", client.scheduler.address)
        assert result.stdout, result.stderr
        return result.stdout

    return run_command


@pytest.mark.parametrize("command", [*COMMANDS, "compare --split 2026-12-02"])
def test_cluster_json_equals_local_json_with_no_table_sent_to_caller(command, run_on_cluster, logs, run, monkeypatch):
    expected = run(*command.split(), logs, "--format", "json").stdout
    monkeypatch.setattr(CallTable, "__setstate__", refuse_table, raising=False)
    assert run_on_cluster(command) == expected


def test_cluster_page_equals_local_page_with_no_table_sent_to_caller(run_on_cluster, logs, run, tmp_path, monkeypatch):
    run("report", logs, "--html", "local.html")
    monkeypatch.setattr(CallTable, "__setstate__", refuse_table, raising=False)
    run_on_cluster("report --html cluster.html")
    assert (tmp_path / "cluster.html").read_text() == (tmp_path / "local.html").read_text()


def test_cluster_json_equals_local_json_with_bodies(run_on_cluster, logs, run, write_log):
    rows = fault_injection.add_usage(fault_injection.generate_traffic(3, ["clock", "account"])[0])
    write_log(rows, "logs/bodies.jsonl")
    assert run_on_cluster("report") == run("report", logs, "--format", "json").stdout


@pytest.mark.parametrize("is_valid", [True, False])
@pytest.mark.parametrize("name", ["litellm-spend.json", "langfuse.jsonl"])
def test_cluster_json_equals_local_json_for_document_in_ranges(run_on_cluster, logs, run, tmp_path, name, is_valid):
    records = list(gateway_logs.generate_rows(name, 200, seed=1))
    records[150] |= {"prompt_tokens": -1, "usageDetails": {"input": -1}}
    content = json.dumps({"data": [*records, records[0] | {"id": "last", "note": "marker"}]}).encode()
    (tmp_path / logs / "page.json").write_bytes(content if is_valid else content.replace(b"marker", b"\xff"))
    expected = run("bill", logs, "--format", "json").stdout
    assert "item 151: " in expected
    assert run_on_cluster("bill") == expected


def test_cluster_json_equals_local_json_when_worker_is_killed(client, run_on_cluster, logs, run, tmp_path):
    """The kills fall in reading, in the shuffles, in the analysis and in the last sums."""
    expected = run("report", logs, "--format", "json").stdout
    client.register_plugin(KillOnce(tmp_path / "all", 0), name="kill")
    run_on_cluster("report")
    task_count = (tmp_path / "all").stat().st_size
    for task_number in (3, task_count // 3, 2 * task_count // 3, task_count - 1):
        client.wait_for_workers(2, timeout=STARTUP_TIMEOUT_SECONDS)
        workers = set(client.nthreads())
        client.register_plugin(KillOnce(tmp_path / str(task_number), task_number), name="kill")
        assert run_on_cluster("report") == expected
        assert workers - set(client.nthreads())


def test_cluster_releases_earlier_stages_without_cycle_collection(client, logs, monkeypatch, request):
    """The command line rarely collects cycles. The short interval makes every wait for a task time out."""
    monkeypatch.setattr(cluster, "_POLL_INTERVAL_SECONDS", 0.001)
    request.addfinalizer(gc.enable)
    gc.disable()
    with open_dataset(logs, partition_by_model, cluster=client.scheduler.address) as dataset:
        assert dataset.overview.call_count == 400
        deadline = time.monotonic() + 10
        while count_stored_values(client) > len(dataset.partitions) and time.monotonic() < deadline:
            time.sleep(0.05)
        assert count_stored_values(client) == len(dataset.partitions)


def test_cluster_raises_error_of_worker(client, logs, run):
    result = run("bill", logs, "--by", "zone", "--cluster", client.scheduler.address)
    assert (result.exit_code, result.stderr) == (2, run("bill", logs, "--by", "zone").stderr)


def test_cluster_error_names_invalid_address(logs, run):
    result = run("bill", logs, "--cluster", "nonsense://127.0.0.1:1")
    assert result.exit_code == 2
    assert "the Dask cluster at nonsense://127.0.0.1:1 cannot be used" in result.stderr


def test_cluster_error_reports_stopped_scheduler(logs, monkeypatch):
    monkeypatch.setattr(cluster, "_CONNECT_TIMEOUT_SECONDS", 5)
    with (
        LocalCluster(n_workers=1, threads_per_worker=1, **LOOPBACK) as workers,
        pytest.raises(cachebill.CachebillError, match="stopped before the work was done"),
    ):
        cachebill.bill(logs, cluster=workers.scheduler_address, progress=lambda *_: workers.close())


def test_cluster_without_workers_raises_instead_of_hanging(monkeypatch):
    with (
        LocalCluster(n_workers=1, threads_per_worker=1, **LOOPBACK) as local_cluster,
        cluster.connect_scheduler(local_cluster.scheduler_address) as scheduler,
    ):
        values = Partitions([-20], scheduler)
        assert values.collect(abs) == [20]
        monkeypatch.setattr(cluster, "_WORKER_TIMEOUT_SECONDS", 1)
        local_cluster.scale(0)
        local_cluster.sync(local_cluster._correct_state)
        with pytest.raises(cachebill.CachebillError, match="0/1 workers"):
            values.collect(abs)
