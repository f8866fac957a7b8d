"""Tells an object store's address from a path, and checks it."""

from urllib.parse import urlsplit

from trainables.errors import InputError

_SCHEMES = ("s3", "gs", "gcs")


def is_address(text: str) -> bool:
    return "://" in text and not text.startswith("file://")


def require_plain_address(text: str) -> None:
    address = urlsplit(text)
    if "@" in text.partition("?")[0]:
        raise InputError(
            "An address may not hold credentials, which would reach logs. Put them in the environment."
        )
    if address.scheme not in _SCHEMES or not address.netloc:
        raise InputError(f"{text.partition('?')[0]} is no folder, and no s3:// or gs:// address of a bucket.")
