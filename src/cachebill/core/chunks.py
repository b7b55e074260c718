"""Content-defined chunks, which locate a change inside a block without its text."""

import re
from functools import cache

from cachebill.core.call import compute_digest
from cachebill.core.prompt import Block, Chunk

_INITIAL_CHUNK_SIZE = 64
_CHUNKS_PER_SIZE = 24
_HASH_MULTIPLIER = 0x9E3779B97F4A7C15F39CC0605CEDC835


def get_chunks(block: Block) -> tuple[Chunk, ...]:
    """Return the chunks of a block, whether or not its text was kept. Images and documents have none."""
    if not block.chunks and block.text:
        block.chunks = split_into_chunks(block.text)
    return block.chunks


def split_into_chunks(text: str) -> tuple[Chunk, ...]:
    """Return about 60 chunks for 24,000 characters, and 18 more each time the length is multiplied by four.

    Chunks grow with their offset, not with the length of the text, so texts that begin alike are split alike. The
    last is split finely again, since a timestamp or a name sits at the end of a prompt as often as at its start.
    """
    # One long multiplication is a rolling hash at C speed: each byte of the product mixes the 16 characters before it.
    length, low_bytes = len(text), text.encode() if text.isascii() else text.encode("utf-32-le", "surrogatepass")[::4]
    hashes = (int.from_bytes(low_bytes, "little") * _HASH_MULTIPLIER).to_bytes(length + 16, "little")
    chunks, start, size, is_at_end = [], 0, _INITIAL_CHUNK_SIZE, False
    while start < length:
        if start >= _CHUNKS_PER_SIZE * size and not is_at_end:
            size *= 4
        for pattern in _compile_boundary_patterns(size):
            if match := pattern.search(hashes, start + size // 2, start + 3 * size):
                break
        end = match.start() if match else start + size
        if end >= length:
            end = length
            if size > _INITIAL_CHUNK_SIZE:
                size, is_at_end = size // 4, True
                continue
        chunks.append(Chunk(compute_digest(text[start:end]), end - start))
        start = end
    return tuple(chunks)


@cache
def _compile_boundary_patterns(size: int) -> list[re.Pattern[bytes]]:
    """Return patterns for ever commoner hashes, since repetitive text may have no rare one in range."""
    zero_counts = (divmod(zero_bits, 8) for zero_bits in range(min(size.bit_length() - 2, 16), 0, -1))
    return [re.compile(rb"\x00" * byte_count + rb"[\x00-\x%02x]" % (0xFF >> bits)) for byte_count, bits in zero_counts]
