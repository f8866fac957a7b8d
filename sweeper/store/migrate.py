"""Everything that Sweeper knows about the run folders of earlier releases.

Format 1 is that of 6ff83c2 and 806b28a. A folder that 6ff83c2 began has records without checksums, other
defaults, and ids without `Method.extra_inputs`. Both releases wrote audits that had no strangers.
"""

import json
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors import SafetensorError, safe_open

from sweeper.spec.loading import spec_of
from sweeper.spec.schema import Spec
from sweeper.spec.yaml_file import apply_overrides
from sweeper.store import checksums, storage
from sweeper.store.model_copy import ModelCopy
from sweeper.store.trial_folder import Record, TrialFolder
from trainables.benchmarks import Split
from trainables.benchmarks.docprivacy import DocPrivacy
from trainables.benchmarks.splits import HELD_OUT
from trainables.keys import key_of

if TYPE_CHECKING:
    from sweeper.planning.units import Case
    from sweeper.store.folder import RunFolder

Json = dict[str, Any]
FORMAT = 2
_BEGUN_BY_6FF83C2 = "predates_exposure"  # the manifest's key


def is_from_6ff83c2(manifest: Json) -> bool:
    # That release wrote an id and not this key. 806b28a wrote both at once.
    return bool(manifest.get(_BEGUN_BY_6FF83C2, manifest["format"] == 1 and "id" in manifest))


def upgrade(folder: "RunFolder") -> None:
    """Bring a folder to today's format. The caller holds its lock.

    Each step writes one whole file and may be repeated. The format rises last, so a killed upgrade starts over.
    """
    manifest = folder.manifest()
    if manifest["format"] == FORMAT:
        return
    is_oldest = is_from_6ff83c2(manifest)
    if is_oldest:
        for parent in (folder.path / "references", folder.path / "trials"):
            for name in storage.names(parent):
                _upgrade_trial(TrialFolder(parent / name))
        for name in storage.names(folder.models):
            _upgrade_model(ModelCopy(folder.models / name))
    folder.update_manifest(format=FORMAT, **{_BEGUN_BY_6FF83C2: is_oldest})


def surviving_entries(copy: Json) -> Json:
    """Return what a damaged manifest gets back from the results' copy of it."""
    entries = {key: copy[key] for key in ("id", "adopted_trials", _BEGUN_BY_6FF83C2) if key in copy}
    return entries | {"format": 1} if copy.get("format") == 1 else entries


def _upgrade_trial(trial: TrialFolder) -> None:
    try:
        stored = dict(json.loads((trial.path / "record.json").read_bytes()))
        record = Record.model_validate(stored)
    except (FileNotFoundError, NotADirectoryError, ValueError, TypeError):
        return  # it counts as absent, as it did before
    storage.remove(trial.path / "checkpoint")  # a pickle, which is never read
    if "checksum" in stored:
        return
    record.adapter_checksums = {
        name: checksums.of_file(trial.adapter / name) or "" for name in record.adapter_sizes
    }
    # The old record has a hash of the weights alone. Damaged ones must not get new checksums.
    if record.adapter_key not in (None, record.key_of_weights()):
        record.adapter_sizes = {}
    trial.save(record)


def _upgrade_model(copy: ModelCopy) -> None:
    if not copy.path.name.startswith(".") and copy.marker.exists() and not copy.recorded():
        copy.seal(checksums_if_whole(storage.fetch(copy.path), leaving_out=copy.marker.name))


def checksums_if_whole(model: Path, leaving_out: str = "") -> dict[str, str]:
    """Return checksums for a built-in model that has none, or nothing if one of its files is cut off."""
    try:
        for file in model.glob("*.json"):
            json.loads(file.read_bytes())
        with safe_open(model / "model.safetensors", "numpy"):
            found = checksums.of_folder(model)
    except (FileNotFoundError, ValueError, SafetensorError):
        return {}
    found.pop(leaving_out, None)
    return found


def with_first_defaults(spec: Spec, manifest: Json) -> Spec:
    """Return the spec with the defaults under which its folder began, so that the finished trials still stand."""
    overrides = _defaults_of_6ff83c2(spec) if is_from_6ff83c2(manifest) else []
    if not overrides:
        return spec
    notice = (
        f"This folder was begun by an earlier Sweeper, and keeps its defaults: {', '.join(overrides)}. "
        "Set these keys, or use a new folder, to change them."
    )
    kept = spec_of(apply_overrides(spec.document, overrides), spec.home, spec.name)
    return replace(kept, notices=(*spec.notices, notice))


def _defaults_of_6ff83c2(spec: Spec) -> list[str]:
    """Return a `--set` for each default that has changed since, unless the spec sets that key."""
    given = spec.document
    overrides = []
    if "exposure" not in given and (given.get("select") or {}).get("by") != "exposure":
        overrides.append("exposure.count=false")
    if isinstance(spec.benchmark, DocPrivacy) and "retain" not in given["benchmark"]:
        overrides.append("benchmark.retain=readable")
    resolved = spec.benchmark.resolved()["data"]
    is_list = isinstance(given["benchmark"]["data"], list)
    for index, data in enumerate(spec.benchmark.data):
        if data.generate and "edition" in resolved[index] and "edition" not in data.model_fields_set:
            overrides.append(f"benchmark.data.{index}.edition=1" if is_list else "benchmark.data.edition=1")
    return overrides


def with_adopted_trials(case: "Case", spec: Spec) -> "Case":
    """Return the case with the folder's trials whose ids lack `extra_inputs`.

    Nothing records what such a trial read. So it stands for as long as the inputs are those with which it is
    first found, which the manifest notes.
    """
    manifest = case.folder.manifest()
    if not is_from_6ff83c2(manifest):
        return case
    adopted = dict(manifest.get("adopted_trials", {}))
    spaces = {space.method.name: space for space in spec.spaces}
    for trial_id, record in case.folder.trial_records().items():
        space = spaces.get(record.method)
        point = space.point_of(record.params) if space else None
        if space is None or point is None or trial_id in adopted:
            continue
        method = space.setting(point)
        if case.plain_id(method, record.seed) == trial_id and (inputs := method.extra_inputs(case.task)):
            adopted[trial_id] = key_of(inputs)
    case.folder.update_manifest(adopted_trials=adopted)
    return replace(case, adopted=frozenset(adopted.items()))


def audited_without_strangers(trial: TrialFolder) -> list[Split]:
    """Return the splits of a trial's older audits. Only their rows in `audit.parquet` can still be read."""
    names = storage.names(trial.path / "audit")
    return [split for split in HELD_OUT if any(name.startswith(f"{split}-") for name in names)]


def unrecorded_evidence(evidence: Json, closed: list[tuple[int, str, list[str]]]) -> Json | None:
    """Return what to keep of an erasure's only evidence, if 806b28a wrote it. That release kept no records.

    Args:
        evidence: The folder's `evidence.json`.
        closed: The number, the status and the people of each request before the evidence's own.
    """
    if not evidence or "sweeper_version" in evidence:
        return None
    if evidence["status"] != "open":
        return evidence
    if not closed:
        return None
    # A request that wrote no model has taken over the entries of those before it.
    number, status, _ = closed[-1]
    ids = {id_ for _, _, people in closed for id_ in people}
    people = [person for person in evidence["people"] if person["id"] in ids]
    return evidence | {"request": number, "status": status, "people": people}
