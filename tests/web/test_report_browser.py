"""The HTML report and the Report page in Chromium."""

import io
import json
import re
import threading
import zipfile
from decimal import Decimal

import openpyxl
import pytest
from msgspec.structs import replace
from playwright.sync_api import expect

import cachebill
from cachebill.api.charts.chart_data import build_chart_data
from cachebill.api.report import build_report
from cachebill.render.html.report import render_report_page
from cachebill.web import report_page
from tests.builders import SONNET, build_usage_row

pytestmark = pytest.mark.browser
expect.set_options(timeout=20_000)

HEADER = ["When", "AI product", "Fresh", "Reused", "Stored", "Generated"]
ROWS = [["03/12/2026 09:30", SONNET, 1000, 0, 10_000, 200], ["03/12/2026 09:31", SONNET, 1000, 10_000, 0, 200]]
CHOICES = {
    "AI product": "Model",
    "Fresh": "Uncached input tokens",
    "Reused": "Cache read tokens",
    "Stored": "Cache write tokens",
    "Generated": "Output tokens",
}
TABLE_COST = "2 calls cost $0.035"  # 2,000 tokens at $2 a million, 10,000 at $2.50, 10,000 at $0.20 and 400 at $10


def build_csv(*rows):
    return "".join(",".join(map(str, row)) + "\n" for row in rows).encode()


def build_log(seconds):
    """Return a log of one call that costs $0.2005: 100,000 tokens at $2 a million and 50 at $10."""
    return json.dumps(build_usage_row(seconds, 100_000)).encode() + b"\n"


def add_file(page, name, content):
    page.set_input_files("[name=files]", {"name": name, "mimeType": "application/octet-stream", "buffer": content})


def drop_paths(page, *paths):
    """Drop files and directories from the file system, as the window manager does."""
    session = page.context.new_cdp_session(page)
    data = {"items": [], "files": list(map(str, paths)), "dragOperationsMask": 1}
    for event_type in ("dragEnter", "dragOver", "drop"):
        session.send("Input.dispatchDragEvent", {"type": event_type, "x": 200, "y": 100, "data": data})


def choose_columns(page):
    for column, label in CHOICES.items():
        page.get_by_label(column, exact=True).select_option(label=label)


def assert_result_contains(page, text):
    expect(page.locator("#result")).to_contain_text(text)


@pytest.fixture(scope="module")
def report_url(tmp_path_factory):
    """Return the URL of a report in which one team's entry expires, another's does not, and a row is bad."""
    directory = tmp_path_factory.mktemp("report")
    rows = [
        build_usage_row(index * 1800, write=20_000 + 100 * index, session="a", tags={"team": "legal"})
        for index in range(400)
    ]
    search = {"model": "claude-opus-5", "session": "b", "tags": {"team": "search"}}
    rows += [build_usage_row(0, 10, write=5000, **search), build_usage_row(20, 10, read=5000, **search)]
    (directory / "calls.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows) + "{broken\n")
    (directory / "report.html").write_text(cachebill.report_html(directory / "calls.jsonl"), encoding="utf-8")
    return (directory / "report.html").as_uri()


def test_finding_opens_to_most_expensive_calls_and_links_to_fix(page, report_url):
    page.goto(report_url)
    misses = page.locator("#misses")
    expect(misses.locator("h3").first).to_contain_text("expired (team=legal)")
    expect(misses).not_to_contain_text("cachebill optimize")
    first_call = misses.locator("tbody tr").first
    expect(first_call).to_be_hidden()
    misses.get_by_text("The 10 most expensive of its 399 calls").click()
    # The last call rewrote the 59,800 tokens of the one before it, at $2.50 a million in place of $0.20.
    expect(first_call).to_contain_text(re.compile(r"calls\.jsonl:400\s*\$0\.1375\s*59,800.*30 minutes"))
    misses.get_by_role("link").first.click()
    expect(page.locator("#fixes :target")).to_be_in_viewport()
    expect(page.locator("#fixes :target + p")).to_contain_text("team=legal")


def test_report_groups_cost_by_team_by_default(page, report_url):
    page.goto(report_url)
    expect(page.locator("#groups h2")).to_have_text("Cost by team")
    expect(page.locator("#groups tbody th")).to_have_text(["legal", "search", "Total"])


def test_report_header_has_first_action_and_reason_for_incomplete_total(page, report_url):
    page.goto(report_url)
    expect(page.locator(".headline + #incomplete")).to_contain_text("leaves out 1 row")
    action = page.locator("#first-action")
    expect(action).to_contain_text(re.compile(r"1h.*team=legal, it saves about \$[\d.]+ a month", re.DOTALL))
    expect(action).to_be_in_viewport()
    action.get_by_role("link").click()
    expect(page.locator("#fix-1")).to_be_in_viewport()


def test_report_counts_missed_calls_apart_from_all_calls(page, report_url):
    page.goto(report_url)
    expect(page.locator("#misses")).to_contain_text("399 of 402 calls had a cache miss")


def test_report_explains_replay_error(page, write_log):
    report, analysis = build_report(write_log([build_usage_row(index * 7200, write=100_000) for index in range(20)]))
    report = replace(report, baseline_total=report.cost.total - Decimal("0.47"))
    page.set_content(render_report_page(report, build_chart_data(report, analysis)))
    expect(page.locator("#money .bar-chart")).to_contain_text("Replay error-$0.47")
    # 20 calls of 100,000 tokens at $2.50 a million and 50 at $10
    expect(page.locator("#money")).to_contain_text("that replay costs $4.54 where the bill is $5.01")


def test_report_has_one_precision_in_each_column(page):
    page.goto("/demo")
    tables = page.locator("table").evaluate_all(
        "tables => tables.map(table => [...table.rows].map(row => [...row.cells].map(cell => cell.textContent)))"
    )
    columns = [" ".join(column) for rows in tables for column in list(zip(*rows, strict=False))[1:]]
    assert {len(set(map(len, re.findall(r"\.(\d+)(?![\d%])", column)))) for column in columns} == {0, 1}


def test_report_page_asks_for_unknown_columns_and_date_order(page):
    workbook, content = openpyxl.Workbook(), io.BytesIO()
    for row in (HEADER, *ROWS):
        workbook.active.append(row)
    workbook.save(content)
    page.goto("/report")
    add_file(page, "usage.xlsx", content.getvalue())
    assert_result_contains(page, "Choose what each column of usage.xlsx holds")
    expect(page.locator(".columns")).to_contain_text("03/12/2026 09:30 · 03/12/2026 09:31")
    expect(page.get_by_label("When", exact=True)).to_have_value("time")
    choose_columns(page)
    expect(page.get_by_label("Date order")).to_have_attribute("aria-invalid", "true")
    page.get_by_label("Date order").select_option(label="Day, then month")
    assert_result_contains(page, f"{TABLE_COST} on 2026-12-03 (UTC). Without")
    page.get_by_label("Stored").select_option(label="Cache read tokens")
    assert_result_contains(page, "“Reused” and “Stored” are both set to “Cache read tokens”")
    page.get_by_label("Stored").select_option(label="Cache write tokens")
    page.reload()
    add_file(page, "next.csv", build_csv(HEADER, *ROWS))
    assert_result_contains(page, TABLE_COST)


def test_report_page_shows_unused_column_and_asks_whether_input_includes_cache(page):
    page.goto("/report")
    header = ["model", "input_tokens", "cached_tokens", "output_tokens", "<b>Extra</b>"]
    add_file(page, "usage.csv", build_csv(header, ["gpt-4o", 5000, 1000, 0, 4321]))
    expect(page.locator(".columns :checked")).to_have_text(
        ["Model", "Input tokens", "Cache read tokens", "Output tokens", "Not used"]
    )
    assert_result_contains(page, "“includes cached tokens” or “excludes cached tokens”")
    expect(page.get_by_label("The input count")).to_have_attribute("aria-invalid", "true")
    page.get_by_label("The input count").select_option(label="includes cached tokens")
    assert_result_contains(page, "cost $0.0113")  # 4,000 tokens at $2.50 a million and 1,000 at $1.25
    expect(page.locator("#incomplete")).to_contain_text("Under “Columns”, choose what it holds")
    expect(page.locator("#result")).not_to_contain_text("--map")
    page.get_by_label("<b>Extra</b>").select_option("ignore")
    expect(page.locator("#incomplete")).to_have_count(0)


def test_report_page_maps_each_table_separately_or_skips_it(page):
    page.goto("/report")
    add_file(page, "known.csv", build_csv(["model", "input_tokens", "output_tokens"], [SONNET, 100_000, 50]))
    add_file(page, "other.csv", build_csv(HEADER, *[["2026-12-03 09:30", *row[1:]] for row in ROWS]))
    page.get_by_role("button", name="Report on the other files").click()
    assert_result_contains(page, "1 call cost $0.2005, an incomplete total")
    choose_columns(page)
    assert_result_contains(page, "3 calls cost $0.2355")


def test_report_page_combines_dropped_directory_archive_and_file(page, tmp_path):
    (tmp_path / "logs" / "old").mkdir(parents=True)
    for index in range(101):
        (tmp_path / "logs" / "old" / f"{index}.jsonl").write_bytes(build_log(index))
    (tmp_path / "logs" / "README.md").write_text("# Logs")
    with zipfile.ZipFile(tmp_path / "more.zip", "w") as archive:
        archive.writestr("day/a.jsonl", build_log(500) + b"{broken\n")
    (tmp_path / "last.jsonl").write_bytes(build_log(600))
    page.goto("/report")
    drop_paths(page, tmp_path / "logs")
    assert_result_contains(page, "101 calls cost $20.25 on")
    drop_paths(page, tmp_path / "more.zip", tmp_path / "last.jsonl", tmp_path / "logs")
    assert_result_contains(page, "103 calls cost $20.65")
    expect(page.locator("#basis")).to_contain_text("more.zip/day/a.jsonl")
    page.get_by_role("button", name="Remove logs/").click()
    assert_result_contains(page, "2 calls cost $0.401")
    page.get_by_role("button", name="Clear").click()
    assert_result_contains(page, "Drop one or more logs")
    with page.expect_file_chooser() as chooser:
        page.get_by_role("button", name="Choose a folder").click()
    chooser.value.set_files(tmp_path / "logs")
    assert_result_contains(page, "101 calls cost")


def test_report_page_shows_progress_until_report_is_ready(page, monkeypatch):
    resume = threading.Event()

    def build_paused_report(paths, progress, **options):
        progress(2_000_000, 8_000_000)
        resume.wait(timeout=30)
        return build_report(paths, progress=progress, **options)

    monkeypatch.setattr(report_page, "build_report", build_paused_report)
    page.goto("/report")
    add_file(page, "calls.jsonl", build_log(0))
    expect(page.get_by_label("Reading: 2.0 MB of 8.0 MB")).to_have_attribute("value", "0.25")
    resume.set()
    assert_result_contains(page, "1 call cost")
    expect(page.locator("progress")).to_be_hidden()
