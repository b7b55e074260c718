"""The online optimizer, in process, billed by the independent provider. Each request carries its own time."""

import asyncio
import json
import random
import subprocess
import sys
from itertools import count

import pytest
from msgspec.structs import replace

import cachebill
from cachebill.capture.exchange import Exchange
from cachebill.capture.writer import Destination, RecordingWriter
from cachebill.core.call import Labels
from cachebill.core.keys import load_key
from cachebill.core.problems import CachebillError
from cachebill.optimizer.plan import load_plan
from cachebill.proxy import cache_keys, gate, parsing
from cachebill.proxy import optimizer as optimizer_module
from cachebill.proxy.lru import LruCache
from cachebill.proxy.optimizer import OnlineOptimizer
from cachebill.proxy.parsing import WindowPool
from cachebill.proxy.plans import list_plan_warnings
from cachebill.proxy.request import ClientRequest
from cachebill.rates.catalog import load_catalog
from tests.clients.provider import CLAUDE, GPT, MARKER_KEYS, START_TIME, Provider, parse_claude_prompt
from tests.clients.traffic import generate_text
from tests.proxy.workloads import Workload, add_fixed_markers

URLS = {
    "anthropic": "https://api.anthropic.com/v1/messages",
    "chat": "https://api.openai.com/v1/chat/completions",
    "responses": "https://api.openai.com/v1/responses",
}
SYSTEM = generate_text("system", 2000)
MARKER = {"cache_control": {"type": "ephemeral"}}
PING_SCHEDULE = {"every_seconds": 285, "at_most": 2}
QUESTION_NUMBERS = count()


@pytest.fixture(scope="module")
def provider():
    with Provider() as server:
        yield server
        server.shutdown()


def create_optimizer(**options):
    return OnlineOptimizer(WindowPool(load_catalog()), **{"is_losing": lambda prefix_key: False} | options)


def build_body(**fields):
    messages = [{"role": "user", "content": f"Question {next(QUESTION_NUMBERS)}"}]
    return {"model": CLAUDE, "max_tokens": 100, "system": SYSTEM, "messages": messages} | fields


def build_openai_body(**fields):
    return {"model": GPT, "input": [{"role": "developer", "content": SYSTEM}, *build_body()["messages"]]} | fields


def build_request(body, seconds=0, api="anthropic", account="first", client=""):
    encoded = body if isinstance(body, bytes) else json.dumps(body).encode()
    return ClientRequest(account, URLS[api], encoded, Labels(client=client), START_TIME + seconds)


def build_exchange(request, response, status=200):
    return Exchange(request.url, request.body, json.dumps(response), status, request.time, 1.0, request.labels)


def rewrite_body(optimizer, body, seconds=0, **options):
    rewrite = optimizer.rewrite(build_request(body, seconds, **options))
    optimizer.release_writer(rewrite)
    return json.loads(rewrite.body)


def rewrite_cache_keys(optimizer, client_keys):
    bodies = [rewrite_body(optimizer, build_openai_body(prompt_cache_key=key), api="responses") for key in client_keys]
    return "".join(body["prompt_cache_key"] for body in bodies)


def get_ttls(body):
    """Return the TTL of each block of a Claude request, or None where it has no breakpoint."""
    return [block.ttl for block in parse_claude_prompt(body, "anthropic")]


def compute_bill(provider, batches, transform_body):
    provider.reset_state()
    for seconds, bodies in batches:
        for body in bodies:
            provider.now = START_TIME + seconds
            provider.answer_request("/v1/messages", "", transform_body(body, seconds))
    return provider.total_usd


def normalize_content(value):
    """Return `value` without cache settings, and with each list of one text block replaced by its text."""
    if isinstance(value, dict):
        ignored_keys = (*MARKER_KEYS, "prompt_cache_options")
        return {
            key: item if key in ("input_schema", "parameters", "arguments") else normalize_content(item)
            for key, item in value.items()
            if key not in ignored_keys
        }
    if not isinstance(value, list):
        return value
    items = list(map(normalize_content, value))
    is_text_block = len(items) == 1 and isinstance(items[0], dict) and items[0].keys() == {"type", "text"}
    return items[0]["text"] if is_text_block else items


def generate_turn(rng, api, call_id):
    """Return an assistant turn and the input that follows it."""
    text = rng.choice(['"\\\né😀', " ", "cache_control"]) + generate_text(rng.random(), rng.choice([3, 80]))
    arguments = dict(rng.sample([("city", "Oslo"), ("days", 1.5)], 2))
    if rng.random() < 0.5:
        part_type = "input_text" if api == "responses" else "text"
        parts = [{"type": part_type, "text": f"{text} {index}"} for index in range(rng.choice([1, 2, 25]))]
        parts += [{"type": part_type, "text": ""}] * (rng.random() < 0.2)
        return [{"role": "assistant", "content": text}, {"role": "user", "content": rng.choice([text, parts])}]
    if api == "responses":
        call = {"type": "function_call", "call_id": call_id, "name": "tool_0", "arguments": json.dumps(arguments)}
        return [call, {"type": "function_call_output", "call_id": call_id, "output": text}]
    if api == "chat":
        call = {"id": call_id, "type": "function", "function": {"name": "tool_0", "arguments": json.dumps(arguments)}}
        return [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "tool_call_id": call_id, "content": text}]
    thinking = {"type": "thinking", "thinking": text, "signature": "c2ln"}
    call = {"type": "tool_use", "id": call_id, "name": "tool_0", "input": arguments}
    result = {"type": "tool_result", "tool_use_id": call_id, "content": text}
    return [{"role": "assistant", "content": [thinking, call]}, {"role": "user", "content": [result]}]


def generate_random_requests(rng, api):
    """Yield times and legal bodies: branching conversations with shuffled tools and keys, and the client's markers."""
    histories, seconds = [[{"role": "user", "content": generate_text(rng.random(), 50)}]], 0
    gaps = rng.choice([[1, 20], [1, 500, 2500], [1, 5000, 50_000]])
    marker_count, has_top_level_marker = rng.choice([(0, False), (0, True), (2, False), (3, True), (4, False)])
    for number in range(20):
        seconds += rng.choice(gaps)
        history = rng.choice(histories[-3:]) + generate_turn(rng, api, f"call_{number}")
        histories.append(history)
        properties = [(name, {"type": "string"}) for name in ("city", "days", "cache_control")]
        schemas = [{"type": "object", "properties": dict(rng.sample(properties, 3))} for _ in range(4)]
        schema_key = "input_schema" if api == "anthropic" else "parameters"
        tools = [{"name": f"tool_{index}", schema_key: schema} for index, schema in enumerate(schemas)]
        rng.shuffle(tools)
        if api == "anthropic":
            for tool, ttl in zip(tools, sorted(rng.choices(["1h", "5m"], k=marker_count)), strict=False):
                tool["cache_control"] = {"type": "ephemeral", "ttl": ttl}
            yield seconds, build_body(tools=tools, messages=history, **(MARKER if has_top_level_marker else {}))
        else:
            tools = [{"type": "function"} | ({"function": tool} if api == "chat" else tool) for tool in tools]
            history = [{"role": "developer", "content": SYSTEM}, *history]
            yield seconds, {"model": GPT, "tools": tools, "messages" if api == "chat" else "input": history}


@pytest.mark.parametrize("api", URLS)
def test_rewrite_keeps_text_and_legal_breakpoints_on_random_requests(provider, api):
    changed_count = 0
    for seed in range(8):
        optimizer = create_optimizer()
        for seconds, body in generate_random_requests(random.Random(seed), api):
            sent = rewrite_body(optimizer, body, seconds, api=api)
            changed_count += json.dumps(sent) != json.dumps(body)
            provider.answer_request(URLS[api], "", sent)  # It raises on a set of breakpoints that the API refuses.
            for message in sent.get("messages") or sent["input"]:
                for part in message["content"] if isinstance(message.get("content"), list) else ():
                    if part["type"] == "thinking" or part.get("text") == "":
                        assert part.keys().isdisjoint(MARKER_KEYS), seed
            actual, expected = normalize_content(sent), normalize_content(body)
            for request in (actual, expected):
                request["tools"].sort(key=lambda tool: tool.get("function", tool)["name"])
            assert actual == expected, seed
    assert changed_count > 130


@pytest.mark.parametrize(
    ("workload", "max_ratio"),
    [
        pytest.param(Workload(20, 4, (60, 90), (1, 2)), 1.01, id="concurrent-conversations"),
        pytest.param(Workload(80, 1, (0, 0), (10, 20)), 0.97, id="single-questions"),
        pytest.param(Workload(40, 1, (0, 0), (400, 3000)), 0.35, id="gaps-within-long-ttl"),
        pytest.param(Workload(40, 1, (0, 0), (10, 9000)), 1.01, id="irregular-gaps"),
        # The premium of about 8 writes equals two misses: (8 * 1.25 + 32) / (40 * 1.25) = 0.84.
        pytest.param(Workload(40, 1, (0, 0), (5000, 9000), has_markers=True), 0.85, id="unread-client-markers"),
    ],
)
def test_rewrite_costs_no_more_than_as_sent_or_fixed_markers(provider, workload, max_ratio):
    batches, optimizer = workload.generate_batches("anthropic", seed=1), create_optimizer()
    as_sent = compute_bill(provider, batches, lambda body, seconds: body)
    fixed = compute_bill(provider, batches, lambda body, seconds: add_fixed_markers(body))
    optimized = compute_bill(provider, batches, lambda body, seconds: rewrite_body(optimizer, body, seconds))
    assert optimized <= max_ratio * min(as_sent, fixed)


def test_rewrite_caches_only_follow_ups_when_most_calls_have_none():
    optimizer, seconds, marked = create_optimizer(), 0, []
    for turn_count in [1] * 20 + [5] + [1] * 10 + [5]:
        seconds, messages, marked = seconds + 10_000, [], []
        for _ in range(turn_count):
            seconds, messages = seconds + 30, messages + build_body()["messages"]
            marked.append(any(get_ttls(rewrite_body(optimizer, build_body(messages=messages), seconds))))
            messages.append({"role": "assistant", "content": "Done."})
    assert marked == [False, True, True, True, True]


def test_rewrite_does_not_write_expired_history_with_long_ttl_for_small_saving():
    optimizer, messages, seconds, last_ttls = create_optimizer(), [], 0, []
    for turn, gap_seconds in enumerate([20] * 20 + [900, 20]):
        seconds += gap_seconds
        messages += [{"role": "user", "content": generate_text(turn, 600)}]
        last_ttls.append(get_ttls(rewrite_body(optimizer, build_body(messages=messages), seconds))[-1])
        messages += [{"role": "assistant", "content": "Done."}]
    assert last_ttls == ["5m"] * 21 + ["1h"]


def test_rewrite_returns_same_bytes_for_healthy_concurrent_conversations():
    optimizer, workload = create_optimizer(), Workload(20, 4, (60, 90), (1, 2), has_markers=True)
    for seconds, (body,) in workload.generate_batches("anthropic", seed=2):
        request = build_request(body, seconds)
        assert optimizer.rewrite(request).body is request.body


def test_rewrite_ignores_attribution_block_of_claude_code():
    optimizer, messages = create_optimizer(), []
    for turn in range(80):
        system = [
            {"type": "text", "text": f"x-anthropic-billing-header: cch={turn};"},
            {"type": "text", "text": SYSTEM},
        ]
        messages += [{"role": "assistant", "content": "Done."}, {"role": "user", "content": f"Step {turn}"}]
        request = build_request(build_body(system=system, messages=messages[1:], **MARKER), turn * 20)
        assert optimizer.rewrite(request).body is request.body


def test_rewrite_marks_stable_block_before_volatile_system_block():
    optimizer = create_optimizer()
    for number in range(12):
        system = [{"type": "text", "text": text} for text in (SYSTEM, generate_text(number, 500))]
        sent = rewrite_body(optimizer, build_body(system=system), number * 100)
    assert get_ttls(sent) == ["5m", None, None]


def test_rewrite_stops_marking_when_no_prompt_repeats():
    optimizer = create_optimizer()
    bodies = [rewrite_body(optimizer, build_body(system=f"{number} {SYSTEM}"), number) for number in range(10)]
    assert [any(get_ttls(body)) for body in bodies] == [True] * 3 + [False] * 7


def test_rewrite_keeps_markers_when_provider_reads_unseen_entries():
    optimizer = create_optimizer()
    response = {"type": "message", "usage": {"input_tokens": 5, "cache_read_input_tokens": 4000, "output_tokens": 1}}
    for number in range(5):
        request = build_request(add_fixed_markers(build_body()), number * 10_000)
        rewrite = optimizer.rewrite(request)
        optimizer.observe(request, rewrite, build_exchange(request, response))
        assert rewrite.body is request.body


def test_rewrite_shares_no_state_between_accounts():
    optimizer, tools = create_optimizer(), [{"name": name, "input_schema": {}} for name in "ab"]
    rewrite_body(optimizer, build_body(tools=tools))
    other = rewrite_body(optimizer, build_body(tools=tools[::-1]), 1000, account="second")
    same = rewrite_body(optimizer, build_body(tools=tools[::-1]), 1000)
    assert ([tool["name"] for tool in other["tools"]], get_ttls(other)[2]) == (["b", "a"], "5m")
    assert ([tool["name"] for tool in same["tools"]], get_ttls(same)[2]) == (["a", "b"], "1h")


def test_rewrite_restores_tool_and_key_order_with_marker_on_last_tool():
    optimizer, schema = create_optimizer(), {"properties": {"reason": {}, "answer": {}}}
    reordered_schema = {"properties": {"answer": {}, "reason": {}}}
    first = [{"name": "z", "description": SYSTEM, "input_schema": schema}, {"name": "a", "input_schema": {}}]
    second = [first[1], first[0] | {"input_schema": reordered_schema} | MARKER]
    expected = [first[0], first[1] | MARKER]
    rewrite_body(optimizer, build_body(tools=expected, system="Be brief."))
    assert json.dumps(rewrite_body(optimizer, build_body(tools=second, system="Be brief."))["tools"]) == json.dumps(
        expected
    )


def test_rewrite_sorts_tool_arguments_only_after_their_order_changes():
    optimizer, orders = create_optimizer(), []
    for keys in ("cba", "cba", "bca", "cab"):
        call = {"type": "tool_use", "id": "call_1", "name": "search", "input": dict.fromkeys(keys, 1)}
        sent = rewrite_body(optimizer, build_body(messages=[{"role": "assistant", "content": [call]}]))
        orders.append("".join(sent["messages"][0]["content"][0]["input"]))
    assert orders == ["cba", "cba", "abc", "abc"]


@pytest.mark.parametrize(("client_keys", "expected"), [("abcdeb", "abcaab"), ("aabcde", "aabcde")])
def test_rewrite_merges_only_single_use_cache_keys_on_request(client_keys, expected):
    assert rewrite_cache_keys(create_optimizer(merges_keys=True), client_keys) == expected


def test_rewrite_keeps_cache_keys_by_default_and_warns_once(caplog):
    cache_keys._warn_single_use_keys.cache_clear()
    assert rewrite_cache_keys(create_optimizer(), "abcdefg") == "abcdefg"
    assert caplog.text.count("--merge-cache-keys") == 1


@pytest.mark.parametrize(
    ("url", "read_counts", "expected"),
    [
        ("https://api.x.ai/v1/responses", [0, 0, 0, 0, 2000, 2000], [False] * 4 + [True] * 2),
        ("https://api.x.ai/v1/responses", [0, 0, 0, 2000, 0, 0], [False] * 6),
        ("https://gateway.example/v1/responses", [0] * 6, [False] * 6),
    ],
)
def test_rewrite_adds_routing_key_after_consecutive_misses(url, read_counts, expected):
    optimizer, keys = create_optimizer(), []
    for read_count in read_counts:
        request = replace(build_request(build_openai_body(model="grok-4")), url=url)
        rewrite = optimizer.rewrite(request)
        usage = {"input_tokens": 3000, "input_tokens_details": {"cached_tokens": read_count}, "output_tokens": 1}
        optimizer.observe(request, rewrite, build_exchange(request, {"usage": usage}))
        keys.append(json.loads(rewrite.body).get("prompt_cache_key"))
    assert list(map(bool, keys)) == expected
    assert len(set(keys) - {None}) <= 1


def test_rewrite_resumes_for_valid_model_after_endpoint_limit(monkeypatch):
    monkeypatch.setattr(optimizer_module, "_MAX_ENDPOINTS", 1)
    optimizer, request = create_optimizer(), build_request(build_body(), account="second")
    rewrite_body(optimizer, build_body(model="no-such-model"))
    rewrite = optimizer.rewrite(request)
    optimizer.observe(request, rewrite, build_exchange(request, {}))
    assert (rewrite.body is request.body, optimizer.rewrite(request).body is request.body) == (True, False)


def test_rewrite_leaves_stored_response_chains_unchanged():
    optimizer = create_optimizer()
    for number in range(6):
        body = build_openai_body(**({"previous_response_id": f"resp_{number}"} if number % 2 else {}))
        assert rewrite_body(optimizer, body, number * 100_000, api="responses") == body


def test_rewrite_keeps_digits_of_numbers():
    numbers = b'"top_p":0.1000000000000000055511,"seed":123456789012345678901234567890'
    rewrite = create_optimizer().rewrite(build_request(b"{%b,%b" % (numbers, json.dumps(build_body()).encode()[1:])))
    assert b"cache_control" in rewrite.body
    assert numbers in rewrite.body


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"[]",
        b'{"model": "claude-sonnet-5", "messages": [',
        b'{"model": "claude-sonnet-5", "messages": ' + b"[" * 50_000,
        build_body(messages=[1]),
        build_body(messages=[]) | {"system": ""},
        build_body(model=None),
        build_body(system="Too short to cache."),
        build_body(system=[{"type": "text", "text": SYSTEM} | MARKER] * 5),
    ],
    ids=lambda body: "",
)
def test_rewrite_returns_same_bytes_for_invalid_or_uncacheable_request(body):
    request = build_request(body)
    assert create_optimizer().rewrite(request).body is request.body


def test_rewrite_stops_after_rejection_or_loss():
    optimizer, request = create_optimizer(), build_request(build_body())
    rewrite = optimizer.rewrite(request)
    assert rewrite.body != request.body
    optimizer.report_rejection(request, rewrite)
    assert optimizer.rewrite(request).body is request.body
    assert create_optimizer(is_losing=lambda key: key == rewrite.prefix_key).rewrite(request).body is request.body


def test_rewrite_keeps_learned_state_when_windows_are_discarded(monkeypatch):
    def rewrite_workload():
        optimizer, workload = create_optimizer(), Workload(3, 4, (400, 900), (10, 2000), shuffles_tools=True)
        return [
            rewrite_body(optimizer, body, seconds) for seconds, (body,) in workload.generate_batches("anthropic", 3)
        ]

    expected = rewrite_workload()
    monkeypatch.setattr(parsing, "_MAX_RETAINED_BYTES", 0)
    assert rewrite_workload() == expected


def test_lru_cache_evicts_least_recently_used_by_size():
    cache = LruCache(5, len)
    for key, value in [("a", "11"), ("b", "22"), ("a", "unused"), ("c", "33")]:
        cache.get_or_create(key, value.__str__)
    assert [cache.get_or_create(key, str) for key in "abc"] == ["11", "", "33"]


def test_lru_cache_refreshes_and_creates_keys_in_bulk():
    cache, numbers = LruCache(3), count()
    assert [cache.get_or_create_all(keys, numbers.__next__) for keys in ("abc", "adc", "ab")] == [
        [0, 1, 2],
        [0, 3, 2],
        [0, 4],
    ]


def test_gate_holds_followers_of_same_account_until_release():
    async def run_burst():
        optimizer = create_optimizer()
        accounts = "first", "first", "first", "second"
        rewrites = [optimizer.rewrite(build_request(build_body(), account=account)) for account in accounts]
        tasks = [asyncio.create_task(optimizer.wait_for_writer(rewrite)) for rewrite in rewrites]
        await asyncio.sleep(0)
        assert [task.done() for task in tasks] == [True, False, False, True]
        optimizer.release_writer(rewrites[0])
        await asyncio.wait_for(asyncio.gather(*tasks), 1)

    asyncio.run(run_burst())


def test_gate_times_out_when_writer_never_responds(monkeypatch):
    monkeypatch.setattr(gate, "MAX_WAIT_SECONDS", 0.01)
    optimizer = create_optimizer()
    _, follower, late = (optimizer.rewrite(build_request(build_body(), seconds)) for seconds in (0, 0, 1))
    assert follower.cache_access.awaited_write
    assert not late.cache_access.awaited_write
    asyncio.run(asyncio.wait_for(optimizer.wait_for_writer(follower), 1))


@pytest.mark.parametrize(("status", "is_gated"), [(200, False), (529, True)])
def test_gate_elects_new_writer_only_after_failure(status, is_gated):
    optimizer, request = create_optimizer(), build_request(build_body())
    rewrite = optimizer.rewrite(request)
    optimizer.release_writer(rewrite)
    optimizer.observe(request, rewrite, build_exchange(request, {}, status))
    _, follower = (optimizer.rewrite(build_request(build_body(), 1)) for _ in range(2))
    assert bool(follower.cache_access.awaited_write) == is_gated


def write_plan(directory, *workloads):
    path = directory / "plan.json"
    path.write_text(json.dumps({"version": 1, "workloads": [{"model": CLAUDE} | each for each in workloads]}))
    return load_plan(path)


def test_plan_sets_breakpoints_of_matching_workload_only(tmp_path):
    plan = write_plan(tmp_path, {"head": "main", "breakpoints": [{"at": "head", "lifetime": "1h"}]})
    for learns, expected in [(False, [None, None]), (True, ["5m", "5m"])]:
        optimizer = create_optimizer(plan=plan, learns=learns)
        assert get_ttls(rewrite_body(optimizer, build_body())) == expected
        assert get_ttls(rewrite_body(optimizer, build_body(temperature=0.5), client="claude-code")) == ["1h", None]


def test_plan_from_recording_matches_each_prefix(provider, tmp_path, monkeypatch):
    monkeypatch.setenv("CACHEBILL_KEY", "dummy")
    systems, recording = {1500: SYSTEM, 20: generate_text("other", 2000)}, tmp_path / "calls.jsonl"
    provider.reset_state()
    writer = RecordingWriter(Destination(str(recording), load_key(None), stores_text=False))
    for seconds, gap_seconds in sorted((number * gap, gap) for gap in systems for number in range(60)):
        request = build_request(body := build_body(system=systems[gap_seconds]), seconds)
        writer.append_exchange(build_exchange(request, provider.answer_request("/v1/messages", "", body)))
    writer.flush()
    (plan := tmp_path / "plan.json").write_text(cachebill.optimize(recording).plan.to_json())
    optimizer = create_optimizer(plan=load_plan(plan), learns=False)
    assert [get_ttls(rewrite_body(optimizer, build_body(system=text)))[0] for text in systems.values()] == ["1h", "5m"]


def test_plan_with_missing_json_path_warns_once(tmp_path, caplog):
    plan = write_plan(tmp_path, {"breakpoints": [{"at": "tools[3]", "lifetime": "5m"}]})
    optimizer, body = create_optimizer(plan=plan, learns=False), build_body()
    assert [rewrite_body(optimizer, body) for _ in range(2)] == [body, body]
    assert caplog.text.count("tools[3]") == 1


def test_plan_with_one_key_merges_every_cache_key(tmp_path):
    plan = write_plan(tmp_path, {"model": GPT, "one_key": True})
    assert rewrite_cache_keys(create_optimizer(plan=plan, learns=False), "aabbc") == "aaaaa"


@pytest.mark.parametrize(
    ("workload", "sends_pings", "expected_keys"),
    [
        ({"prewarm": True, "one_key": True, "sort_tools": True}, False, []),
        ({"move_down": ["system[0]"], "one_account": True}, True, ["move_down", "one_account"]),
        ({"keep_alive": {"of": "conversation", **PING_SCHEDULE}}, False, ["keep_alive"]),
        ({"keep_alive": {"of": "conversation", **PING_SCHEDULE}}, True, []),
        ({"keep_alive": {"of": "head", **PING_SCHEDULE}}, True, ["keep_alive"]),
        ({"keep_alive": {"of": "head", **PING_SCHEDULE}, "breakpoints": [{"at": "head", "lifetime": "5m"}]}, True, []),
    ],
)
def test_plan_warnings_name_only_keys_that_are_not_applied(tmp_path, workload, sends_pings, expected_keys):
    warnings = list_plan_warnings(write_plan(tmp_path, workload, workload), sends_pings=sends_pings)
    assert [warning.split()[2] for warning in warnings] == expected_keys


def test_plan_with_unknown_key_raises(tmp_path):
    with pytest.raises(CachebillError, match="not a plan"):
        create_optimizer(plan=write_plan(tmp_path, {"ttl": "1h"}))


def test_optimizer_imports_no_polars():
    script = "import sys, cachebill.proxy.optimizer; sys.exit('polars' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0
