"""`bill` and `report` on a loopback cluster, at two sizes: the peak memory of the caller and of the largest worker."""

import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import dask
from distributed import Client, LocalCluster

from benchmarks.harness import CACHEBILL, SCALE, SEED
from benchmarks.scale import write_usage

LOOPBACK = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "scheduler_kwargs": {"dashboard": False}}
_WORKER_COUNT = 3
"""One for each model of the log."""
_ROW_COUNTS = (200_000, 2_000_000)
"""BENCH_SCALE=5 gives one million and ten million."""
_MEASURED_COMMAND = (
    "import atexit, sys; from cachebill.cli import main; "
    "atexit.register(lambda: print(open('/proc/self/status').read(), file=sys.stderr)); "
    "main()"
)


def parse_peak_mb(status):
    """Return the peak memory in a Linux process's status. Unlike `ru_maxrss`, it leaves out the parent's."""
    return int(status.partition("VmHWM:")[2].split()[0]) / 1e3


def run_on_cluster(arguments, kills_worker=False):
    """Return the output, the seconds, and the peak megabytes of the caller and of the largest worker."""
    with (
        dask.config.set({"distributed.deploy.lost-worker-timeout": "1h"}),
        LocalCluster(n_workers=_WORKER_COUNT, threads_per_worker=1, memory_limit=0, **LOOPBACK) as cluster,
        Client(cluster) as client,
    ):
        start_time, process_ids = time.perf_counter(), client.run(os.getpid)
        command = [sys.executable, "-c", _MEASURED_COMMAND, *arguments, "--cluster", cluster.scheduler_address]
        caller = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
        if kills_worker:
            while not (addresses := _list_workers_with_shuffled_calls(client)):
                assert caller.poll() is None, "the command ended before a worker was killed"
                time.sleep(0.05)
            os.kill(process_ids[addresses[0]], signal.SIGKILL)
        stdout, stderr = caller.communicate()
        assert caller.returncode == 0, stderr
        seconds = time.perf_counter() - start_time
        statuses = client.run(lambda: Path("/proc/self/status").read_text()).values()
        return stdout, seconds, parse_peak_mb(stderr), max(map(parse_peak_mb, statuses))


def _list_workers_with_shuffled_calls(client):
    return [address for address, keys in client.has_what().items() if any("shuffle" in str(key) for key in keys)]


def main():
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "usage.jsonl"
        for row_count in (round(count * SCALE) for count in _ROW_COUNTS):
            read_tokens = write_usage(path, row_count, random.Random(SEED))
            for command in ("bill", "report"):
                arguments = [command, str(path), "--format", "json"]
                expected = subprocess.check_output(
                    [CACHEBILL, *arguments], text=True, env=os.environ | {"CACHEBILL_NO_INDEX": "1"}
                )
                result = json.loads(expected)
                assert (result["calls"]["priced"], result["tokens"]["read"]) == (row_count, read_tokens)
                stdout, seconds, caller_mb, worker_mb = run_on_cluster(arguments)
                assert stdout == expected
                print(
                    f"{command} on {_WORKER_COUNT} workers, {row_count:,} usage rows: {seconds:.1f} s, "
                    f"caller {caller_mb:,.0f} MB, largest worker {worker_mb:,.0f} MB, JSON equal to a local run's",
                    flush=True,
                )
            if row_count == round(_ROW_COUNTS[0] * SCALE):
                assert run_on_cluster(arguments, kills_worker=True)[0] == expected
                print("report with a worker killed: JSON equal to a local run's", flush=True)


if __name__ == "__main__":
    main()
