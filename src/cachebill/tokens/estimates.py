"""Token estimates that need no tokenizer: for the millions of text blocks in a log, and for base64 media."""

import base64
import re
import string

MESSAGE_TOKENS = 4
"""The role and the delimiters around a message."""
IMAGE_TOKENS = 1100
PAGE_TOKENS = 1500
"""A provider reads a PDF page as its text and as an image."""

_PDF_PAGE = re.compile(rb"/Type\s*/Page\b")
_BYTES_PER_PAGE = 60_000

_CLASSES = {
    " ": b"",
    "a": string.ascii_letters.encode(),
    "0": string.digits.encode(),
    ".": string.punctuation.encode(),
    "\n": b"\r\n",
    "2": bytes(range(0xC0, 0xE0)),
    "3": bytes(range(0xE0, 0xF0)),
    "4": bytes(range(0xF0, 0x100)),
}
"""The bytes of each class: a letter, a digit, punctuation, or the start of a character of 2, 3 or 4 bytes."""
_CLASS_NUMBERS = bytes(
    next((number for number, members in enumerate(_CLASSES.values()) if byte in members), 0) for byte in range(256)
)

_WEIGHTS = {
    b"a": 0.11,
    b" a": 0.55,
    b".a": 0.96,
    b"0a": 0.67,
    b"0": 0.22,
    b" 0": 1.92,
    b".0": 2.01,
    b"a0": 1.06,
    b".": 0.13,
    b" .": 0.94,
    b"\n": 1.3,
    b"2": 0.3,
    b"3": 0.97,
    b"4": 2.17,
}
"""Tokens for each pattern of classes: a least-squares fit to o200k on prose, code, JSON and several scripts."""
_DIGITS = bytes.maketrans("".join(_CLASSES).encode(), b"01234567")
_TERMS = [(weight, len(pattern) - 1, int(pattern.translate(_DIGITS), 8)) for pattern, weight in _WEIGHTS.items()]
"""Each weight, with its pattern's length minus one and its code: the class numbers as octal digits."""
_UNWEIGHTED_PAIRS = bytes({*range(256)} - {code for _, is_pair, code in _TERMS if is_pair})

_SAMPLE_COUNT = 32
_SAMPLE_CHARACTERS = 1024


def estimate_token_count(text: str) -> int:
    """Return an estimate of the o200k token count. Long text is sampled."""
    stride, sample = len(text) // _SAMPLE_COUNT, text
    if stride > _SAMPLE_CHARACTERS:
        sample = "".join(text[start : start + _SAMPLE_CHARACTERS] for start in range(0, len(text), stride))
    classes = sample.encode(errors="surrogatepass").translate(_CLASS_NUMBERS)
    # Counting one byte is many times faster than counting two, and one multiplication gives the code of every pair.
    pairs = (int.from_bytes(classes, "little") * (256 * len(_CLASSES) + 1)).to_bytes(len(classes) + 1, "little")
    codes = classes, pairs.translate(None, _UNWEIGHTED_PAIRS)
    # Most texts lack most classes, and `in` is many times faster than `count`.
    tokens = sum([weight * codes[index].count(code) for weight, index, code in _TERMS if code in codes[index]])
    return max(round(tokens * len(text) / len(sample)), 1) if text else 0


def estimate_document_tokens(encoded: str) -> int:
    """Return the tokens of a base64 file: by page count for a PDF, else by size. A file reference is one page."""
    try:
        data = base64.b64decode(encoded.rpartition(",")[2].replace("-", "+").replace("_", "/"))  # Either alphabet.
    except ValueError:
        data = b""
    if data.startswith(b"%PDF"):
        return PAGE_TOKENS * (len(_PDF_PAGE.findall(data)) or len(data) // _BYTES_PER_PAGE + 1)
    if data and b"\0" not in data:
        return len(data) // 4 + 1
    return PAGE_TOKENS * (len(data) // _BYTES_PER_PAGE + 1)
