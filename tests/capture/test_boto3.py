"""boto3, aiobotocore and requests against a loopback server."""

import asyncio
import io
import json
from contextlib import closing

import aiobotocore.session
import boto3
import pytest
import requests
from botocore.config import Config
from botocore.exceptions import ClientError

import cachebill
from cachebill.core.usage import Usage
from cachebill.logs.reading import read_logs
from tests.loopback import ANSWER

EXPECTED_USAGE = Usage(uncached=100, read=1900, output=7)
MODEL_ID = "global.anthropic.claude-sonnet-5"
CREDENTIAL = "not-a-real-credential"
CLIENT_OPTIONS = {"region_name": "us-east-1", "aws_access_key_id": CREDENTIAL, "aws_secret_access_key": CREDENTIAL}
CONVERSE_REQUEST = {
    "modelId": MODEL_ID,
    "system": [{"text": "Be brief."}, {"cachePoint": {"type": "default"}}],
    "messages": [{"role": "user", "content": [{"text": "Quince jam"}]}],
}
INVOKE_BODY = json.dumps(
    {
        "anthropic_version": "bedrock-2023-05-31",
        "system": [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}],
        "messages": [{"role": "user", "content": "Quince jam"}],
    }
)


@pytest.fixture
def client(server):
    config = Config(retries={"total_max_attempts": 1})
    with closing(boto3.client("bedrock-runtime", endpoint_url=server.url, config=config, **CLIENT_OPTIONS)) as client:
        yield client


def call_converse(client):
    assert client.converse(**CONVERSE_REQUEST)["output"]["message"]["content"] == [{"text": ANSWER}]


def call_converse_stream(client):
    assert [*client.converse_stream(**CONVERSE_REQUEST)["stream"]][-1]["metadata"]["usage"]["outputTokens"] == 7


def call_invoke_model(client):
    assert ANSWER.encode() in client.invoke_model(modelId=MODEL_ID, body=INVOKE_BODY)["body"].read()


def call_invoke_model_with_file(client):
    body = client.invoke_model(modelId=MODEL_ID, body=io.BytesIO(INVOKE_BODY.encode()))["body"]
    assert ANSWER.encode() in b"".join(body.iter_chunks(16))


def call_invoke_model_stream(client):
    assert len([*client.invoke_model_with_response_stream(modelId=MODEL_ID, body=INVOKE_BODY)["body"]]) == 3


@pytest.mark.parametrize("is_chunked", [False, True], ids=["unchunked", "chunked"])
@pytest.mark.parametrize(
    "call_model",
    [call_converse, call_converse_stream, call_invoke_model, call_invoke_model_with_file, call_invoke_model_stream],
)
def test_record_captures_boto3_call(server, client, path, call_model, is_chunked):
    server.is_chunked = is_chunked
    with cachebill.record(path), cachebill.record(path.with_name("text"), text=True):
        call_model(client)
    for file in (path, path.with_name("text")):
        log = read_logs(file)
        (call,) = log.calls
        assert (call.usage, call.labels.framework, log.problems, log.gaps) == (EXPECTED_USAGE, "boto3", [], {})
        assert "claude-sonnet-5" in call.endpoint.model
        assert [
            log.calls.tree.get_json_path(call.prompt, breakpoint.node) for breakpoint in call.prompt.breakpoints
        ] == ["system[0]"]
        assert CREDENTIAL not in file.read_text()


def test_record_does_not_delay_boto3_stream_and_keeps_abandoned_call(server, client, path):
    server.is_chunked = True
    server.gate.clear()
    with cachebill.record(path), closing(client.converse_stream(**CONVERSE_REQUEST)["stream"]) as stream:
        assert "messageStart" in next(iter(stream))
    assert not server.has_gate_timed_out
    assert [call.has_usage for call in read_logs(path).calls] == [False]


def test_record_stores_only_status_of_boto3_error(server, client, path):
    server.failures = [429]
    with cachebill.record(path), pytest.raises(ClientError):
        call_converse(client)
    assert json.loads(path.read_text()) == {"cachebill": 2, "failed": 429}


def test_record_captures_aiobotocore_calls(server, path):
    async def call_model():
        session = aiobotocore.session.get_session()
        async with session.create_client("bedrock-runtime", endpoint_url=server.url, **CLIENT_OPTIONS) as client:
            await client.converse(**CONVERSE_REQUEST)
            assert [event async for event in (await client.converse_stream(**CONVERSE_REQUEST))["stream"]]

    with cachebill.record(path):
        asyncio.run(call_model())
    assert [call.usage for call in read_logs(path).calls] == [EXPECTED_USAGE] * 2


@pytest.mark.parametrize("stream", [False, True])
def test_record_captures_compressed_requests_call(server, path, stream):
    server.is_compressed = True
    body = {"model": "claude-sonnet-5", "messages": [{"role": "user", "content": "Quince jam"}], "stream": stream}
    with cachebill.record(path):
        assert [*requests.post(f"{server.url}/v1/messages", json=body, stream=stream).iter_lines()]
    assert [call.usage for call in read_logs(path).calls] == [EXPECTED_USAGE]
