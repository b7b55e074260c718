"""Seeded logs without request bodies that have forks, retries, bursts, expiries and both TTLs; and policies."""

from random import Random

from cachebill.rates.cache_models import TtlIndex
from cachebill.replay.policies import Anchor, Breakpoint, KeepAlive, PingTarget, Policy
from tests.replay.builders import build_usage_row

_GAP_SECONDS = (0.5, 20, 20, 120, 285, 300, 400, 570, 900, 3000, 3600, 5000, 50_000)


def generate_usage_rows(seed, models=("claude-sonnet-5", "claude-haiku-5-5")):
    """Return the rows of 40 conversations and some bursts, in time order."""
    random, rows = Random(seed), []
    for number in range(40):
        model, prefix, seconds = random.choice(models), random.choice([700, 5000, 9000]), random.randrange(40_000)
        session, is_long = random.choice([None, f"s{number}", f"s{number}"]), random.random() < 0.3
        sizes, is_live = [prefix], random.random() < 0.7
        for _ in range(random.choice([1, 3, 10, 30])):
            if len(sizes) > 2 and random.random() < 0.2:
                sizes.pop()
            read = sizes[-1] if is_live else random.choice([0, prefix])
            sizes.append(sizes[-1] + random.choice([0, random.randint(50, 400), random.randint(400, 9000)]))
            counts = (0, 0, sizes[-1]) if random.random() < 0.05 else (read, sizes[-1] - read, 3)
            writes_long = is_long and random.random() < 0.8
            rows.append(build_usage_row(seconds, *counts, random.randint(1, 300), session, writes_long, model))
            gap_seconds = random.choice(_GAP_SECONDS)
            seconds, is_live = seconds + gap_seconds, gap_seconds <= (3600 if is_long else 300)
    for _ in range(6):
        seconds, tokens = random.randrange(40_000), random.choice([5000, 7777])
        rows += (build_usage_row(seconds + index / 4, 0, tokens, 20, model=models[0]) for index in range(4))
    return sorted(rows, key=lambda row: row["timestamp"])


def generate_trace_rows(seed):
    """Return a Mooncake trace whose deepest prompts lie below more branches than a request refreshes."""
    random, rows, prompts, milliseconds = Random(seed), [], [[0]], 0
    for number in range(1, 300):
        base = random.choice(prompts if random.random() < 0.1 else sorted(prompts, key=len)[-2:])
        blocks = base[: len(base) - random.choice([0, 0, 1, 2])] or [0]
        blocks += [1000 * number + index for index in range(random.choice([0, 1, 3]))]
        prompts.append(blocks)
        milliseconds += int(1000 * random.choice(_GAP_SECONDS))
        rows.append(
            {"timestamp": milliseconds, "input_length": 512 * len(blocks) - 7, "output_length": 9, "hash_ids": blocks}
        )
    return rows


def choose_policy(random, allows_adaptive_ttl):
    short, long = TtlIndex
    positions = random.choice([(), (5000,), (Anchor.LAST,), (5000, Anchor.LAST), (700, 9000, Anchor.LAST)])
    long_count = random.randint(0, len(positions))
    layout = tuple(Breakpoint(position, long if i < long_count else short) for i, position in enumerate(positions))
    keep_alive = KeepAlive(random.choice(list(PingTarget)), random.choice([285, 3420]), random.randint(1, 4))
    return Policy(
        **random.choice([{}, {"ttl_index": short}, {"ttl_index": long}, {"breakpoints": layout}] * 2),
        long_ttl_max_growth=random.choice([0.0, 0.1, 0.5]) * allows_adaptive_ttl,
        keep_alive=random.choice([None, keep_alive]),
        prewarm=random.random() < 0.3,
        trim_to_tokens=random.choice([0, 0, 9500]),
    )
