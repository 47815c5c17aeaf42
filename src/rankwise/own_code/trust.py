"""Telling a user's own runs from those that somebody else sent.

A run's code is signed with a secret key in the user's home. Nothing in a run folder can make that signature, and it
still holds after the folder has been moved.
"""

import hashlib
import hmac
import json
import os
import secrets
import tempfile
from collections.abc import Iterable
from pathlib import Path

from rankwise.core.files import user_path
from rankwise.errors import ignore

KEY_BYTES = 32


def key_file() -> Path:
    """Return the path of the user's key."""
    state = os.environ.get("XDG_STATE_HOME") or "~/.local/state"
    return user_path(state) / "rankwise" / "key"


def sign(content: object) -> str | None:
    """Sign anything that JSON can hold. Return None if the user's home has no key and cannot get one."""
    if _read_key() is None:
        with ignore(OSError):
            _create_key(key_file())
    return _compute_signature(content)


def is_signed(content: object, signatures: Iterable[str]) -> bool:
    """Tell whether one of the signatures is this user's, for this content."""
    return _compute_signature(content) in list(signatures)


def _compute_signature(content: object) -> str | None:
    key = _read_key()
    if key is None:
        return None
    return hmac.new(key, json.dumps(content, sort_keys=True).encode(), hashlib.sha256).hexdigest()


def _read_key() -> bytes | None:
    with ignore(OSError):
        key = key_file().read_bytes()
        if len(key) >= KEY_BYTES:
            return key
    return None


def _create_key(file: Path) -> None:
    """Write a key that only the user can read. If several processes do this at once, the first one's key stays."""
    if not file.is_absolute():  # the user has no home
        return
    file.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=file.parent) as partial:
        partial.write(secrets.token_hex(KEY_BYTES))
        partial.flush()
        os.fsync(partial.fileno())
        os.link(partial.name, file)
