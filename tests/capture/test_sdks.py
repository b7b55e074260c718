"""The real SDKs against a loopback server."""

import asyncio
import gc
import json

import anthropic
import httpx
import openai
import pytest
from google import genai

import cachebill
from cachebill.core.usage import Usage
from cachebill.logs.reading import read_logs
from tests.loopback import ANSWER

pytestmark = pytest.mark.filterwarnings("ignore:Inheritance class AiohttpClientSession")

EXPECTED_USAGE = Usage(uncached=100, read=1900, output=7)
CREDENTIAL = "sk-not-a-real-credential"
MESSAGES = [{"role": "user", "content": "Quince jam"}]


def prepare_chat_call(url, stream, is_async=False, **options):
    client = (openai.AsyncOpenAI if is_async else openai.OpenAI)(base_url=url, api_key=CREDENTIAL, **options)
    return lambda: client.chat.completions.create(model="gpt-5.6-terra", messages=MESSAGES, stream=stream)


def prepare_responses_call(url, stream, is_async=False):
    client = (openai.AsyncOpenAI if is_async else openai.OpenAI)(base_url=url, api_key=CREDENTIAL)
    return lambda: client.responses.create(model="gpt-5.6-terra", input=MESSAGES, stream=stream)


def prepare_claude_call(url, stream, is_async=False):
    client = (anthropic.AsyncAnthropic if is_async else anthropic.Anthropic)(base_url=url, api_key=CREDENTIAL)
    return lambda: client.messages.create(model="claude-sonnet-5", max_tokens=9, messages=MESSAGES, stream=stream)


def prepare_bedrock_call(url, stream, is_async=False):
    client_type = anthropic.AsyncAnthropicBedrock if is_async else anthropic.AnthropicBedrock
    client, model = client_type(base_url=url, api_key=CREDENTIAL, aws_region="us-east-1"), "anthropic.claude-sonnet-5"
    return lambda: client.messages.create(model=model, max_tokens=9, messages=MESSAGES, stream=stream)


def prepare_gemini_call(url, stream, is_async=False, **options):
    client = genai.Client(api_key=CREDENTIAL, http_options={"base_url": url, **options})

    def send_request():
        models = (client.aio if is_async else client).models
        generate = models.generate_content_stream if stream else models.generate_content
        return generate(model="gemini-2.5-flash", contents="Quince jam")

    return send_request


def prepare_gemini_httpx_call(url, stream, is_async=False):
    return prepare_gemini_call(
        url, stream, is_async, httpx_client=httpx.Client(), httpx_async_client=httpx.AsyncClient()
    )


async def consume_response(call, stream):
    response = await call()
    return [event async for event in response] if stream else response


@pytest.mark.parametrize("is_async", [False, True], ids=["sync", "async"])
@pytest.mark.parametrize("stream", [False, True], ids=["unstreamed", "streamed"])
@pytest.mark.parametrize(
    "prepare_call",
    [
        prepare_chat_call,
        prepare_responses_call,
        prepare_claude_call,
        prepare_bedrock_call,
        prepare_gemini_call,
        prepare_gemini_httpx_call,
    ],
)
def test_record_captures_client_created_before_block(server, path, prepare_call, stream, is_async):
    call = prepare_call(server.url, stream, is_async)
    with cachebill.record(path), cachebill.record(path.with_name("text.jsonl"), text=True):
        assert asyncio.run(consume_response(call, stream)) if is_async else list(call())

    for file in (path, path.with_name("text.jsonl")):
        log = read_logs(file)
        (recorded,) = log.calls
        assert (recorded.usage, log.problems) == (EXPECTED_USAGE, [])
        assert log.calls.tree.get_block(recorded.prompt.leaf).role == "user"
        assert CREDENTIAL not in file.read_text()
    assert "Quince" not in path.read_text()
    assert ANSWER not in path.read_text()
    assert json.loads(path.with_name("text.jsonl").read_text())["request"] == json.loads(server.bodies[0])


def test_record_leaves_request_unchanged_and_stops_after_block(server, path):
    call = prepare_claude_call(server.url, stream=False)
    with cachebill.record(path):
        assert call().content[0].text == ANSWER
    call()
    assert server.bodies[0] == server.bodies[1]
    assert len(read_logs(path).calls) == 1


@pytest.mark.parametrize("prepare_call", [prepare_chat_call, prepare_gemini_call])
def test_record_does_not_delay_stream(server, path, prepare_call):
    call = prepare_call(server.url, stream=True)
    server.gate.clear()
    with cachebill.record(path):
        events = iter(call())
        next(events)
        server.gate.set()
        list(events)
    assert not server.has_gate_timed_out
    assert read_logs(path).calls.get_call(0).usage == EXPECTED_USAGE


def test_record_decodes_compressed_stream(server, path):
    server.is_compressed = True
    with cachebill.record(path):
        list(prepare_chat_call(server.url, stream=True)())
    assert read_logs(path).calls.get_call(0).usage == EXPECTED_USAGE


@pytest.mark.parametrize("ending", ["closed", "dropped", "left open"])
def test_record_keeps_abandoned_stream_without_usage(server, path, ending):
    server.gate.clear()
    with cachebill.record(path):
        stream = prepare_chat_call(server.url, stream=True)()
        next(stream)
        if ending == "closed":
            stream.close()
        elif ending == "dropped":
            del stream
            gc.collect()
    (call,) = read_logs(path).calls
    assert not call.has_usage
    assert call.prompt


def test_record_keeps_input_usage_of_abandoned_claude_stream(server, path):
    server.gate.clear()
    with cachebill.record(path), prepare_claude_call(server.url, stream=True)() as stream:
        next(stream)
    log = read_logs(path)
    assert log.calls.get_call(0).usage == Usage(uncached=100, read=1900, output=1)
    assert "ends before its final usage" in log.problems[0].message
    assert not cachebill.bill(path).complete


@pytest.mark.parametrize("prepare_call", [prepare_chat_call, prepare_gemini_call])
def test_record_keeps_abandoned_async_stream(server, path, prepare_call):
    call = prepare_call(server.url, stream=True, is_async=True)

    async def read_first_event():
        return await anext(await call())

    server.gate.clear()
    with cachebill.record(path):
        asyncio.run(read_first_event())
    assert [call.has_usage for call in read_logs(path).calls] == [False]


@pytest.mark.parametrize("text", [False, True])
def test_record_bills_stream_once_when_it_outlives_block(server, path, text):
    with cachebill.record(path, text=text):
        stream = prepare_claude_call(server.url, stream=True)()
    list(stream)
    assert [call.usage for call in read_logs(path).calls] == [EXPECTED_USAGE]


def test_record_bills_retry_once_and_counts_failures(server, path):
    server.failures = [429, 500]
    with cachebill.record(path):
        prepare_chat_call(server.url, stream=False)()
    log = read_logs(path)
    assert ([call.usage for call in log.calls], log.skipped) == ([EXPECTED_USAGE], 2)
    assert "HTTP 429" in log.problems[0].message
    assert cachebill.bill(path).complete
    assert cachebill.check(path, max_cost=1)


def test_record_bills_calls_without_messages(server, path):
    client = openai.OpenAI(base_url=server.url, api_key=CREDENTIAL)
    with cachebill.record(path):
        client.responses.create(prompt={"id": "pmpt_1", "variables": {"fruit": "Quince"}})
        client.responses.compact(model="gpt-5.6-terra", input=MESSAGES)
        client.post("/completions", body={"model": "gpt-5.6-terra", "prompt": "Quince"}, cast_to=object)
    assert [call.usage for call in read_logs(path).calls] == [EXPECTED_USAGE] * 3
    assert "Quince" not in path.read_text()


def test_record_propagates_http_error(server, path):
    server.failures = [400]
    with cachebill.record(path, text=True), pytest.raises(anthropic.BadRequestError):
        prepare_claude_call(server.url, stream=False)()
    assert json.loads(path.read_text()) == {"cachebill": 2, "failed": 400}


def test_record_keeps_timed_out_call_without_usage(server, path):
    server.gate.clear()
    with cachebill.record(path), pytest.raises(openai.APITimeoutError):
        prepare_chat_call(server.url, stream=False, timeout=0.2, max_retries=0)()
    assert [call.has_usage for call in read_logs(path).calls] == [False]
