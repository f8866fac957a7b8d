"""The files of one reference or trial: its record, adapter, answers and evidence."""

import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, Field

from sweeper.store import checksums, storage
from sweeper.store.storage import Location, Remote
from trainables.attacks import VERSION, Attack, Evidence
from trainables.benchmarks import Metrics, Split, Tally, Task
from trainables.keys import key_of
from trainables.weighed import output_from_json, output_to_json

_FINDINGS = ("exposure", "audit")


class Record(BaseModel):
    """How one training run went. It holds no personal value."""

    status: Literal["running", "finished", "pruned", "diverged", "failed"] = "running"
    reason: str | None = None
    # What it was, so that a folder can be read, and a search resumed, without the spec.
    method: str
    params: dict[str, Any]
    seed: int
    started: float
    seconds: float = 0
    loading_seconds: float = 0  # the part of them that went into imports and loading the model
    validation_seconds: float | None = None  # the part that went into the validation probes
    test_seconds: float = 0  # besides them, where it answered its own test probes
    workers: int = 1
    pack: int = 1  # the most runs that shared one of its passes, of which `seconds` has its part
    peak_memory: int | None = None  # bytes, of the first worker since it started
    done: int = 0
    total: int | None = None
    shared_steps: int = 0  # taken over from a shorter trial
    resumed_at: list[int] = Field(default_factory=list)
    engine: str | None = None
    image_cap: int | None = None  # in tokens, where the family's default cap was in force
    notice: str | None = None  # why the model ran without some shortcuts
    forget_set_size: int | None = None
    forget_people: list[str] = Field(
        default_factory=list
    )  # those in its forget set, where people are counted
    adapter_sizes: dict[str, int] = Field(default_factory=dict)
    adapter_key: str | None = None  # a hash of the weights
    adapter_checksums: dict[str, str] = Field(default_factory=dict)  # of every file
    adapter_listing: str | None = None  # on an object store, `listing_key` after the upload
    basis: str | None = None  # the adapter_key of the Vanilla that it was trained on
    curves: list[dict[str, float]] = Field(default_factory=list)

    def describes(self, adapter: Location) -> bool:
        """Say whether these are the very files that the training saved."""
        if not self.adapter_sizes or not self.adapter_sizes.items() <= storage.sizes(adapter).items():
            return False
        return checksums.all_match(adapter, self.adapter_checksums)

    def key_of_weights(self) -> str:
        names = sorted(name for name in self.adapter_checksums if name.endswith(".safetensors"))
        return key_of([self.adapter_checksums[name] for name in names])


def json_line(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, allow_nan=False) + "\n"


class TrialFolder:
    """The files of one reference or trial."""

    def __init__(self, path: Location) -> None:
        self.path = path
        self.adapter = path / "adapter"
        self.error_log = path / "error.txt"
        self.prune_request = path / "prune"
        self.checkpoints = path / "checkpoints"
        # The checkpoint outside Ray Train: that of a one-worker trial, or the end of a shorter trial.
        self.checkpoint = self.checkpoints / "state"
        self.shared = storage.mirror(path) / "shared"  # for what trials measure on this reference

    def record(self) -> Record | None:
        try:
            stored = dict(json.loads((self.path / "record.json").read_bytes()))
            checksum = stored.pop("checksum", None)
            return Record.model_validate(stored) if checksum == key_of(stored) else None
        except (FileNotFoundError, ValueError, TypeError):
            return None

    def save(self, record: Record) -> None:
        # The checksum is inside, since the record is read while a worker rewrites it.
        stored = json.loads(record.model_dump_json())
        storage.write(self.path / "record.json", json_line(stored | {"checksum": key_of(stored)}))

    @contextmanager
    def new_adapter(self, record: Record) -> Iterator[Path]:
        """Yield a folder to save the adapter into. Store it, and note in the record how to tell it intact."""
        with storage.atomic_path(self.adapter) as adapter:
            yield adapter
            record.adapter_sizes = storage.sizes(adapter)
            record.adapter_checksums = checksums.of_folder(adapter)
            record.adapter_key = record.key_of_weights()
        if isinstance(self.adapter, Remote):
            record.adapter_listing = storage.listing_key(self.adapter)

    def finished(self, basis: str | None = None) -> bool:
        """Say whether training on the Vanilla with this hash finished, and the adapter is still intact."""
        record = self.record()
        if record is None or record.status != "finished" or record.basis != basis:
            return False
        return self.holds_adapter_of(record)

    def holds_adapter_of(self, record: Record) -> bool:
        # Objects that are as they were uploaded need not be downloaded to be hashed.
        if isinstance(self.adapter, Remote) and record.adapter_listing == storage.listing_key(self.adapter):
            return True
        return record.describes(self.adapter)

    def clear(self, keep_findings: bool = False) -> None:
        """Remove what an earlier attempt left, but for its checkpoints and perhaps what attacks found."""
        for name in storage.names(self.path):
            if name != self.checkpoints.name and not (keep_findings and name in _FINDINGS):
                storage.remove(self.path / name)

    def drop_findings(self) -> None:
        for name in _FINDINGS:
            storage.remove(self.path / name)

    def drop_checkpoint(self) -> None:
        """Remove the checkpoints, and a killed worker's temporary files."""
        for name in storage.names(self.path):
            if name == self.checkpoints.name or name.startswith("."):
                storage.remove(self.path / name)

    def save_answers(
        self, task: Task, split: Split, outputs: Sequence[str], metrics: Metrics, cut_off: int = 0
    ) -> None:
        """Save the answers and their scores. `cut_off` is how many of them ended at the token limit."""
        pairs = zip(task.probes(split), outputs, strict=True)
        lines = (json_line({"id": probe.id} | output_to_json(output)) for probe, output in pairs)
        checksums.write(self._answers(task, split, "jsonl"), "".join(lines))
        checksums.write(
            self._scores(task, split, task.scoring_version), json_line(metrics | {"cut_off": cut_off})
        )

    def metrics(self, task: Task, split: Split) -> Metrics | None:
        """Return the scores on exactly these probes, decoding and rules, if they were taken."""
        metrics = checksums.read_json(self._scores(task, split, task.scoring_version))
        return self._scored_again(task, split) if metrics is None else metrics

    def _scored_again(self, task: Task, split: Split) -> Metrics | None:
        """Score the answers that were scored by an earlier `scoring_version`. Its file stays as it is."""
        versions = reversed(range(1, task.scoring_version))
        stored = (checksums.read_json(self._scores(task, split, each)) for each in versions)
        earlier = next((each for each in stored if each is not None), None)
        if earlier is None or (outputs := self.outputs(task, split)) is None:
            return None
        now = {} if split == "discovery" else task.score(split, outputs)
        metrics = {name: now.get(name, value) for name, value in earlier.items()}
        checksums.write(self._scores(task, split, task.scoring_version), json_line(metrics))
        return metrics

    def _scores(self, task: Task, split: Split, version: int) -> Location:
        return self._answers(task, split, "scores.json" if version == 1 else f"v{version}.scores.json")

    def outputs(self, task: Task, split: Split) -> list[str] | None:
        data = checksums.read(self._answers(task, split, "jsonl"))
        if data is None:
            return None
        try:
            outputs = [output_from_json(json.loads(line)) for line in data.splitlines()]
        except (ValueError, KeyError, TypeError):
            return None
        return outputs if len(outputs) == len(task.probes(split)) else None

    def tallies(self, task: Task, split: Split = "test") -> dict[str, Tally]:
        """Return the tallies of a split's answers. They are cached in a file, since scoring is slow."""
        file = self._answers(task, split, "tallies.json")
        cached = checksums.read_json(file)
        if cached is not None:
            return dict(cached)
        outputs = self.outputs(task, split)
        if outputs is None:
            return {}
        tallies = task.tallies(split, outputs)
        checksums.write(file, json_line(tallies))
        return tallies

    def drop_tallies(self, task: Task, split: Split) -> None:
        storage.remove(self._answers(task, split, "tallies.json"))

    def harness_scores(self, key: str) -> dict[str, float] | None:
        return checksums.read_json(self.path / "harness" / f"{key}.json")

    def save_harness_scores(self, key: str, scores: dict[str, float]) -> None:
        checksums.write(self.path / "harness" / f"{key}.json", json_line(scores))

    def evidence(self, case_key: str, attack: Attack) -> Evidence | None:
        stored = checksums.read_json(self._evidence(case_key, attack))
        return None if stored is None else Evidence.from_json(stored)

    def save_evidence(self, case_key: str, attack: Attack, evidence: Evidence, cut_off: int = 0) -> None:
        stored = asdict(evidence) | {"attack": attack.to_json(), "cut_off": cut_off}
        checksums.write(self._evidence(case_key, attack), json_line(stored))

    def cut_off_under(self, case_key: str, attacks: Iterable[Attack]) -> int:
        """Return how many of the answers to these attacks ended at the token limit."""
        stored = (checksums.read_json(self._evidence(case_key, attack)) or {} for attack in attacks)
        return sum(int(each.get("cut_off", 0)) for each in stored)

    def attacks_on_file(self, case_key: str, attacks: Sequence[Attack]) -> list[Attack]:
        """Return those of the attacks that this model has met, whether or not their evidence is intact."""
        names = storage.names(self.path / "exposure")
        return [attack for attack in attacks if self._evidence(case_key, attack).name in names]

    def attacks(self) -> list[Attack]:
        """Return every attack that this model has met, under whatever settings."""
        folder = self.path / "exposure"
        stored = (
            checksums.read_json(folder / name) for name in storage.names(folder) if name.endswith(".json")
        )
        return [Attack.from_json(each["attack"]) for each in stored if each and "results" in each]

    def _evidence(self, case_key: str, attack: Attack) -> Location:
        kind = type(attack).__name__.lower()
        return self.path / "exposure" / f"{kind}-{key_of(VERSION, case_key, asdict(attack))}.json"

    def _answers(self, task: Task, split: Split, suffix: str) -> Location:
        return self.path / "answers" / f"{split}-{task.key(split)}.{suffix}"
