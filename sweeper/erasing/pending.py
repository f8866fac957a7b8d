"""A folder's latest request with its spec, as a command has worked it out."""

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import yaml

from sweeper.erasing.closing import LEDGER
from sweeper.erasing.model_folder import MODEL, has_weights, weights_hash
from sweeper.erasing.records import latest_evidence
from sweeper.spec.loading import spec_of
from sweeper.spec.schema import Spec
from sweeper.spec.yaml_file import apply_overrides
from sweeper.store import storage
from sweeper.store.folder import SAVED_SPEC
from trainables.benchmarks.erase.benchmark import Erasure
from trainables.benchmarks.erase.ledger import Ledger, Request
from trainables.benchmarks.erase.ledger_key import first_key
from trainables.errors import InputError
from trainables.keys import key_of
from trainables.methods.retrain import RetrainTrial

Methods = dict[str, Any]  # as a spec lists them
SPEC = "erase.yaml"
RETRAIN = RetrainTrial.name
_HEADER = """\
# The spec of this folder's latest request. Edit it, and run `sweeper erase --out FOLDER` again.
# Later requests keep your changes, but for benchmark.forget, benchmark.request and the model's name.
"""


@dataclass(repr=False)
class Pending:
    """A folder's latest request, which may be new."""

    path: Path
    ledger: Ledger
    document: dict[str, Any]
    notices: list[str]
    as_stored: dict[str, Any] | None  # the ledger's file as it was read
    key: Path | None  # as the user gave it
    start: Path | None = None  # a later request's starting model, where that is still there

    @property
    def request(self) -> Request:
        return self.ledger.requests[-1]

    @property
    def kept_start(self) -> Path:
        """Where a later request keeps its starting model, since it replaces `model/`."""
        return self.path / "cache" / f"before-request-{self.request.number}"

    @cached_property
    def evidence(self) -> dict[str, Any]:
        """The folder's evidence as this command found it, which is empty if there is none."""
        return latest_evidence(self.path)

    @cached_property
    def has_start(self) -> bool:
        first = Path(self.document["models"][0]["name"])
        if self.request.number == 1:
            return not first.is_absolute() or has_weights(first, self.request.model_before)
        return self.start is not None

    @property
    def methods(self) -> Methods:
        return dict(self.document.get("methods") or {})

    @property
    def edits(self) -> Methods:
        """The methods that change the model as it is. Retraining has a ladder of its own."""
        return {name: keys for name, keys in self.methods.items() if name != RETRAIN}

    @property
    def only_retrains(self) -> bool:
        return self.request.retrain or not self.edits

    @property
    def accepts_edit(self) -> bool:
        return not self.document["benchmark"].get("auto_retrain", True)

    def accepts(self, evidence: dict[str, Any]) -> bool:
        """Say whether the evidence is of a kind of model that may clear people here."""
        return evidence.get("kind") != "edited" or self.accepts_edit

    def spec(self, methods: Methods | None = None) -> Spec:
        """Return the spec with these methods: by default the edits, unless it is only to retrain."""
        return self._checked(self.document, methods)

    def spec_before_saving(self, methods: Methods | None = None) -> Spec:
        """Return the same spec with the files that are there before `save`."""
        changes = [] if (self.path / LEDGER).exists() else ["benchmark.ledger=null"]
        if self.start:
            changes.append(f"models.0.name={json.dumps(str(self.start), ensure_ascii=False)}")
        return self._checked(apply_overrides(self.document, changes), methods)

    def _checked(self, document: dict[str, Any], methods: Methods | None) -> Spec:
        if methods is None:
            retrain = {name: keys for name, keys in self.methods.items() if name == RETRAIN}
            methods = retrain if self.only_retrains else self.edits
        spec = spec_of(document | {"methods": methods}, self.path, SPEC)
        if not isinstance(spec.benchmark, Erasure) or not spec.models[0].finetuned:
            raise InputError(f"{SPEC}: erasing needs `benchmark.name: erase` and `finetune: false`.")
        if spec.select.by != "exposure" or not spec.spaces:
            raise InputError(f"{SPEC}: erasing needs a method, and a choice by exposure.")
        return spec

    @property
    def spec_key(self) -> str:
        return key_of(yaml.safe_dump(self.document | {"mlflow": None}), self.request.retrain)

    def is_as_swept(self) -> bool:
        """Say whether the folder's model and evidence come from this very spec."""
        if self.request.spec_key:
            return self.request.spec_key == self.spec_key and self.has_its_model()
        # An older ledger has no hash. An audit changes its own sections, and the saved spec always has `mlflow`.
        saved = (storage.read_json(self.path / SAVED_SPEC) or {}).get("spec", {})
        same = all(saved.get(key) == self.document[key] for key in self.document.keys() - {"mlflow", "audit"})
        return same and not self.request.retrain and self.has_its_model()

    def has_its_model(self) -> bool:
        written = self.request.model_after
        return bool(written) and self.evidence.get("model_sha256") == written == weights_hash(
            self.path / MODEL
        )

    def save_ledger(self) -> None:
        self.ledger.key_file = self.ledger.key_file or first_key(self.key, self.path)
        storage.write(self.path / LEDGER, self.ledger.sealed())

    def save(self) -> None:
        self.save_ledger()
        storage.write(self.path / SPEC, self.spec_file())

    def spec_file(self) -> str:
        return _HEADER + yaml.safe_dump(self.document, sort_keys=False, allow_unicode=True)
