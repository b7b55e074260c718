"""The result of `check` as a document, and as GitHub Actions annotations."""

from collections import Counter
from collections.abc import Iterator
from decimal import Decimal

from cachebill.api.check import Check
from cachebill.api.check_config import LimitName
from cachebill.api.check_limits import CheckedGroup, LimitResult, iter_all_limits
from cachebill.api.check_rules import CheckedFinding, Status
from cachebill.core.dimension_names import NO_VALUE
from cachebill.core.formatting import format_count, format_usd
from cachebill.diagnose.owners import format_owner
from cachebill.render.document import Bullets, NextStep, Part, build_notes, escape_control_characters, truncate_lines
from cachebill.render.explain import build_finding_parts, format_title

_MAX_LISTED_ITEMS = 10
"""GitHub shows no more than this many errors from one step."""
_MAX_LISTED_GROUPS = 50
_LIMIT_SUBJECTS = {
    LimitName.MIN_HIT_RATE: "The cache hit rate is",
    LimitName.MAX_HIT_RATE_DROP: "The cache hit rate is",
    LimitName.MAX_WASTE: "Cache misses cost",
    LimitName.MAX_COST: "The calls cost",
}
_ANNOTATION_LEVELS = {Status.FAILED: "error", Status.NOTED: "warning", Status.WAIVED: "notice"}


def build_document(result: Check) -> Iterator[Part]:
    failures = [finding for finding in result.findings if finding.status is Status.FAILED]
    yield _format_headline(result)
    failed_groups = [_format_group(group, result) for group in _list_failed_groups(result)]
    if result.errors or result.limits or failed_groups:
        limits = (_format_limit(limit, result) for limit in result.limits)
        yield Bullets([*result.errors, *limits, *truncate_lines(failed_groups, _MAX_LISTED_GROUPS)])
    for number, finding in enumerate(failures[:_MAX_LISTED_ITEMS], 1):
        yield from build_finding_parts(number, finding)
    if omitted := failures[_MAX_LISTED_ITEMS:]:
        yield f"... and {format_count(len(omitted), 'more finding')}; --format json lists them."
    other_findings = [
        f"{finding.status.capitalize()}: {_format_summary(finding)}. {finding.evidence}"
        for finding in result.findings
        if finding.status is not Status.FAILED
    ]
    yield from build_notes([*truncate_lines(other_findings, _MAX_LISTED_ITEMS), *_list_notices(result)])
    if failures:
        waiver = f'waive = ["{failures[0].cause}"]'
        yield NextStep(
            f"Next: fix it or, if it is intended, add {waiver} under [tool.cachebill.check] in pyproject.toml."
        )
    elif any(limit.broken for limit in iter_all_limits(result.limits, result.groups)):
        yield NextStep("Next: `cachebill report` on the same logs breaks down the cost.")


def format_annotations(result: Check) -> Iterator[str]:
    """Yield one GitHub workflow command per line, then the headline."""
    for error in result.errors:
        yield _format_command("error", [error], title="cachebill")
    for finding in result.findings:
        location = next(({"file": example.file, "line": str(example.line or 1)} for example in finding.examples), {})
        lines = [finding.evidence, f"Fix: {finding.fix}"] if finding.fix else [finding.evidence]
        yield _format_command(_ANNOTATION_LEVELS[finding.status], lines, **location, title=_format_summary(finding))
    for limit in result.limits:
        yield _format_command("notice" if limit.passed else "error", [_format_limit(limit, result)], title=limit.limit)
    for group in _list_failed_groups(result):
        yield _format_command("error", [_format_group(group, result)], title=_format_key(group))
    for notice in _list_notices(result):
        yield _format_command("notice", [notice], title="cachebill")
    yield _format_headline(result)


def _format_headline(result: Check) -> str:
    status_counts = Counter(finding.status for finding in result.findings)
    counts = (
        (len(result.errors), "error", ""),
        (status_counts[Status.FAILED], "finding", " failed"),
        (sum(not limit.passed for limit in result.limits), "limit", " not met"),
        (len(_list_failed_groups(result)), "group", f" of {len(result.groups):,} failed"),
        (status_counts[Status.WAIVED], "finding", " waived"),
    )
    details = "".join(f", {format_count(count, noun)}{outcome}" for count, noun, outcome in counts if count)
    return f"{'Passed' if result.passed else 'Failed'}: {format_count(result.calls.total, 'call')} checked{details}."


def _list_failed_groups(result: Check) -> list[CheckedGroup]:
    return sorted((group for group in result.groups if not group.passed), key=lambda group: -group.waste)


def _list_notices(result: Check) -> list[str]:
    skipped_limits = [
        f"{_format_key(group)}: {_format_limit(limit, result)}"
        for group in result.groups
        for limit in group.limits
        if limit.skipped
    ]
    return [*truncate_lines(skipped_limits, _MAX_LISTED_ITEMS), *truncate_lines(result.notices, _MAX_LISTED_ITEMS)]


def _format_key(group: CheckedGroup) -> str:
    return ", ".join(f"{name}={value or NO_VALUE}" for name, value in group.key.items())


def _format_group(group: CheckedGroup, result: Check) -> str:
    sentences = [_format_limit(limit, result) for limit in group.limits if not limit.passed]
    if group.top_cause:
        sentences.append(f"Waste is {format_usd(group.waste)}, and its top cause is {group.top_cause}.")
    return f"{_format_key(group)} ({format_count(group.calls.total, 'call')}): {' '.join(sentences)}"


def _format_command(level: str, lines: list[str], **properties: str) -> str:
    def escape_message(text: str) -> str:
        return escape_control_characters(text).replace("%", "%25")

    def escape_property(text: str) -> str:
        return escape_message(text).replace(":", "%3A").replace(",", "%2C")

    arguments = ",".join(f"{name}={escape_property(value)}" for name, value in properties.items())
    return f"::{level} {arguments}::{'%0A'.join(map(escape_message, lines))}"


def _format_summary(finding: CheckedFinding) -> str:
    cost = f", {format_usd(finding.usd)} {finding.basis}" if finding.usd > 0 else ""
    owner = f"{format_owner(finding.owner)}; " if finding.owner else ""
    return f"{format_title(finding)} ({owner}{format_count(finding.calls, 'call')}{cost})"


def _format_limit(limit: LimitResult, result: Check) -> str:
    def format_value(value: Decimal) -> str:
        return f"{value:.1%}".replace(".0%", "%") if limit.is_share else format_usd(value)

    bound = format_value(limit.bound)
    if limit.skipped:
        return f"{limit.limit} {bound} is not applied: {limit.skipped}."
    if limit.value is None:
        return f"{limit.limit} {bound} cannot be confirmed: no call has both token counts and a known price."
    value = format_value(limit.value)
    if limit.baseline is not None:
        value = f"{format_value(limit.baseline - limit.value)}, against {format_value(limit.baseline)} in the baseline"
    elif limit.broken and value == bound:
        value = f"just {'under' if limit.value < limit.bound else 'over'} {value}"
    if limit.is_share and limit.limit is LimitName.MAX_WASTE:
        value += " of the bill"
    basis = result.waste_evidence if limit.limit is LimitName.MAX_WASTE else result.evidence
    measurement = f"{_LIMIT_SUBJECTS[limit.limit]} {value} ({basis}{'' if limit.complete else ', incomplete'})."
    if limit.passed or limit.broken:
        return f"{limit.limit} {bound} is {'met' if limit.passed else 'not met'}. {measurement}"
    return f"{limit.limit} {bound} cannot be confirmed. {measurement} --allow-incomplete accepts the known part."
