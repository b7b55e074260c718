#!/usr/bin/env bash
# Installs the committed project from a wheel and from a git URL, and runs it outside the checkout.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
export PIP_QUIET=1 PIP_DISABLE_PIP_VERSION_CHECK=1

run_from() {
    "${PYTHON:-python3}" -m venv --clear env
    env/bin/pip install "$1"
    env/bin/cachebill report --demo --html report.html >report.txt
    grep -q "Caching saved" report.txt report.html
    echo "Hello, world" | env/bin/cachebill count --model gpt-5.6-terra >/dev/null
    echo "Runs when installed from ${1##*/}"
}

run_from "git+file://$root"
env/bin/pip wheel --no-deps --wheel-dir wheels "$root"
run_from wheels/*.whl
