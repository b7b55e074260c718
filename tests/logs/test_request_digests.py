import json

import msgspec
from hypothesis import given, settings
from hypothesis import strategies as st
from xxhash import xxh3_64_intdigest

from cachebill.logs.request_digests import hash_request

SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text()
VALUES = st.recursive(
    SCALARS, lambda items: st.lists(items, max_size=3) | st.dictionaries(st.text(), items, max_size=3)
)


@settings(max_examples=60, derandomize=True)
@given(st.dictionaries(st.text(), VALUES, max_size=5), st.sampled_from([0, 10_000]))
def test_hash_request_is_digest_of_compact_json_however_logger_wrote_it(fields, padding_length):
    request = fields | {"messages": ["é" * padding_length, fields]}
    bodies = json.dumps(request), json.dumps(request, ensure_ascii=False, indent=2)
    assert {hash_request(body.encode()) for body in bodies} == {xxh3_64_intdigest(msgspec.json.encode(request))}
