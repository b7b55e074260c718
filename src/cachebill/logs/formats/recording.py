"""The files that `cachebill.record` writes: lines of prompt fingerprints, or exchanges with their bodies."""

import re
from array import array
from codecs import BOM_UTF8
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import msgspec
from msgspec.structs import astuple, replace

from cachebill.core.call import Call, Detail, compute_digest
from cachebill.core.json_paths import NO_JSON_PATHS
from cachebill.core.problems import BadRowError, FailedCallError, Gap
from cachebill.core.prompt import MAX_PROMPT_TOKENS, Prompt
from cachebill.core.tree import ROOT, NodeNumbers, PrefixTree, renumber_prompt
from cachebill.logs.exchanges import report_missing_output, report_usage
from cachebill.logs.formats.exchange import ExchangeReader
from cachebill.logs.formats.recording_schema import (
    FORMAT_VERSION,
    LOSS_MARKER_LINE,
    FingerprintLine,
    StoredChain,
    StoredKeys,
    TextLine,
)
from cachebill.logs.reader import ParseContext, Reader
from cachebill.providers.response import build_failed_call_error
from cachebill.providers.usage.counts import MAX_TOKENS

LOST_CALLS_GAP = Gap(
    "the calls that the recorder could not write",
    "The application's `cachebill` logger has the cause, such as a full disk.",
)
_LINE_START = re.compile(rb'(?=\{"cachebill":\d+,"(?:lost|failed)":)')
_MAX_PROMPT_BLOCKS = 500_000
"""More than any context window holds. A line can repeat earlier nodes, so its own length is no limit."""


class RecordingReader(Reader):
    is_splittable = False

    def __init__(self, context: ParseContext) -> None:
        super().__init__(context)
        self._exchange_reader = ExchangeReader(context)
        self._decoders_by_writer: defaultdict[str, _PromptDecoder] = defaultdict(lambda: _PromptDecoder(context.tree))
        self._calls_by_stream: dict[str, Call] = {}

    @staticmethod
    def matches_format(row: dict[str, Any]) -> bool:
        return isinstance(row.get("cachebill"), int)

    def read(self, row: bytes) -> Iterable[Call]:
        try:
            return self._read_line(row)
        except msgspec.DecodeError:
            parts = [part for part in _LINE_START.split(row) if part.removeprefix(BOM_UTF8).strip()]
            if parts in ([], [row]):
                raise
            # A file that a kill or a crash left without a final newline was concatenated with another.
            return self.context.read_items(parts, self._read_line)

    def flush_calls(self) -> Iterable[Call]:
        return self._calls_by_stream.values()

    def _read_line(self, row: bytes) -> Iterable[Call]:
        header = msgspec.json.decode(row, type=TextLine)
        if header.cachebill > FORMAT_VERSION:
            raise BadRowError(
                f"the recording has format version {header.cachebill}, and this release reads up to "
                f"{FORMAT_VERSION}: upgrade cachebill"
            )
        if header.lost:
            self.context.report_gap(LOST_CALLS_GAP.subject, LOST_CALLS_GAP.remedy)
            if bytes(row).strip() == LOSS_MARKER_LINE:
                return ()
        if header.failed:
            raise build_failed_call_error(f"HTTP {header.failed}")
        call = self._read_fingerprint_line(row) if header.key else self._read_text_line(row, header)
        self._register_key(header.key or header.redaction_key)
        if not header.stream:
            return (call,)
        # After a rotation, the stream's other line is in another file, and either may lack the response's id.
        stream_digest = compute_digest(f"stream/{header.stream}")
        if call.response_id and call.has_usage:
            self.context.links.append((stream_digest, call.response_id))
        call.response_id = call.response_id or stream_digest
        earlier = self._calls_by_stream.get(header.stream)
        self.context.duplicates += earlier is not None
        if not earlier or call.duration >= earlier.duration:  # An older copy of the file may follow a newer one.
            self._calls_by_stream[header.stream] = replace(call, line=self.context.line)
        return ()

    def _register_key(self, key_id: str) -> None:
        """Track the keys in use, unless only a bill is needed: usage does not depend on the key."""
        if key_id and self.context.settings.reads_prompts:
            self.context.fingerprint_keys.setdefault(key_id, (self.context.file, self.context.line))

    def _read_text_line(self, row: bytes, line: TextLine) -> Call:
        """Return the call, without usage if the response is invalid: the request to a mock can still be checked."""
        try:
            (call,) = self._exchange_reader.read(row)
        except FailedCallError:
            raise
        except BadRowError as error:
            fields = msgspec.json.decode(row, type=dict[str, msgspec.Raw])
            (call,) = self._exchange_reader.read(msgspec.json.encode(fields | {"response": None}))
            self.context.report_problem(f"{error}; the call is kept without its usage")
        beta_headers = line.beta_headers or call.labels.beta_headers
        call.labels = replace(call.labels, framework=line.framework, beta_headers=beta_headers)
        return call

    def _read_fingerprint_line(self, row: bytes) -> Call:
        line = msgspec.json.decode(row, type=FingerprintLine)
        _validate_ranges(line)
        self.context.notices.update(line.notices)
        for message in line.problems:
            self.context.report_problem(message)
        if line.lacks_output:
            report_missing_output(self.context)
        call = line.call.to_call()
        report_usage(self.context, call)
        if call.prompt and call.prompt.explicit_cache:
            call.detail = replace(call.detail or Detail(), explicit_cache=call.prompt.explicit_cache)
        prompt, call.prompt = call.prompt, None
        if self.context.settings.reads_prompts:
            decoder = self._decoders_by_writer[line.writer]
            decoder.add_line(line)
            call.prompt = prompt and decoder.resolve_prompt(prompt, line.path_leaf)
            if prompt and not call.prompt:
                self.context.report_problem(
                    "its prompt depends on a line that is not in this file; the call is kept without it"
                )
        return call


class _PromptDecoder:
    """Adds the nodes and JSON paths of one writer's lines to a tree. Those that refer to a missing line are skipped."""

    def __init__(self, tree: PrefixTree) -> None:
        self._tree, self._node_numbers = tree, NodeNumbers()
        self._json_paths = {ROOT: (NO_JSON_PATHS, 0)}
        """By the writer's number: the id of a sequence of JSON paths, and its length."""

    def add_line(self, line: FingerprintLine) -> None:
        for block in line.blocks:
            if block.key not in self._tree.blocks:
                self._tree.blocks[block.key] = block.to_block()
        for chain, path_chain in (*line.iter_version_1_chains(), (line.chain, line.path_chain)):
            if chain:
                with suppress(LookupError):
                    self._add_nodes(chain)
            if path_chain and path_chain.parent in self._json_paths:
                sequence_id, length = self._json_paths[path_chain.parent]
                for number, json_path in enumerate(path_chain.items, path_chain.first):
                    sequence_id, length = self._tree.json_paths.append(sequence_id, json_path), length + 1
                    self._json_paths[number] = sequence_id, length

    def resolve_prompt(self, prompt: Prompt, path_leaf: int | None) -> Prompt | None:
        """Return `prompt` with the tree's node numbers, or None if it refers to a missing line."""
        tree = self._tree
        try:
            json_paths_id, path_count = self._json_paths[prompt.leaf if path_leaf is None else path_leaf]
            prompt = replace(renumber_prompt(prompt, self._node_numbers), json_paths_id=json_paths_id)
        except LookupError:
            return None
        nodes = [breakpoint.node for breakpoint in prompt.breakpoints]
        if path_count != tree.get_depth(prompt.leaf) or not all(tree.is_on_path(node, prompt.leaf) for node in nodes):
            raise BadRowError("the JSON paths or breakpoints do not fit the prompt: the line has been altered")
        if tree.token_offsets[prompt.leaf] > MAX_PROMPT_TOKENS:
            raise BadRowError(f"the prompt has more than {MAX_PROMPT_TOKENS:,} tokens: the line has been altered")
        return prompt

    def _add_nodes(self, chain: StoredChain[StoredKeys]) -> None:
        tree, numbers, keys = self._tree, self._node_numbers, array("Q")
        parent = numbers[chain.parent]
        max_key_count = _MAX_PROMPT_BLOCKS - tree.get_depth(parent)
        for item in chain.items:
            if isinstance(item, int):
                keys.append(tree.blocks[item].key)
            else:
                keys += tree.get_keys(numbers[sum(item) - 1], tree.parents[numbers[item[0]]])
            if len(keys) > max_key_count:
                raise BadRowError(f"a prompt may have at most {_MAX_PROMPT_BLOCKS:,} blocks")
        numbers.add_path(chain.first, tree.add_keys(parent, keys))


def _validate_ranges(line: FingerprintLine) -> None:
    """Raise `BadRowError` for a number that does not fit its fixed-width column."""
    call = line.call
    counts = (*astuple(call.usage), call.time, *(block.tokens * _MAX_PROMPT_BLOCKS for block in line.blocks))
    digests = (call.id, call.request, *(block.key for block in line.blocks))
    if not all(0 <= count <= MAX_TOKENS for count in counts) or not all(0 <= value < 2**64 for value in digests):
        raise BadRowError("a count or a fingerprint is negative or too large: the line has been altered")
