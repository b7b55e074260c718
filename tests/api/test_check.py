import json
from datetime import UTC, datetime
from decimal import Decimal
from uuid import UUID

import httpx2
import pytest

import cachebill
from tests.builders import (
    CACHE_CONTROL,
    SONNET,
    SYSTEM_PROMPT,
    build_block,
    build_claude_request,
    build_gpt_request,
    build_request_rows,
    build_tool,
    build_turns,
    build_usage_row,
    generate_text,
)
from tests.fault_injection import FAULT_CAUSES, START_TIME, add_usage, generate_traffic, is_reported

TIMESTAMPED_REQUESTS = [
    build_claude_request(index, f"The time is 10:0{index}:17.\n{SYSTEM_PROMPT}") for index in range(2)
]
CHAT = [build_claude_request(build_turns(count)) for count in (1, 2, 3)]


@pytest.fixture(autouse=True)
def _no_project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def build_mock_rows(requests, model=None, gap=0.003, **usage):
    """Return rows as a mock responds: immediately, with one id, with the same usage."""
    usage = {"input_tokens": 10, "output_tokens": 5} | usage
    return [
        row
        | {"duration": 0.001, "response": {"id": "msg_1", "model": model or row["request"]["model"], "usage": usage}}
        for row in build_request_rows(requests, gap)
    ]


def get_failures(result):
    return {(finding.cause, finding.where) for finding in result.findings if finding.status == "failed"}


@pytest.mark.parametrize("has_usage", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_check_passes_healthy_traffic(run, write_log, seed, has_usage):
    rows, _ = generate_traffic(seed, [])
    result = run("check", write_log(add_usage(rows) if has_usage else rows), "--format", "json")
    assert (result.exit_code, json.loads(result.stdout)["findings"]) == (0, [])


@pytest.mark.parametrize("fault", FAULT_CAUSES)
def test_check_fails_injected_fault_unless_caused_by_traffic(run, write_log, fault):
    rows, [injected_fault] = generate_traffic(1, [fault])
    result = run("check", write_log(rows), "--format", "json")
    assert is_reported(injected_fault, json.loads(result.stdout)["findings"])
    assert result.exit_code == (fault not in ("summary", "pause", "account"))


@pytest.mark.parametrize("usage", [{}, {"input_tokens": 0}, {"cache_read_input_tokens": 3000}, {"input_tokens": 10**6}])
@pytest.mark.parametrize("model", [None, "mock-model"])
def test_check_uses_requests_when_usage_is_mocked(write_log, usage, model):
    assert get_failures(cachebill.check(write_log(build_mock_rows(TIMESTAMPED_REQUESTS, model, **usage)))) == {
        ("volatile-prefix", "system[0]")
    }
    healthy = cachebill.check(write_log(build_mock_rows(CHAT, model, **usage)), min_hit_rate="50%")
    assert (healthy.passed, healthy.findings, healthy.evidence) == (True, (), "simulated")


def test_check_uses_requested_model(write_log):
    switched = [CHAT[0], CHAT[1] | {"model": "claude-opus-5"}]
    assert get_failures(cachebill.check(write_log(build_mock_rows(switched, SONNET)))) == {("model-changed", "model")}
    rows = [
        row | {"response": row["response"] | {"model": f"mock-{index}"}}
        for index, row in enumerate(build_mock_rows(CHAT))
    ]
    assert cachebill.check(write_log(rows), max_cost=1)


def test_check_fails_tiny_prompts_only_on_divergence(write_log):
    def build_input(*systems):
        bodies = [
            {"model": SONNET, "system": system, "messages": build_turns(1, index, 10)}
            for index, system in enumerate(systems)
        ]
        return cachebill.check(write_log(build_mock_rows(bodies)))

    assert build_input("You are a patient support agent.", "You are a patient support agent.")
    broken = build_input(*(f"You are a patient support agent. It is 10:15:0{second}." for second in (1, 2)))
    assert get_failures(broken) == {("volatile-prefix", "system")}


@pytest.mark.parametrize(
    ("system", "passes"),
    [
        (f"Now: 2026-12-07 09:00\n{SYSTEM_PROMPT}", False),
        (f"Unix time {START_TIME:.0f}\n{SYSTEM_PROMPT}", False),
        (f"We open at 09:00.\n{SYSTEM_PROMPT}", True),
        (f"Write dates like 2025-01-31 14:30:05.\n{SYSTEM_PROMPT}", True),
        ([build_block(SYSTEM_PROMPT, marked=True), build_block("Now: 2026-12-07 09:00")], True),
    ],
    ids=["minutes", "unix", "opening hours", "example", "below the breakpoint"],
)
def test_check_detects_timestamp_that_did_not_change_between_calls(write_log, system, passes):
    assert datetime.fromtimestamp(START_TIME, UTC) == datetime(2026, 12, 7, 9, tzinfo=UTC)
    assert (
        cachebill.check(write_log(build_mock_rows([build_claude_request(index, system) for index in range(2)]))).passed
        is passes
    )


def test_check_detects_id_that_dominates_tiny_prompt(write_log):
    requests = [
        build_claude_request(index, f"Be kind. Request {UUID(int=7**40 + index * 11**30)}.") for index in range(2)
    ]
    assert get_failures(cachebill.check(write_log(build_mock_rows(requests)))) == {("volatile-prefix", "system[0]")}


def test_check_passes_one_question_to_two_agents(write_log):
    requests = [
        build_claude_request(build_turns(1, words=10), generate_text(agent, 1500)) for agent in ("router", "support")
    ]
    assert cachebill.check(write_log(build_mock_rows(requests)), variants=False)


def test_check_passes_trailing_timestamp_on_automatic_cache(write_log):
    def build_input(index):
        system = {"role": "system", "content": f"{SYSTEM_PROMPT} It is 10:0{index}:17."}
        return {"model": "gpt-4o", "messages": [system, {"role": "user", "content": generate_text(index, 10)}]}

    assert cachebill.check(write_log(build_request_rows(map(build_input, range(3)))))


def test_check_passes_variants_unless_disallowed(write_log):
    path = write_log(
        build_request_rows(
            [
                build_claude_request(build_turns(n, name), f"You serve {name}.\n{SYSTEM_PROMPT}")
                for name in ("Ana", "Bo")
                for n in (1, 2)
            ]
        )
    )
    assert cachebill.check(path)
    assert get_failures(cachebill.check(path, variants=False)) == {("volatile-prefix", "system[0]")}


@pytest.mark.parametrize("count", [1, 2])
def test_check_fails_invalid_and_missing_breakpoints(write_log, count):
    overmarked_request = build_claude_request(0, tools=[build_tool(f"t{index}", **CACHE_CONTROL) for index in range(3)])
    unmarked_request = build_claude_request(0, [build_block(SYSTEM_PROMPT)], mark_last=False)
    for request, cause in ((overmarked_request, "invalid-breakpoints"), (unmarked_request, "caching-off")):
        assert {
            cause for cause, _ in get_failures(cachebill.check(write_log(build_request_rows([request] * count))))
        } == {cause}


@pytest.mark.parametrize(("count", "status"), [(4, "noted"), (8, "failed")])
def test_check_fails_system_only_breakpoint_when_history_is_long(write_log, count, status):
    # The last call sends again 5 or 13 messages of 200 words, below 2,500 words that it reads.
    result = cachebill.check(
        write_log(
            build_request_rows(build_claude_request(build_turns(index + 1), mark_last=False) for index in range(count))
        )
    )
    assert [(finding.cause, finding.status) for finding in result.findings] == [("breakpoint-misplaced", status)]


def test_check_states_assumption_for_unmarked_system_prompt(write_log):
    def build_input(question):
        return {
            "model": "gpt-5.6-terra",
            "messages": [{"role": "system", "content": SYSTEM_PROMPT}, *build_turns(1, question)],
        }

    result = cachebill.check(write_log(build_request_rows(map(build_input, range(3)))))
    assert get_failures(result) == {("breakpoint-misplaced", "messages[0].content")}
    assert any("implicit mode does not store" in notice for notice in result.notices)


def test_check_fails_new_cache_key_on_each_request(write_log):
    path = write_log(
        build_request_rows([build_gpt_request(index, prompt_cache_key=f"request-{index}") for index in range(3)])
    )
    assert get_failures(cachebill.check(path)) == {("scattered", "prompt_cache_key")}


@pytest.mark.parametrize(
    "rows",
    [[], [{"cachebill": 1, "failed": 500}], [build_usage_row(0, 100)], [{"response": {"model": SONNET}}] * 2],
    ids=["empty", "only errors", "one usage row", "no usage"],
)
def test_check_exits_2_when_nothing_to_check(run, write_log, rows):
    assert run("check", write_log(rows)).exit_code == 2
    assert run("check").exit_code == 2


# A write of 10,000 at $2.50, a read of it at $0.20, and 100 of output at $10: 0.025 + 0.002 + 0.001 = $0.028.
HIT_ROWS = [build_usage_row(0, write=10_000), build_usage_row(20, read=10_000)]
# The second write costs 10,000 x (2.50 - 0.20) = $0.023 more than a read, in a bill of 0.05 + 0.001 = $0.051: 45.1%.
EXPIRY_ROWS = [build_usage_row(0, write=10_000), build_usage_row(900, write=10_000)]


@pytest.mark.parametrize(
    ("rows", "limit", "met", "unmet"),
    [
        (HIT_ROWS, "--max-cost", "$0.028", "0.0279"),
        (HIT_ROWS, "--min-hit-rate", "0.5", "51%"),
        (HIT_ROWS, "--min-hit-rate", "50", "1"),
        (EXPIRY_ROWS, "--max-waste", "0.023", "0"),
        (EXPIRY_ROWS, "--max-waste", "46%", "45%"),
    ],
)
def test_check_applies_limits_to_usage_only_log(run, write_log, rows, limit, met, unmet):
    assert [run("check", write_log(rows), limit, bound).exit_code for bound in (met, unmet)] == [0, 1]


def test_check_labels_waste_as_inferred_in_usage_only_log(run, write_log):
    lines = run("check", write_log(EXPIRY_ROWS), "--max-waste", 1, "--max-cost", 1).stdout.splitlines()
    assert [line.split()[-1] for line in lines if " is met" in line] == ["(inferred).", "(billed)."]


def test_check_fails_prefix_change_in_usage_only_log(write_log):
    rows = [build_usage_row(20 * index, write=10_000 + 500 * index) for index in range(4)]
    assert get_failures(cachebill.check(write_log(rows))) == {("prefix-changed", None)}


def test_check_trusts_usage_when_body_size_is_unknown(write_log):
    pdf = {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": "A" * 400_000}}
    request = {"model": SONNET, "messages": [{"role": "user", "content": [pdf]}]}
    assert cachebill.check(write_log([build_usage_row(0, 200, request=request)]), max_cost=1).evidence == "billed"


def test_check_applies_limits_to_real_usage(write_log):
    path = write_log(add_usage(generate_traffic(2, ["pause"])[0]))
    result, report = cachebill.check(path, max_cost=0, max_waste=0), cachebill.explain(path)
    assert {limit.limit: limit.value for limit in result.limits} == {
        "max-cost": report.total,
        "max-waste": report.waste,
    }
    assert (result.evidence, result.passed, get_failures(result)) == ("billed", False, set())
    assert result.waste_evidence == "billed"


@pytest.mark.parametrize(
    "extra", [build_usage_row(40, 500, model="acme-1"), {"response": {"model": SONNET}}, "half a row"]
)
def test_check_fails_cost_limit_on_incomplete_total(run, write_log, extra):
    path = write_log([*HIT_ROWS, extra])
    result = run("check", path, "--max-cost", 100)
    assert (result.exit_code, "cannot be confirmed" in result.stdout) == (1, True)
    assert run("check", path, "--max-cost", 100, "--allow-incomplete").exit_code == 0


def test_check_fails_cost_limit_when_nothing_is_priced(write_log):
    path = write_log([build_usage_row(index, 500, model="acme-1") for index in range(2)])
    assert not cachebill.check(path, max_cost=100, allow_incomplete=True)


def test_check_keeps_total_complete_after_rejected_call(write_log):
    path = write_log([{"response": {"error": {"type": "overloaded_error"}}}, *HIT_ROWS])
    assert cachebill.check(path, max_cost=1).limits[0].value == Decimal("0.028")
    assert cachebill.check(path, max_cost=1)
    assert cachebill.bill(path).complete


@pytest.mark.parametrize(
    ("limit", "bound"),
    [
        ("--max-cost", "nan"),
        ("--max-cost", "-1"),
        ("--max-cost", "5%"),
        ("--max-cost", "1,5"),
        ("--min-hit-rate", "120"),
    ],
)
def test_check_rejects_invalid_limit(run, write_log, limit, bound):
    result = run("check", write_log(HIT_ROWS), limit, bound)
    assert (result.exit_code, limit[2:] in result.stderr) == (2, True)


@pytest.mark.parametrize(
    ("table", "code", "expected_output"),
    [
        ('waive = ["volatile-prefix"]', 0, "Waived: volatile-prefix"),
        ('waive = ["volatile-prefix:system"]\nmax-waste = 0', 0, "max-waste $0.00 is met"),
        ('waive = ["volatile-prefix:system[1]", "key-order"]', 1, "Failed"),
        ('waive = ["volatile-prefix"]\nmin-hit-rate = 0.9', 1, "is not met"),
        ('waive = ["volatile_prefx"]', 2, "Did you mean volatile-prefix?"),
        ('ignore = ["volatile-prefix"]', 2, "`ignore`"),
        ("waive = [", 2, "not valid TOML"),
    ],
)
def test_check_reads_nearest_pyproject(run, write_log, tmp_path, monkeypatch, table, code, expected_output):
    (tmp_path / "pyproject.toml").write_text(f"[tool.cachebill.check]\n{table}\n")
    path = write_log(build_request_rows(TIMESTAMPED_REQUESTS), "logs/calls.jsonl")
    monkeypatch.chdir(path.parent)
    result = run("check", path)
    assert (result.exit_code, expected_output in result.output) == (code, True)


def test_check_escapes_names_from_log(run, write_log):
    name = "50%\n::error::<b>x"
    write_log(
        build_request_rows(
            [
                build_claude_request(build_turns(1), tools=[build_tool("a")]),
                build_claude_request(build_turns(2), tools=[build_tool("a"), build_tool(name)]),
            ]
        ),
        "a,b.jsonl",
    )
    error, verdict = run("check", "a,b.jsonl", "--format", "github").stdout.splitlines()
    assert error.startswith("::error file=a%2Cb.jsonl,line=2,title=tools-changed at tools[1] (1 call%2C ")
    assert r"50%25\n::error::<b>x was added.%0AFix: " in error
    assert verdict == "Failed: 2 calls checked, 1 finding failed."
    assert r"\<b\>x" in run("check", "a,b.jsonl", "--format", "markdown").stdout


def test_check_shows_prompt_text_only_on_request(run, write_log):
    path = write_log(
        build_request_rows(
            [
                build_claude_request(
                    index, f"Customer {generate_text(index, 10).split()[0]}{index}. Secret {SYSTEM_PROMPT}"
                )
                for index in range(2)
            ]
        )
    )
    assert not any(
        "Secret" in run("check", path, "--format", output_format).output for output_format in ("text", "json", "github")
    )
    assert "Secret" in run("check", path, "--show-text").stdout


def test_check_fails_cost_limit_when_usage_field_is_unknown(write_log):
    row = build_usage_row(40, read=10_000)
    row["response"]["usage"]["hologram_tokens"] = 700
    [limit] = cachebill.check(write_log([*HIT_ROWS, row]), max_cost=100).limits
    assert (limit.complete, limit.broken, limit.passed) == (False, False, False)


@pytest.mark.parametrize(("keys", "exit_code"), [("aa", 0), ("ab", 1)])
def test_check_fails_recordings_with_different_keys(run, keys, exit_code):
    response = {"model": SONNET, "content": [], "usage": {"input_tokens": 10, "output_tokens": 5}}
    client = httpx2.Client(transport=httpx2.MockTransport(lambda request: httpx2.Response(200, json=response)))
    for index, key in enumerate(keys):
        with cachebill.record(f"{index}.jsonl", key=key):
            client.post("http://127.0.0.1/v1/messages", json=CHAT[index])
    result = run("check", "0.jsonl", "1.jsonl", "--allow-incomplete")
    assert (result.exit_code, "different fingerprint keys" in " ".join(result.stdout.split())) == (
        exit_code,
        bool(exit_code),
    )
