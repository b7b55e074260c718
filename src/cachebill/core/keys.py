"""The secret key of the hashes that stand for private text, in recordings and in exports."""

import os
from contextlib import suppress
from functools import cache
from hashlib import blake2b
from pathlib import Path
lazy import logging
lazy import secrets
lazy import tempfile


def load_key(key: str | bytes | None) -> bytes:
    """Return the hash key derived from `key`, else from CACHEBILL_KEY, else from this user's key file."""
    key = key or os.environ.get("CACHEBILL_KEY")
    key = key or _load_key_file(os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config"))
    return blake2b(os.fsencode(key), digest_size=32).digest()


@cache
def _load_key_file(config_directory: str) -> bytes:
    """Return the stored key, creating it on first use."""
    path, new_key = Path(config_directory, "cachebill", "key"), secrets.token_hex(32).encode()
    try:
        if not path.exists():
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            # Linking is atomic, so processes that start together agree on one key.
            with tempfile.NamedTemporaryFile(dir=path.parent, buffering=0) as file, suppress(FileExistsError):
                file.write(new_key)
                os.link(file.name, path)
        return path.read_bytes().strip() or new_key
    except OSError as error:
        logging.getLogger("cachebill").warning(
            "cachebill cannot store a key (%s). Set CACHEBILL_KEY to make processes comparable.", error
        )
        return new_key
