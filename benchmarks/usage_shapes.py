"""Generators of usage-only traffic: an ordinary month, and shapes on which some stage could take quadratic time."""

import heapq
from functools import partial
from typing import NamedTuple

START_TIME = 1_796_000_000
_MODELS = {"claude-sonnet-5": 9000, "claude-opus-5": 14_000, "claude-haiku-5-5": 5000}
"""With the size of the static prefix that each one's conversations share."""
_MODEL = "claude-sonnet-5"
_TURNS_PER_CONVERSATION = 12
_DAY_SECONDS = 86_400


class UsageRow(NamedTuple):
    timestamp: float | None
    model: str
    session: str
    input_tokens: int
    cache_read_input_tokens: int
    cache_creation_input_tokens: int
    output_tokens: int
    account: str = ""
    team: str = ""


def generate_conversations(row_count, rng, seconds=30 * _DAY_SECONDS):
    """Yield conversations on three models that start over `seconds`. One gap in eight exceeds the TTL."""
    next_turns, start_time = [], START_TIME
    for index in range(row_count):
        if next_turns and next_turns[0][0] < start_time:
            time, session, model, cached, is_live = heapq.heappop(next_turns)
        else:
            time, session, model = start_time, f"s{index}", rng.choice(list(_MODELS))
            cached, is_live = _MODELS[model], True
            start_time += rng.expovariate(row_count / _TURNS_PER_CONVERSATION / seconds)
        read, tokens = cached if is_live else _MODELS[model], cached + rng.randint(400, 3000)
        yield UsageRow(round(time, 3), model, session, 3, read, tokens - read, rng.randint(50, 400))
        if rng.random() > 1 / _TURNS_PER_CONVERSATION and tokens < 90_000:
            gap_seconds = rng.uniform(310, 1500) if rng.random() < 1 / 8 else rng.uniform(3, 200)
            heapq.heappush(next_turns, (time + gap_seconds, session, model, tokens, gap_seconds < 300))


def generate_variant(row_count, rng, seconds=30 * _DAY_SECONDS, **fields):
    """Yield `generate_conversations` with `fields` replaced. A string is formatted with the row's index."""
    for index, row in enumerate(generate_conversations(row_count, rng, seconds)):
        yield row._replace(
            **{name: value.format(index) if isinstance(value, str) else value for name, value in fields.items()}
        )


def generate_equal_writes(row_count, rng, session="", gap_seconds=0.001):
    """Yield equal cold writes, and then as many reads of them."""
    for index in range(row_count):
        read, write = (0, 10_000) if 2 * index < row_count else (10_000, rng.randint(0, 50))
        yield UsageRow(START_TIME + gap_seconds * index, _MODEL, session.format(index), 3, read, write, 20)


def generate_cold_writes(row_count, rng):
    """Yield writes of random sizes that each follow an idle time, and then reads of random parts of them."""
    for index in range(row_count):
        tokens = rng.randint(2000, 90_000)
        read = 0 if 2 * index < row_count else rng.randint(1024, tokens)
        yield UsageRow(START_TIME + 301 * min(index, row_count // 2) + index, _MODEL, "", 3, read, tokens - read, 20)


def generate_long_conversation(row_count, rng):
    """Yield one conversation that grows on every turn, and in which one turn in eight reads a little of its start."""
    time, tokens = START_TIME, 5000
    for index in range(row_count):
        is_expired = rng.random() < 1 / 8
        read = 0 if not index else min(tokens, 5100) if is_expired else tokens
        time, tokens = time + (400 if is_expired else 10), tokens + 1
        yield UsageRow(time, _MODEL, "s", 3, read, tokens - read, 20)


def generate_single_calls(row_count, rng):
    """Yield calls that each have their own session, and read a static prefix."""
    for index in range(row_count):
        model, time = rng.choice(list(_MODELS)), round(START_TIME + 30 * _DAY_SECONDS * index / row_count, 3)
        yield UsageRow(time, model, f"s{index}", rng.randint(20, 900), _MODELS[model], 0, rng.randint(50, 400))


def generate_single_misses(row_count, rng, interval=1):
    """Yield `generate_single_calls` on one model, of which one in `interval` writes a prompt that nothing reads."""
    for index, row in enumerate(generate_single_calls(row_count, rng)):
        read, write = (_MODELS[_MODEL], 0) if index % interval else (0, _MODELS[_MODEL] + rng.randint(1, 500))
        yield row._replace(model=_MODEL, cache_read_input_tokens=read, cache_creation_input_tokens=write)


SHAPES = {
    "conversations": generate_conversations,
    "no session ids": partial(generate_variant, session=""),
    "no session ids, all conversations at once": partial(generate_variant, seconds=600, session=""),
    "a new session on each row": generate_single_calls,
    "one session id on all rows": partial(generate_variant, session="s"),
    "one long conversation": generate_long_conversation,
    "equal timestamps": partial(generate_variant, timestamp=START_TIME),
    "undated, no session ids": partial(generate_variant, timestamp=None, session=""),
    "a new account on each row": partial(generate_variant, account="a{}"),
    "a new tag on each row": partial(generate_variant, team="t{}"),
    "ten years": partial(generate_variant, seconds=3650 * _DAY_SECONDS),
    "equal cold writes, then reads": generate_equal_writes,
    "the same, a session for each row": partial(generate_equal_writes, session="s{}"),
    "the same, minutes apart": partial(generate_equal_writes, gap_seconds=301),
    "cold writes of all sizes, then reads": generate_cold_writes,
}
