"""Volatile text, such as a timestamp or a user name above static content: finding it, and moving it to the end."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence

from msgspec import Struct

from cachebill.core.call import compute_digest
from cachebill.core.chunks import get_chunks
from cachebill.core.pages import get_pages
from cachebill.core.prompt import Block, Prompt
from cachebill.core.tree import ROOT, PrefixTree

MIN_VARIANTS = 3
"""Two variants are more likely an A/B test or a release, unless there are only two calls."""
MAX_VARIANTS = 60
_MIN_STATIC_FRACTION = 0.8
"""A chunk is static if this fraction of the variants has it; a block fits a template if it has this much of it."""
MOVED_JSON_PATH = "moved"


class LocatedBlock(Struct, frozen=True, gc=False):
    block: Block
    json_path: str


class _Template(Struct, frozen=True):
    """What the variants at one JSON path have in common."""

    chunk_digests: frozenset[int]
    static_block: Block | None
    """A block that stands for the common text. None if there is none."""


def collect_variants(tree: PrefixTree, branches: Iterable[tuple[Prompt, int]]) -> dict[str, list[Block]]:
    """Return, by JSON path, the distinct blocks before the first assistant turn.

    `branches` has each prompt in time order, with the deepest of its nodes that an earlier one has.
    A user turn that a sliding window brings to the front is history, and is not a variant.
    """
    opening_nodes = {ROOT}
    history_keys, history_pages = set[int](), set[bytes]()
    variants: dict[str, dict[int, Block]] = defaultdict(dict)
    for prompt, node in branches:
        while node in opening_nodes and (child := tree.find_child(node, prompt.leaf)):
            block = tree.get_block(child)
            if block.role == "assistant" or (block.role == "user" and block.key in history_keys):
                break
            opening_nodes.add(node := child)
            if block.kind in ("text", "tool"):
                blocks = variants[tree.get_json_path(prompt, node)]
                if len(blocks) < MAX_VARIANTS:
                    blocks[block.unordered] = block
        for page in get_pages(tree, tree.get_keys(prompt.leaf, node), tree.get_depth(node)):
            if page.keys not in history_pages:
                history_pages.add(page.keys)
                history_keys.update(block.key for block in page.blocks)
    return {json_path: list(blocks.values()) for json_path, blocks in variants.items()}


def find_volatile_paths(variants: Mapping[str, Sequence[Block]], prompt_count: int) -> tuple[list[str], list[str]]:
    """Return the JSON paths whose text changes between calls: those in the static prefix, and those in user turns."""
    min_variants = 2 if prompt_count == 2 else MIN_VARIANTS
    is_static = [len(blocks) < min_variants for blocks in variants.values()]
    prefix_paths, user_paths = [], []
    for index, (json_path, blocks) in enumerate(variants.items()):
        if is_static[index] or len({block.name for block in blocks}) > 1:
            continue
        if blocks[0].role != "user":
            prefix_paths.append(json_path)
        # The user's own words stay where they are, unless they are part of a template or static text follows them.
        elif _build_template(json_path, blocks).static_block or any(is_static[index:]):
            user_paths.append(json_path)
    return prefix_paths, user_paths


class VolatileTextMover:
    """Moves the changing part of the blocks at `json_paths` to the end of the prompt, and keeps it out of history."""

    def __init__(self, json_paths: Iterable[str], variants: Mapping[str, Sequence[Block]]) -> None:
        self._templates = {path: _build_template(path, variants.get(path, [])) for path in json_paths}
        self._fits_by_key: dict[int, bool] = {}

    def __call__(self, blocks: list[LocatedBlock]) -> list[LocatedBlock]:
        kept: list[LocatedBlock] = []
        moved: list[tuple[int, int]] = []
        for located in blocks:
            template = self._templates.get(located.json_path)
            if not template or not self._fits_template(located.block, template):
                kept.append(located)
            elif static_block := template.static_block:
                kept.append(LocatedBlock(static_block, located.json_path))
                moved.append((located.block.key, max(0, located.block.tokens - static_block.tokens)))
            else:
                moved.append((located.block.key, located.block.tokens))
        if not moved:
            return kept
        # A setting takes no breakpoint, so the moved text stays outside the cached prefix.
        key, token_count = compute_digest(f"moved {moved}"), sum(tokens for _, tokens in moved)
        return [*kept, LocatedBlock(Block(key, key, key, "setting", "", False, token_count), MOVED_JSON_PATH)]

    def _fits_template(self, block: Block, template: _Template) -> bool:
        if not template.static_block:
            return True
        if block.key not in self._fits_by_key:
            static_tokens = _count_static_tokens(block, template.chunk_digests)
            self._fits_by_key[block.key] = static_tokens >= _MIN_STATIC_FRACTION * template.static_block.tokens
        return self._fits_by_key[block.key]


def _build_template(json_path: str, variants: Sequence[Block]) -> _Template:
    if not variants:
        return _Template(frozenset(), None)
    counts = Counter(chunk.digest for block in variants for chunk in set(get_chunks(block)))
    common = frozenset(chunk for chunk, count in counts.items() if count >= _MIN_STATIC_FRACTION * len(variants))
    token_count = round(sum(_count_static_tokens(block, common) for block in variants) / len(variants))
    # A tree keeps the first block of each key, so the key covers every attribute.
    attributes = variants[0].kind, variants[0].role, variants[0].starts_message, token_count, variants[0].name
    key = compute_digest(f"static {json_path} {attributes} {sorted(common)}")
    return _Template(common, Block(key, key, key, *attributes) if token_count else None)


def _count_static_tokens(block: Block, chunk_digests: frozenset[int]) -> float:
    """Return an estimate of the tokens of `block` that lie in the chunks `chunk_digests`."""
    chunks = get_chunks(block)
    static_characters = sum(chunk.characters for chunk in chunks if chunk.digest in chunk_digests)
    return block.tokens * (static_characters / (sum(chunk.characters for chunk in chunks) or 1))
