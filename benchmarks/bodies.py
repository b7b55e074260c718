"""Generated exchange logs with request bodies: the shapes that `explain` and `growth` measure."""

import json
import random
import uuid
import zlib
from dataclasses import dataclass
from datetime import UTC, datetime

from cachebill.capture.exchange import Exchange
from cachebill.capture.writer import Destination, RecordingWriter
from cachebill.core.call import Labels
from tests.fault_injection import START_TIME, generate_prose

URLS = {
    "anthropic": "https://api.anthropic.com/v1/messages",
    "chat": "https://api.openai.com/v1/chat/completions",
    "responses": "https://api.openai.com/v1/responses",
}
FAULT_CAUSES = {
    "clock": "volatile-prefix",
    "first-message-id": "volatile-prefix",
    "edited-message": "history-edited",
    "shuffled-tools": "tools-changed",
    "window": "history-truncated",
}
_MARKER = {"cache_control": {"type": "ephemeral"}}
_SCHEMA = {"type": "object", "properties": {name: {"type": "string"} for name in ("query", "path", "limit", "page")}}


@dataclass(frozen=True)
class Shape:
    turn_count: int
    word_count: int
    """In each message."""
    conversation_count: int = 1
    """Conversations run eight at a time, interleaved."""
    api: str = "anthropic"
    model: str = ""
    tool_count: int = 6
    fault: str = ""
    has_responses: bool = True
    has_tool_calls: bool = False
    prefix: str = ""
    """The start of each message, for characters that JSON escapes."""


def generate_rows(shape, seed):
    """Yield the rows of an exchange log in time order. An Anthropic request marks its system prompt and last turn."""
    rng = random.Random(seed)
    tools = [(f"tool_{number}", generate_prose(rng, 60)) for number in range(shape.tool_count)]
    system, time = generate_prose(rng, 1500), START_TIME
    for first_number in range(0, shape.conversation_count, 8):
        histories = [[] for _ in range(min(8, shape.conversation_count - first_number))]
        for turn in range(shape.turn_count):
            for history in histories:
                time += rng.uniform(5, 10)
                history.append(("user", f"{shape.prefix}{generate_prose(rng, shape.word_count)} ({turn})"))
                sent = _inject_fault(shape, rng, time, tools, system, history)
                row = {"timestamp": time, "url": URLS[shape.api], "request": _build_request(shape, *sent)}
                yield row | {"response": _build_response(shape, rng, *sent)} if shape.has_responses else row
                history.append(("assistant", f"{shape.prefix}{generate_prose(rng, shape.word_count)} ({turn})"))


def write_rows(path, rows, **json_options):
    with path.open("w", encoding="utf-8") as file:
        file.writelines(json.dumps(row, **json_options) + "\n" for row in rows)
    return path


def record_rows(path, rows):
    """Write `rows` as `cachebill.record` would have written their calls."""
    writer = RecordingWriter(Destination(str(path), b"benchmark", stores_text=False))
    for row in rows:
        request, response = json.dumps(row["request"]).encode(), json.dumps(row["response"])
        writer.append_exchange(Exchange(row["url"], request, response, 200, row["timestamp"], 0.0, Labels()))
    return path


def _inject_fault(shape, rng, time, tools, system, history):
    """Return the tools, system prompt and messages of one request."""
    match shape.fault:
        case "clock":
            system = f"The time is {datetime.fromtimestamp(time, UTC):%Y-%m-%d %H:%M:%S}. {system}"
        case "first-message-id":
            history = [("user", f"Request {uuid.UUID(int=rng.getrandbits(128))}. {history[0][1]}"), *history[1:]]
        case "edited-message" if len(history) > 4:
            index = 2 + 2 * (len(history) // 2 % min(5, len(history) // 2 - 1))
            history[index] = ("user", generate_prose(rng, 20))
        case "shuffled-tools":
            tools = rng.sample(tools, len(tools))
        case "window":
            history = history[-(shape.turn_count | 1) :]
    return tools, system, history


def _build_request(shape, tools, system, history):
    if shape.api == "anthropic":
        messages = [_build_message(shape, *message) for message in history]
        messages[-1]["content"][-1] |= _MARKER
        return {
            "model": shape.model or "claude-sonnet-5",
            "max_tokens": 1024,
            "tools": [{"name": name, "description": text, "input_schema": _SCHEMA} for name, text in tools],
            "system": [{"type": "text", "text": system, **_MARKER}],
            "messages": messages,
        }
    messages = [{"role": role, "content": text} for role, text in [("system", system), *history]]
    functions = [{"name": name, "description": text, "parameters": _SCHEMA} for name, text in tools]
    request = {"model": shape.model or "gpt-6-sol"}
    if shape.api == "chat":
        return request | {"tools": [{"type": "function", "function": tool} for tool in functions], "messages": messages}
    return request | {"tools": [{"type": "function", **tool} for tool in functions], "input": messages}


def _build_message(shape, role, text):
    content, call_id = [{"type": "text", "text": text}], f"call_{zlib.crc32(text.encode())}"
    if shape.has_tool_calls and role == "assistant":
        content.append({"type": "tool_use", "id": call_id, "name": "tool_0", "input": {"query": text[:40]}})
    elif shape.has_tool_calls and not text.endswith("(0)"):
        content = [{"type": "tool_result", "tool_use_id": call_id, "content": text}]
    return {"role": role, "content": content}


def _build_response(shape, rng, tools, system, history):
    """Return a response whose usage reads all but the last two messages, or only the static prefix after a fault."""
    static_tokens = (len(system) + sum(len(text) + 150 for _, text in tools)) // 5
    sizes = [len(text) // 5 + 4 for _, text in history]
    prompt_tokens = static_tokens + sum(sizes)
    is_filling_window = shape.fault == "window" and history[0][1].endswith("(0)")
    read = static_tokens + (sum(sizes[:-2]) if is_filling_window or not shape.fault else 0)
    read = 0 if shape.fault in ("clock", "shuffled-tools") else read
    details = {"cached_tokens": read, "cache_write_tokens": 0 if shape.model else prompt_tokens - read}
    usage = {
        "anthropic": {"cache_read_input_tokens": read, "cache_creation_input_tokens": prompt_tokens - read}
        | {"input_tokens": 0, "output_tokens": sizes[-1]},
        "chat": {"prompt_tokens": prompt_tokens, "prompt_tokens_details": details, "completion_tokens": sizes[-1]},
        "responses": {"input_tokens": prompt_tokens, "input_tokens_details": details, "output_tokens": sizes[-1]},
    }
    return {"id": f"msg_{rng.getrandbits(64):x}", "usage": usage[shape.api]}
