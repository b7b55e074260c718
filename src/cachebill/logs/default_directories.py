"""Where coding agents keep their logs, and which of the files there are not logs."""

import glob
import os
import re
from collections.abc import Iterator

lazy import platformdirs

from cachebill.core.problems import CachebillError

_AUXILIARY_PATTERNS = (
    # Claude Code
    r"/tool-results/|\.meta\.json$|/sessions-index\.json$|/projects/[^/]+/(memory/|[^/]+/workflows/)",
    # OpenCode and Kilo
    r"/storage/(part|session|session_diff|project|todo)/|\.(db|sqlite)-(wal|shm|journal)$",
    # OpenClaw
    r"\.(checkpoint|trajectory)[.-][^/]*$|/sessions/sessions\.json[^/]*$|\.jsonl\.lock$",
    # Gemini CLI and Qwen Code
    r"/\.project_root$|/chats/[^/]+\.(title|attribution|cwd|prompt-time|recency|runtime)\.json$",
    # Copilot CLI
    r"/session-state/[^/]+/(?!events\.jsonl)",
    # Cline's manifest, compaction state and hook log
    r"/sessions/(?P<session>[^/]+)/((?P=session)(\.compaction)?\.json|hooks\.jsonl)$",
)
_AUXILIARY_FILE = re.compile("|".join(_AUXILIARY_PATTERNS))


def find_default_directories() -> list[str]:
    """Return the log directories and databases of every supported coding agent on this machine, and the history."""
    paths = [
        path
        for root, patterns in _iter_locations()
        for pattern in patterns
        for path in sorted(glob.glob(os.path.join(glob.escape(os.path.expanduser(root)), pattern).rstrip("/" + os.sep)))
    ]
    if os.path.isfile(history_path := get_history_path()):
        paths.append(history_path)
    if not paths:
        roots = ", ".join(dict.fromkeys(root for root, _ in _iter_locations()))
        raise CachebillError(
            f"no logs were named, and no coding agent has any in {roots}. "
            "Name a file or directory, or try `cachebill report --demo`."
        )
    return list(dict.fromkeys(paths))


def get_history_path() -> str:
    """Return the file to which `cachebill export --append` writes by default."""
    return os.path.join(platformdirs.user_data_dir("cachebill", appauthor=False), "history.parquet")


def _iter_locations() -> Iterator[tuple[str, tuple[str, ...]]]:
    """Yield each agent's root directory, as its environment variables set it, with glob patterns for the logs in it."""
    config_home = _get_variable("XDG_CONFIG_HOME", "~/.config")
    data_home = _get_variable("XDG_DATA_HOME", "~/.local/share")
    for root in _get_variable("CLAUDE_CONFIG_DIR", f"~/.claude,{config_home}/claude").split(","):
        yield root, ("projects",)
    yield _get_variable("CODEX_HOME", "~/.codex"), ("sessions", "archived_sessions")
    for name in ("opencode", "kilo"):
        yield f"{data_home}/{name}", (f"{name}*.db", "storage/message")
        if database := os.environ.get(f"{name.upper()}_DB"):
            yield os.path.join(data_home, name, database), ("",)
    yield _get_variable("PI_CODING_AGENT_DIR", "~/.pi/agent"), ("sessions",)
    if session_directory := os.environ.get("PI_CODING_AGENT_SESSION_DIR"):
        yield session_directory, ("",)
    openclaw_root = _get_variable("OPENCLAW_STATE_DIR", f"{_get_variable('OPENCLAW_HOME', '~')}/.openclaw")
    yield openclaw_root, ("agents/*/sessions", "agents/*/agent/openclaw-agent.sqlite")
    yield f"{_get_variable('GEMINI_CLI_HOME', '~')}/.gemini", ("tmp/*/chats",)
    qwen_root = _get_variable("QWEN_HOME", "~/.qwen")
    yield _get_variable("QWEN_RUNTIME_DIR", qwen_root), ("projects/*/chats",)
    yield qwen_root, ("usage_record.jsonl",)
    yield _get_variable("COPILOT_HOME", "~/.copilot"), ("session-store.db", "session-state")
    cline_data = _get_variable("CLINE_DATA_DIR", f"{_get_variable('CLINE_DIR', '~/.cline')}/data")
    yield _get_variable("CLINE_SESSION_DATA_DIR", f"{cline_data}/sessions"), ("",)


def _get_variable(name: str, default: str) -> str:
    return os.environ.get(name) or default


def is_auxiliary_file(path: str) -> bool:
    """Return whether `path` is a file that an agent keeps beside its logs and that holds no billed call.

    A directory walk omits such a file without reporting a gap.
    """
    return bool(_AUXILIARY_FILE.search(path.replace(os.sep, "/")))


def find_companion_logs(path: str) -> list[str]:
    """Return the paths that hold further calls of the session whose log is the file `path`.

    Claude Code logs sub-agents and compaction in `SESSION/subagents/`, and Qwen Code in `SESSION.telemetry.json`.
    """
    stem, extension = os.path.splitext(path)
    candidates = (os.path.join(stem, "subagents"), f"{stem}.telemetry.json") if extension == ".jsonl" else ()
    return list(filter(os.path.exists, candidates))
