"""Calls as readers produce them, in packed chunks that are cheap to send and to store. It does not import Polars."""

from array import array
from collections.abc import Hashable, Iterable, Sequence
from itertools import islice
from struct import pack
from typing import TYPE_CHECKING, Any

from msgspec import Struct
from msgspec.structs import astuple, replace

from cachebill.core.call import Call, Detail, Endpoint, Labels
from cachebill.core.prompt import Prompt
from cachebill.core.tree import PrefixTree, renumber_prompt
from cachebill.core.usage import Usage

if TYPE_CHECKING:
    from cachebill.core.calls import CallTable

TYPE_CODES = {
    "time": "d",
    "endpoint_id": "I",
    "labels_id": "I",
    **dict.fromkeys(Usage.__struct_fields__, "q"),
    "file": "I",
    "line": "I",
    "response_id": "Q",
    "request_digest": "Q",
    "duration": "d",
    "has_usage": "B",
    "detail_id": "I",
}
"""The `array` type code of each of `CallChunk.columns`."""
TERMINATOR = "\uffff"
"""Ends each string of a packed column. It is a noncharacter, which Unicode reserves for such uses."""

_CHUNK_SIZE = 8192


class CallChunk(Struct, frozen=True, gc=False):
    """Consecutive calls by column. Its ids, and the column `file`, are indexes into its own lists."""

    row_count: int
    columns: dict[str, bytes]
    endpoints: list[Endpoint]
    files: list[str]
    details: list[Detail | None]
    shared_labels: list[Labels]
    """Without `session` and `user`."""
    shared_ids: bytes
    """By `labels_id`, as are `sessions` and `users`: an index into `shared_labels`."""
    sessions: bytes
    users: bytes
    logged_costs: bytes
    """By row, in dollars. Empty if no call has one."""
    prompts: list[Prompt | None]
    """By row. Empty if no call has one."""
    line_offset: int = 0
    """Added to each line."""

    @property
    def has_users(self) -> bool:
        return bool(self.users.replace(TERMINATOR.encode(), b""))


class CallBuffer:
    """An append-only sequence of calls, and the tree of their prompts. `encode_calls` turns it into a table."""

    def __init__(self, calls: Iterable[Call] = (), tree: PrefixTree | None = None) -> None:
        self.tree = PrefixTree() if tree is None else tree
        self.chunks: list[CallChunk | CallTable] = []
        """A reader that uses Polars appends tables."""
        self.extend(calls)

    def __len__(self) -> int:
        return sum(chunk.row_count if isinstance(chunk, CallChunk) else len(chunk) for chunk in self.chunks)

    def extend(self, calls: Iterable[Call]) -> None:
        """Append calls whose prompts are in this buffer's tree, starting a new chunk."""
        iterator = iter(calls)
        while batch := list(islice(iterator, _CHUNK_SIZE)):  # `batched` would allocate a full batch for a short file.
            self.chunks.append(_pack_calls(batch))

    def merge(self, other: CallBuffer, line_offset: int = 0) -> None:
        """Append the calls of a buffer that has a tree of its own. `line_offset` is for a byte range of JSON Lines."""
        node_numbers = None
        if len(self.tree) == 1:
            self.tree = other.tree
        elif len(other.tree) > 1 and other.tree is not self.tree:
            node_numbers = self.tree.merge_tree(other.tree)
        for chunk in other.chunks:
            if isinstance(chunk, CallChunk):
                prompts = chunk.prompts
                if node_numbers is not None:
                    prompts = [prompt and renumber_prompt(prompt, node_numbers) for prompt in prompts]
                self.chunks.append(replace(chunk, prompts=prompts, line_offset=chunk.line_offset + line_offset))
            else:
                self.chunks.append(chunk)


def remove_ids(labels: Labels) -> Labels:
    """Return the labels that many calls share: all but `session` and `user`, which may differ on every call."""
    return replace(labels, session="", user="")


def intern_records[T: Hashable](records: Sequence[T]) -> tuple[array[int], list[T]]:
    """Return the id of each of `records`, and the distinct records by id."""
    if records and records[0] is records[-1] and records.count(records[0]) == len(records):  # It hashes nothing.
        return array("I", [0]) * len(records), [records[0]]
    ids: dict[T, int] = {}
    return array("I", [ids.setdefault(record, len(ids)) for record in records]), list(ids)


def pack_strings(strings: Iterable[str]) -> bytes:
    """Return `strings` in UTF-8, each followed by `TERMINATOR`. That character and lone surrogates become `?`."""
    return TERMINATOR.join([*[text.replace(TERMINATOR, "?") for text in strings], ""]).encode(errors="replace")


def _transpose_structs(structs: Sequence[Struct]) -> dict[str, Any]:
    """Return the list of each field's values, by name."""
    names, values = structs[0].__struct_fields__, list[object]()
    for struct in structs:
        values += astuple(struct)
    return {name: values[index :: len(names)] for index, name in enumerate(names)}


def _pack_calls(calls: Sequence[Call]) -> CallChunk:
    columns = _transpose_structs(calls)
    columns |= _transpose_structs(columns["usage"])
    columns["detail_id"], details = intern_records(columns["detail"])
    columns["endpoint_id"], endpoints = intern_records(columns["endpoint"])
    columns["file"], files = intern_records(columns["file"])
    columns["labels_id"], all_labels = intern_records(columns["labels"])
    shared_ids, shared_labels = intern_records(list(map(remove_ids, all_labels)))
    return CallChunk(
        row_count=len(calls),
        columns={name: pack(f"{len(calls)}{type_code}", *columns[name]) for name, type_code in TYPE_CODES.items()},
        endpoints=endpoints,
        files=files,
        details=details,
        shared_labels=shared_labels,
        shared_ids=shared_ids.tobytes(),
        sessions=pack_strings([labels.session for labels in all_labels]),
        users=pack_strings([labels.user for labels in all_labels]),
        logged_costs=pack_strings(columns["logged_usd"]) if any(columns["logged_usd"]) else b"",
        prompts=columns["prompt"] if any(columns["prompt"]) else [],
    )
