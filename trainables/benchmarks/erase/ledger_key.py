"""The ledger's key: a file outside the folder, without which none of its hashes can be read or computed."""

import base64
import hashlib
import json
import secrets
from pathlib import Path
from typing import Any

from cryptography.fernet import Fernet, InvalidToken

from trainables.errors import InputError
from trainables.files import atomic_write, user_config

KEY_VARIABLE = "SWEEPER_LEDGER_KEY"  # names the key's file for any command
_MIN_BYTES = 16
_BLOCK = 4096  # what is sealed is filled up to a multiple of this, so that its size tells nothing of a value


def key_path(name: str) -> Path:
    """Return where a key lies. A bare name is in the configuration folder of whoever runs the command."""
    return Path(name) if Path(name).is_absolute() else user_config() / name


def check_place(key: Path, folder: Path) -> None:
    if key.resolve().is_relative_to(folder.resolve()):
        raise InputError(
            f"The ledger's key, {key}, is inside {folder}, so whoever gets the folder would have it too. "
            "Name a place outside with --ledger-key."
        )


def check_first_key(key: Path, folder: Path) -> None:
    """Refuse a file that the user names for a ledger that has no key yet. It need not exist."""
    check_place(key, folder)
    if key.exists():
        _cipher(key)
    elif "working_dir_files" in key.parts:
        raise InputError(
            "--ledger-key: a new key would land in this Ray job's temporary folder, which Ray deletes. "
            "Give an absolute path on storage that lasts."
        )


def first_key(given: Path | None, folder: Path) -> str:
    """Return the name of the key for a ledger that has none yet, and make it unless it is there."""
    # Each folder has its own, so that putting one back from a backup cannot overwrite another's.
    name = str(given or f"ledger-{secrets.token_hex(8)}.key")
    key = key_path(name)
    check_first_key(key, folder)
    if not key.exists():
        with atomic_write(key) as new:
            new.touch(mode=0o600)
            new.write_text(secrets.token_hex(32) + "\n")
    return name


def seal(content: object, key: Path) -> str:
    text = json.dumps(content)
    filling = " " * (-len(text) % _BLOCK)
    return _cipher(key).encrypt((text + filling).encode()).decode()


def unseal(sealed: str, key: Path) -> Any:
    try:
        return json.loads(_cipher(key).decrypt(sealed))
    except InvalidToken:
        raise InputError(
            f"{key} is not this ledger's key, or the ledger is damaged. Name the right key with "
            f"`sweeper erase --ledger-key` or {KEY_VARIABLE}, or restore the ledger from a backup."
        ) from None


def _cipher(key: Path) -> Fernet:
    if not key.is_file():
        raise InputError(
            f"The ledger's key, {key}, is missing or is no file. Without it, a request could train the people of "
            f"earlier ones back in. Put it back, or name its place with `sweeper erase --ledger-key` or {KEY_VARIABLE}."
        )
    secret = key.read_bytes().strip()  # a copy from a password manager may have lost its line end
    if len(secret) < _MIN_BYTES:
        raise InputError(
            f"{key} is too short for a ledger's key, which has at least {_MIN_BYTES} random bytes."
        )
    return Fernet(base64.urlsafe_b64encode(hashlib.sha256(secret).digest()))
