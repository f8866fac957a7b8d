"""Content hashes, which name everything that is stored or drawn at random."""

import hashlib
import json
import random
from pathlib import Path


def key_of(*parts: object) -> str:
    """Return a hash of JSON values that is the same in every process and on every machine."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]


def file_key(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


def rng_for(*parts: object) -> random.Random:
    """Return a generator that depends on `parts` alone, so that no draw disturbs another."""
    return random.Random(key_of(*parts))
