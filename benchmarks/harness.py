"""Running whole commands side by side: wall time, peak memory and the peers."""

import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median

import psutil

CACHEBILL = str(Path(sys.executable).with_name("cachebill"))
REPOSITORY = Path(__file__).parents[1]
RELEASE_COMMIT = "042be86"
PEERS = Path(os.environ.get("BENCH_PEERS", REPOSITORY / ".peers"))
SCALE = float(os.environ.get("BENCH_SCALE", "1"))
"""Multiplies the size of every generated input, for a quick run."""
SEED = int(os.environ.setdefault("BENCH_SEED", str(time.time_ns() % 1_000_000)))
"""Fresh on every run, so that nothing can be tuned to one input."""


@dataclass(frozen=True)
class Measurement:
    seconds: float
    peak_mb: float
    stdout: str


def install_python_peer(requirement: str, name: str = "") -> Path:
    """Return the `bin` directory of an environment that holds one peer, installed on first use."""
    home = PEERS / (name or requirement.replace("==", "-"))
    if not (home / "installed").exists():
        subprocess.run([sys.executable, "-m", "venv", home], check=True)
        subprocess.run([home / "bin" / "pip", "install", "--quiet", requirement], check=True)
        (home / "installed").touch()
    return home / "bin"


def install_release() -> str:
    """Return the command of the first release, installed from this repository's history on first use."""
    return str(install_python_peer(f"git+{REPOSITORY.as_uri()}@{RELEASE_COMMIT}", RELEASE_COMMIT) / "cachebill")


def install_npm_peer(package: str) -> Path:
    """Return the `node_modules` directory that holds one peer, installed on first use."""
    home = PEERS / package.replace("@", "-")
    if not (home / "node_modules").exists():
        subprocess.run(["npm", "install", "--silent", "--prefix", home, package], check=True)
    return home / "node_modules"


def measure_command(
    command: Sequence[object], env: Mapping[str, str] = {}, repeats: int = 3, exit_codes: Sequence[int] = (0,)
) -> Measurement:
    """Return the best time of some runs, each with an empty home directory, and the memory of one more.

    Memory is the peak over the command and all its child processes together. Sampling it takes time, so that run is
    timed only when `repeats` is 0, which suits a peer that takes minutes.
    """
    profiled = _run_command(command, env, exit_codes, sample_memory=True)
    times = [_run_command(command, env, exit_codes, sample_memory=False).seconds for _ in range(repeats)]
    return Measurement(min(times, default=profiled.seconds), profiled.peak_mb, profiled.stdout)


def measure_interleaved(
    commands: Mapping[str, Sequence[object]], env: Mapping[str, str] = {}, rounds: int = 3
) -> dict[str, Measurement]:
    """Return the median of each command's times when they alternate, so that all meet the same noise."""
    profiled = {name: _run_command(command, env, (0,), sample_memory=True) for name, command in commands.items()}
    times = [
        [_run_command(command, env, (0,), sample_memory=False).seconds for command in commands.values()]
        for _ in range(rounds)
    ]
    medians = map(median, zip(*times, strict=True))
    return {name: replace(run, seconds=seconds) for (name, run), seconds in zip(profiled.items(), medians, strict=True)}


def print_comparison(title: str, run: Measurement, peer_name: str, peer: Measurement) -> None:
    print(
        f"{title}: {run.seconds:.2f} s, {run.peak_mb:.0f} MB; {peer_name} {peer.seconds:.2f} s, {peer.peak_mb:.0f} MB; "
        f"{peer.seconds / run.seconds:.2f}x",
        flush=True,
    )


def _run_command(
    command: Sequence[object], env: Mapping[str, str], exit_codes: Sequence[int], sample_memory: bool
) -> Measurement:
    sizes, done = [0], threading.Event()
    with tempfile.TemporaryDirectory() as home:
        start_time = time.perf_counter()
        process = psutil.Popen(
            list(map(str, command)),
            env={**os.environ, "HOME": home, "XDG_CACHE_HOME": "", **env},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        if sample_memory:
            threading.Thread(target=_sample_memory, args=(process, sizes, done)).start()
        stdout, stderr = process.communicate()
        seconds = time.perf_counter() - start_time
        done.set()
    if process.returncode not in exit_codes:
        raise RuntimeError(f"{command[0]} exited with {process.returncode}: {stderr[-2000:]}")
    return Measurement(seconds, max(sizes) / 1e6, stdout)


def _sample_memory(process: psutil.Process, sizes: list[int], done: threading.Event) -> None:
    while not done.wait(0.02):
        with suppress(psutil.Error):
            # Where the system can tell, a page that forked workers share is counted once.
            memory = [member.memory_full_info() for member in (process, *process.children(recursive=True))]
            sizes.append(sum(getattr(info, "pss", info.rss) for info in memory))
