"""Every benchmark in turn, or those that are named: `python -m benchmarks bill price`."""

import subprocess
import sys

from benchmarks.accuracy import DATA
from benchmarks.harness import SEED

_ON_FRESH_INPUTS = (
    *("startup", "price", "count", "record", "explain", "growth", "regressions", "replay"),
    *("bill", "tables", "commands", "pages", "scale", "cluster", "readers", "agents"),
    *("proxy_savings", "proxy_regret", "proxy_speed", "proxy_soak"),
)
_ON_PUBLIC_DATA = ("accuracy", "estimator", "plans")

print(f"Seed {SEED}. BENCH_SEED repeats it, and BENCH_SCALE=0.1 shrinks the inputs.")
if not DATA.is_dir():
    print(f"Skipping {', '.join(_ON_PUBLIC_DATA)}: the public data is not in ../shared/data.")
failed = []
for name in sys.argv[1:] or (*_ON_FRESH_INPUTS, *(_ON_PUBLIC_DATA if DATA.is_dir() else ())):
    print(f"\n{name}", flush=True)
    if subprocess.run([sys.executable, "-m", f"benchmarks.{name}"]).returncode:
        failed.append(name)
sys.exit(f"Wrong results or errors in: {', '.join(failed)}" if failed else 0)
