"""Seeded Claude Code transcripts of any size, with their bill worked out apart from cachebill."""

import random
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime
from decimal import Decimal
from pathlib import Path

import msgspec

# Dollars per million tokens of input and of output. Reads cost 0.1x, and writes 1.25x or 2x.
_RATES = {
    "claude-opus-4-5-20251101": (5, 25),
    "claude-sonnet-4-5-20250929": (3, 15),
    "claude-haiku-4-5-20251001": (1, 5),
}
_START = datetime(2026, 9, 1, tzinfo=UTC).timestamp()
_WORDS = (
    "the",
    "of",
    "return",
    "self",
    "value",
    "import",
    "const",
    "function",
    "error",
    "path",
    "None",
    "==",
    "{",
    "}",
)


@dataclass
class ExpectedTotals:
    """What the transcripts hold."""

    calls: int = 0
    usd: Decimal = Decimal(0)
    tokens: dict[str, int] = field(default_factory=lambda: dict.fromkeys(("uncached", "read", "write", "output"), 0))


def write_transcripts(
    home: Path, megabytes: float, seed: int, one_file: bool = False, result_bytes: int = 2500
) -> ExpectedTotals:
    """Fill `home/projects`, as Claude Code does in its configuration directory: about 13 kB and 3 to 4 rows a call."""
    rng, expected, size = random.Random(seed), ExpectedTotals(), 0
    prose = _generate_text(rng)
    while size < megabytes * 1e6:
        session = _generate_uuid(rng)
        path = home / "projects" / ("all/all.jsonl" if one_file else f"project-{rng.randrange(12)}/{session}.jsonl")
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("ab") as file:
            size += file.write(
                msgspec.json.Encoder().encode_lines(_generate_session(rng, session, prose, expected, result_bytes))
            )
    return expected


def _generate_session(
    rng: random.Random, session: str, prose: str, expected: ExpectedTotals, result_bytes: int
) -> Iterator[dict]:
    def sample_text(median: float) -> str:
        start = rng.randrange(len(prose) // 2)
        return prose[start : start + int(rng.lognormvariate(0, 1.1) * median)]

    def build_row(kind: str, **fields: object) -> dict:
        nonlocal parent
        parent_uuid, parent = parent, _generate_uuid(rng)
        timestamp = datetime.fromtimestamp(time, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")
        metadata = {"cwd": "/home/dev/app", "sessionId": session, "version": "2.1.80", "gitBranch": "main"}
        return {
            "parentUuid": parent_uuid,
            "isSidechain": False,
            **metadata,
            "type": kind,
            **fields,
            "uuid": parent,
            "timestamp": timestamp,
        }

    model, long, time = rng.choice(list(_RATES)), rng.random() < 0.4, _START + rng.uniform(0, 60 * 86400)
    parent, cached, new_tokens = None, 0, rng.randint(14_000, 22_000)
    yield build_row("user", message={"role": "user", "content": sample_text(200)})
    for _ in range(rng.randint(5, 150)):
        gap = rng.uniform(320, 5000) if rng.random() < 0.03 else rng.uniform(2, 40)
        time += gap
        if cached + new_tokens > 160_000:
            yield build_row("system", subtype="compact_boundary", content="Conversation compacted")
            cached, new_tokens = 0, rng.randint(20_000, 30_000)
        read = cached if gap < (3600 if long else 300) else 0
        usage = _build_usage(
            rng.randint(1, 9), read, cached + new_tokens - read, long, rng.randint(20, 900), model, expected
        )
        tool, ids = f"toolu_{rng.getrandbits(96):024x}", f"{rng.getrandbits(96):024x}"
        blocks = [
            {"type": "thinking", "thinking": sample_text(400), "signature": "E" * 300},
            {"type": "text", "text": sample_text(150)},
        ]
        blocks = [
            *rng.sample(blocks, rng.randint(0, 2)),
            {"type": "tool_use", "id": tool, "name": "Edit", "input": {"new": sample_text(300)}},
        ]
        for block in blocks:
            last = block is blocks[-1]
            message = {"id": f"msg_{ids}", "type": "message", "role": "assistant", "model": model, "content": [block]}
            message |= {
                "stop_reason": "tool_use" if last else None,
                "usage": usage if last else usage | {"output_tokens": 8},
            }
            yield build_row("assistant", message=message, requestId=f"req_{ids}")
            time += rng.uniform(0.1, 1)
        result = sample_text(result_bytes)
        content = [{"tool_use_id": tool, "type": "tool_result", "content": result}]
        yield build_row(
            "user", message={"role": "user", "content": content}, toolUseResult={"stdout": result, "stderr": ""}
        )
        cached, new_tokens = cached + new_tokens, usage["output_tokens"] + len(result) // 4


def _build_usage(
    uncached: int, read: int, write: int, long: bool, output: int, model: str, expected: ExpectedTotals
) -> dict:
    input_rate, output_rate = _RATES[model]
    hundredths = input_rate * (100 * uncached + 10 * read + (200 if long else 125) * write) + 100 * output_rate * output
    expected.calls += 1
    expected.usd += Decimal(hundredths).scaleb(-8)
    for name, count in zip(expected.tokens, (uncached, read, write, output), strict=True):
        expected.tokens[name] += count
    return {
        "input_tokens": uncached,
        "cache_creation_input_tokens": write,
        "cache_read_input_tokens": read,
        "cache_creation": {"ephemeral_5m_input_tokens": write * (not long), "ephemeral_1h_input_tokens": write * long},
        "output_tokens": output,
        "service_tier": "standard",
    }


def _generate_text(rng: random.Random) -> str:
    """Like source code as a tool returns it: short lines, with quotes and arrows that JSON must escape or encode."""
    lines = (f"{number:>5}→{' '.join(rng.choices(_WORDS, k=rng.randint(2, 14)))}" for number in range(20_000))
    return "\n".join(f'{line} "{rng.choice(_WORDS)}"' if rng.random() < 0.2 else line for line in lines)


def _generate_uuid(rng: random.Random) -> str:
    digits = f"{rng.getrandbits(128):032x}"
    return f"{digits[:8]}-{digits[8:12]}-{digits[12:16]}-{digits[16:20]}-{digits[20:]}"


def copy_transcripts(source_directory: Path, home: Path, megabytes: float) -> int:
    """Fill `home/projects` with copies of real transcripts, each with new ids, and return the number of copies."""
    contents = {path.stem: path.read_bytes() for path in sorted(source_directory.glob("*-*-*.jsonl"))}
    copy_count = round(megabytes * 1e6 / sum(map(len, contents.values())))
    for number in range(copy_count):
        directory = home / "projects" / f"project-{number % 12}"
        directory.mkdir(parents=True, exist_ok=True)
        for session, content in contents.items():
            new_session = f"{number:08x}{session[8:]}"
            for old, new in ((session, new_session), ('"msg_', f'"msg_{number}_'), ('"req_', f'"req_{number}_')):
                content = content.replace(old.encode(), new.encode())
            (directory / f"{new_session}.jsonl").write_bytes(content)
    return copy_count
