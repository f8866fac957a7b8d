"""Brings a folder up to date: its ledger gets a key, and its evidence a record. Each step is whole or undone."""

from sweeper.erasing.closing import LEDGER
from sweeper.erasing.pending import Pending
from sweeper.erasing.records import EVIDENCE, adopt, unrecorded, write_summary
from sweeper.store import storage
from trainables.errors import InputError


def is_due(pending: Pending) -> bool:
    return (
        _has_other_key(pending)
        or not (pending.path / EVIDENCE).exists()
        or bool(unrecorded(pending.path, pending.ledger))
    )


def bring_up_to_date(pending: Pending) -> None:
    """The caller holds the folder's lock."""
    path = pending.path
    if storage.read_json(path / LEDGER) != pending.as_stored:
        raise InputError(f"Another request has changed {path} meanwhile. Run the command again.")
    if _has_other_key(pending):
        for copy in path.glob(f".*.{LEDGER}"):  # a killed write may have left one without a key
            copy.unlink()
        pending.save_ledger()
    if evidence := unrecorded(path, pending.ledger):
        versions = (storage.read_json(path / "results.json") or {}).get("versions", {})
        adopt(evidence, path, pending.ledger, versions.get("unlearn-sweeper"))
    if pending.evidence and not (path / EVIDENCE).exists():
        write_summary(pending.evidence, path)


def _has_other_key(pending: Pending) -> bool:
    """Say whether the stored ledger has no key, or has its key at another place than the user now says."""
    if pending.as_stored is None:
        return False
    return "salt" in pending.as_stored or pending.as_stored["key_file"] != pending.ledger.key_file
