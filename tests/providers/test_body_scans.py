"""A long body is scanned once, and gives the same call as one that is decoded at each use."""

import json

import pytest

from cachebill.logs.exchanges import build_exchange_call
from cachebill.logs.reader import ParseContext, ReadSettings
from cachebill.providers import body_scans

MARKED_TEXT = {"type": "text", "text": "Déjà vu", "cache_control": {"type": "ephemeral", "ttl": "1h"}}
MESSAGES = [{"role": "user", "content": "One"}, {"role": "assistant", "content": [MARKED_TEXT]}]
TOOLS = [{"name": "search", "input_schema": {"maximum": 1.0, "default": 2**70}}]
ANTHROPIC, OPENAI = "https://api.anthropic.com/v1/messages", "https://api.openai.com/v1"
REQUESTS = [
    (ANTHROPIC, {"tools": TOOLS, "system": [MARKED_TEXT], "messages": MESSAGES, "anthropic_beta": ["a", "b"]}),
    (ANTHROPIC, {"system": "Déjà vu", "messages": MESSAGES, "mcp_servers": [{"name": "a"}], "tools": None}),
    (ANTHROPIC, {"system": [], "messages": []}),
    (ANTHROPIC, {"messages": {"role": "user"}}),
    (ANTHROPIC, {"messages": [1]}),
    (ANTHROPIC, {"system": "cut \ud83d", "messages": MESSAGES}),
    (ANTHROPIC, [MESSAGES]),
    (f"{OPENAI}/chat/completions", {"functions": TOOLS, "messages": MESSAGES, "reasoning_effort": "high"}),
    (f"{OPENAI}/responses", {"tools": TOOLS, "input": MESSAGES, "context_management": [{"type": "compaction"}]}),
    (f"{OPENAI}/responses", {"instructions": [MARKED_TEXT], "input": "One"}),
    ("", {"system": [{"text": "Rules"}], "messages": [{"role": "user", "content": [{"text": "One"}]}]}),
    ("", {"tools": [{"functionDeclarations": TOOLS}], "contents": [{"role": "user", "parts": [{"text": "One"}]}]}),
]


@pytest.mark.parametrize(("url", "request_body"), REQUESTS)
def test_exchange_call_is_equal_with_and_without_scan(monkeypatch, url, request_body):
    def read_call():
        context, body = ParseContext(ReadSettings()), json.dumps(request_body, indent=1).encode()
        response = {"id": "call-1", "model": "claude-sonnet-5", "usage": {"input_tokens": 9, "output_tokens": 1}}
        return build_exchange_call(context, body, response, url_or_provider=url), context.tree.blocks, context.problems

    expected = read_call()
    monkeypatch.setattr(body_scans, "_MIN_SCANNED_BYTES", 0)
    assert read_call() == expected
