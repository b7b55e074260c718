"""A prompt as a cache sees it: blocks in render order, and the breakpoints on them."""

from typing import Literal

from msgspec import Struct

Kind = Literal["setting", "tool", "text", "image", "document", "thinking", "tool_use", "tool_result", "other"]
Role = Literal["", "system", "user", "assistant", "tool"]
MAX_PROMPT_TOKENS = 500_000_000
"""A larger estimate is refused, so that it fits the replay's 32-bit columns in any tokenizer."""


class Chunk(Struct, frozen=True, gc=False, array_like=True):
    """A content-defined range of a block's text. An edit changes only the chunks that it touches."""

    digest: int
    characters: int


class Block(Struct, gc=False):
    """One tool, content part or prefix setting. No digest depends on what comes before it, or on markers or on the
    logger's whitespace and escaping.
    """

    key: int
    """Its identity in the tree: `content`, `role` and `starts_message` together."""
    content: int
    unordered: int
    """As `content`, with the keys of all JSON sorted."""
    kind: Kind
    role: Role
    """`system` covers developer messages and instructions. Tools and settings have none."""
    starts_message: bool
    """It is the first block of a message, so the block before it ends one."""
    tokens: int
    """An estimate that favors no tokenizer. A replay scales it to the logged prompt size."""
    name: str = ""
    """The name of a setting or tool."""
    fields: tuple[tuple[str, int], ...] = ()
    """For a tool, the path and digest of each field, such as `description`."""
    chunks: tuple[Chunk, ...] = ()
    """Computed from `text` when first needed: use `core.chunks.get_chunks`."""
    text: str | None = None
    """Kept within a memory budget, to locate a change to the character. Never shown unless the user asks."""


def is_static_block(block: Block) -> bool:
    """Return whether `block` is a setting, a tool or system text, which precede the messages."""
    return block.role in ("", "system")


class NodeBreakpoint(Struct, frozen=True, gc=False, array_like=True):
    """An explicit breakpoint at the end of a node, for the short TTL or the long one."""

    node: int
    has_long_ttl: bool = False


class BreakpointError(Struct, frozen=True, gc=False):
    """A marker that the provider refuses or ignores."""

    json_path: str
    message: str
    is_refused: bool
    """The provider would refuse the request; otherwise it ignores the marker."""


class Prompt(Struct, frozen=True, gc=False):
    """A leaf of the prefix tree and what the request asked of the cache."""

    leaf: int
    breakpoints: tuple[NodeBreakpoint, ...] = ()
    """Those that this host reads, in render order."""
    has_automatic_breakpoint: bool = False
    """The provider places the last breakpoint: a top-level `cache_control`, or OpenAI's implicit mode."""
    has_long_ttl: bool = False
    """The request as a whole asks for the long TTL, or for `24h` retention."""
    is_prewarm: bool = False
    breakpoint_errors: tuple[BreakpointError, ...] = ()
    previous_response_id: int = 0
    """The digest of `previous_response_id`: the blocks follow that call's prompt and response."""
    explicit_cache: str = ""
    """The explicit cache that holds the start of this prompt: Gemini's `cachedContent`."""
    is_trace: bool = False
    """From a block-hash trace: nodes have no `Block`, and the call's usage gives sizes but no cache counts."""
    model: str = ""
    """The model that the request named, when the response names another."""
    json_paths_id: int = 0
    """The JSON path of each block, as a sequence in the tree's `json_paths`. A trace has none."""

    @property
    def has_breakpoint(self) -> bool:
        return bool(self.breakpoints) or self.has_automatic_breakpoint

    @property
    def refusal(self) -> BreakpointError | None:
        """The first error for which the provider would refuse the request."""
        return next((error for error in self.breakpoint_errors if error.is_refused), None)
