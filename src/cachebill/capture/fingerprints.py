"""Encoding exchanges as lines of keyed hashes, which hold no prompt text."""

import secrets
from functools import partial
from hashlib import blake2b
from itertools import count

import msgspec
from msgspec.structs import replace

from cachebill.capture.exchange import Exchange
from cachebill.core.call import Call, Detail, compute_digest
from cachebill.core.chunks import get_chunks
from cachebill.core.json_paths import NO_JSON_PATHS
from cachebill.core.node_store import Copy, NodeStore
from cachebill.core.problems import BadRowError
from cachebill.core.prompt import Block
from cachebill.core.tree import VisitedNodes, renumber_prompt
from cachebill.logs.exchanges import MISSING_OUTPUT_GAP, build_exchange_call
from cachebill.logs.formats.recording_schema import (
    FORMAT_VERSION,
    FingerprintLine,
    StoredBlock,
    StoredCall,
    StoredChain,
    StoredKeys,
    StoredPrompt,
)
from cachebill.logs.reader import ParseContext, ReadSettings
from cachebill.logs.rows import repair_json
from cachebill.providers.prompts import PromptReader

_MAX_NEW_ENTRIES = 20_000
_MAX_CALLS = 2_000
"""These limits bound an encoder's memory, and the number of prompts that depend on one line. An entry is a block or
a JSON path. Those of the first line do not count, since the next encoder would have to store them again."""

_PLAINTEXT_SETTINGS = ("effort", "verbosity", "speed", "thinking", "parallel_tool_calls", "images", "citations")
"""The provider defines their values. Other settings may contain a schema or a tool name."""
CHUNK_DIGEST_SHIFT = 24
"""The low bits of a chunk's keyed hash that are not stored."""


class KeyedHasher:
    """Produces hashes that cannot confirm a guess at their input without the key."""

    def __init__(self, key: bytes) -> None:
        self._hash = blake2b(key=key, digest_size=8)
        self.key_id = self.hash_text("key")

    def hash_digest(self, value: int) -> int:
        keyed_hash = self._hash.copy()
        keyed_hash.update(value.to_bytes(8))
        return int.from_bytes(keyed_hash.digest())

    def hash_text(self, text: str) -> str:
        """Return `#` and 12 hexadecimal digits, or an empty string for empty `text`."""
        return text and f"#{self.hash_digest(compute_digest(text)) >> 16:012x}"


class FingerprintEncoder:
    """Encodes only the new blocks and nodes of each prompt, so that a file grows linearly with a conversation."""

    def __init__(self, hasher: KeyedHasher, context: ParseContext | None = None) -> None:
        self._hasher = hasher
        self._writer_id = secrets.token_hex(8)
        self._context = context or ParseContext(ReadSettings())
        if not context:
            self._context.prompt_reader = PromptReader(self._context.tree, text_characters=0)
        self._stored_keys: dict[int, int] = {}
        """For each block that is already in the file, the keyed hash of its key."""
        self._nodes, self._number_offsets = NodeStore(), VisitedNodes(self._context.tree)
        """The nodes in the file, by their numbers there; and for each in the tree, that number less its depth."""
        self._path_numbers = {NO_JSON_PATHS: 0}
        """The number in the file of each sequence of JSON paths."""
        self._call_count = self._first_entry_count = 0

    @property
    def is_full(self) -> bool:
        return self._count_entries() - self._first_entry_count > _MAX_NEW_ENTRIES or self._call_count >= _MAX_CALLS

    def encode_line(self, exchange: Exchange, call: Call | None = None) -> bytes:
        """Return the line of `exchange`. `call` is its parse, if that was the latest one in the encoder's context."""
        self._call_count += 1
        call = replace(call or self._parse_call(exchange), time=exchange.time, duration=exchange.duration)
        if exchange.as_sent_usage or exchange.is_ping:
            call.detail = replace(
                call.detail or Detail(), as_sent_usage=exchange.as_sent_usage, is_ping=exchange.is_ping
            )
        call = self._hash_call(call)
        line = FingerprintLine(
            cachebill=FORMAT_VERSION,
            stream=exchange.stream_id,
            key=self._hasher.key_id,
            writer=self._writer_id,
            call=StoredCall.from_call(call),
            problems=[problem.message for problem in self._context.problems],
            notices=sorted(self._context.notices),
            lacks_output=MISSING_OUTPUT_GAP in self._context.gaps,
        )
        if prompt := call.prompt:
            line.blocks, line.chain = self._encode_nodes(prompt.leaf)
            line.path_chain = self._encode_json_paths(prompt.json_paths_id)
            line.path_leaf = self._path_numbers[prompt.json_paths_id]
            nodes = prompt.leaf, *(breakpoint.node for breakpoint in prompt.breakpoints)
            prompt = renumber_prompt(prompt, {node: self._get_node_number(node) for node in nodes})
            line.call = replace(line.call, prompt=StoredPrompt.from_prompt(prompt))
        self._first_entry_count = self._first_entry_count or self._count_entries()
        return msgspec.json.encode(line)

    def _encode_nodes(self, leaf: int) -> tuple[list[StoredBlock], StoredChain[StoredKeys] | None]:
        """Return the blocks and the nodes up to `leaf` that are not in the file yet."""
        tree, first_number = self._context.tree, len(self._nodes.keys)
        parent = self._number_offsets.find_deepest(leaf)
        if parent == leaf:
            return [], None
        self._number_offsets.add_path(leaf, first_number - tree.get_depth(parent) - 1)
        keys, blocks, items, position = tree.get_keys(leaf, parent), [], list[StoredKeys](), 0
        copies = self._nodes.append_nodes(keys, 0, tree.blocks)
        for start, end, source_number, _ in (*copies, Copy(len(keys), len(keys), 0, 0)):
            for key in keys[position:start]:
                if key not in self._stored_keys:
                    self._stored_keys[key] = self._hasher.hash_digest(key)
                    blocks.append(self._hash_block(tree.blocks[key]))
                items.append(self._stored_keys[key])
            items += [(source_number, end - start)] * (end > start)
            position = end
        return blocks, StoredChain(first_number, self._get_node_number(parent), items)

    def _encode_json_paths(self, json_paths_id: int) -> StoredChain[str] | None:
        """Return the JSON paths of a sequence that are not in the file yet."""
        numbers, first_number, new_paths, parent_id = self._path_numbers, len(self._path_numbers), {}, NO_JSON_PATHS
        for sequence_id, json_path in self._context.tree.json_paths.iter_reversed(json_paths_id):
            if sequence_id in numbers:
                parent_id = sequence_id
                break
            new_paths[sequence_id] = json_path
        numbers.update(zip(reversed(new_paths), count(first_number)))
        return StoredChain(first_number, numbers[parent_id], [*reversed(new_paths.values())]) if new_paths else None

    def _get_node_number(self, node: int) -> int:
        return self._number_offsets.get_value(node) + self._context.tree.get_depth(node)

    def _count_entries(self) -> int:
        return len(self._stored_keys) + len(self._path_numbers)

    def _parse_call(self, exchange: Exchange) -> Call:
        context, request = self._context, _repair_json(exchange.request)
        context.problems, context.notices, context.gaps = [], set(), {}
        parse = partial(build_exchange_call, context, request, url_or_provider=exchange.url, labels=exchange.labels)
        try:
            call = parse(exchange.response)
        except BadRowError as error:
            context.report_problem(f"{error}; the call is kept without its usage")
            call = parse("")
        return call

    def _hash_call(self, call: Call) -> Call:
        """Return `call` with its identifying values hashed. A cache key is often a user id."""
        hash_text, labels = self._hasher.hash_text, call.labels
        return replace(
            call,
            request_digest=self._hasher.hash_digest(call.request_digest) if call.request_digest else 0,
            labels=replace(labels, cache_key=hash_text(labels.cache_key), user=hash_text(labels.user)),
            prompt=call.prompt and replace(call.prompt, explicit_cache=hash_text(call.prompt.explicit_cache)),
        )

    def _hash_block(self, block: Block) -> StoredBlock:
        hash_digest, is_setting = self._hasher.hash_digest, block.kind == "setting"
        return StoredBlock(
            key=self._stored_keys[block.key],
            content=hash_digest(block.content),
            unordered=hash_digest(block.unordered),
            kind=block.kind,
            role=block.role,
            opens=block.starts_message,
            tokens=block.tokens,
            name=block.name if is_setting else self._hasher.hash_text(block.name),
            fields=tuple((json_path, hash_digest(value)) for json_path, value in block.fields),
            chunks=tuple(
                (hash_digest(chunk.digest) >> CHUNK_DIGEST_SHIFT, chunk.characters) for chunk in get_chunks(block)
            ),
            text=block.text if is_setting and block.name.endswith(_PLAINTEXT_SETTINGS) else None,
        )


def _repair_json(request: bytes) -> bytes:
    """Return `request` as strict JSON. Text that was truncated inside an emoji contains a lone surrogate."""
    try:
        msgspec.json.decode(request, type=msgspec.Raw)
    except msgspec.DecodeError:
        return repair_json(request) or request
    return request
