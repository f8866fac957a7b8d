"""What a run writes about itself before it starts, so that its folder can be read without the spec."""

import uuid
from collections.abc import Sequence
from contextlib import suppress
from importlib import metadata
from typing import Any

import yaml

from sweeper.planning.units import Case, Unit
from sweeper.spec.schema import ModelEntry, Spec
from sweeper.store import storage
from sweeper.store.folder import SAVED_SPEC, RunFolder
from sweeper.store.trust import note_sweep
from trainables.models.source import BUILT_IN
from trainables.plugins import file_keys

_PACKAGES = ("unlearn-sweeper", "torch", "transformers", "peft", "deepspeed", "ray", "mlflow", "optuna")


def write_manifest(spec: Spec, folder: RunFolder, cases: Sequence[Case], references: Sequence[Unit]) -> None:
    """Write the spec, as given and as resolved, and the manifest."""
    storage.write(folder.path / SAVED_SPEC, spec.to_saved_json())
    resolved = yaml.safe_dump(spec.resolved(), sort_keys=False, allow_unicode=True)
    storage.write(folder.path / "spec.yaml", resolved)
    generated = {data.label for data in spec.benchmark.data if data.generate}
    versions = {}
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    folder.update_manifest(
        id=folder.manifest().get("id") or uuid.uuid4().hex,
        run=uuid.uuid4().hex,
        name=spec.name,
        state="running",
        versions=versions,
        models={model.label: _model(model, cases) for model in spec.models},
        plugin_keys=file_keys(spec.plugins),
        cases=[case.manifest_entry() | {"generated": case.data in generated} for case in cases],
        adaptive=[space.method.name for space in spec.spaces if spec.adapts(space)],
        from_base=[space.method.name for space in spec.spaces if space.method.starts_from == "base"],
        swept=spec.varied,
        runs_each=spec.search.budget if spec.search.algorithm == "front" else None,
        table=dict(spec.benchmark.table),
        utility_floor=spec.select.utility_floor,
        references=list(dict.fromkeys(unit.id for unit in references if unit.method)),
        trials=[],
        planned=spec.trial_count,
        external_base=spec.audit.base is not None,
        by_worst_case=spec.select.worst_case,
    )
    note_sweep(folder, spec)


def changed_models(cases: Sequence[Case], manifest: dict[str, Any]) -> list[str]:
    """Return a sentence for each model or adapter whose content is not what an earlier run recorded."""
    changes = []
    for case in cases:
        earlier = manifest.get("models", {}).get(case.model)
        if earlier is None:
            continue
        adapter = {"adapter_key": case.given and case.given.key, "processor_key": case.source.processor_key}
        if earlier["version"] != case.source.version:
            changes.append(f"The model {case.source.name} has changed since the last run.")
        elif earlier["adapter_key"] and any(earlier.get(key, now) != now for key, now in adapter.items()):
            changes.append(f"The adapter or checkpoint {case.model} has changed since the last run.")
        elif earlier["settings"]["image_processor"] != case.source.image_processor:
            changes.append(f"The model {case.model} gets its images otherwise than in the last run.")
    return list(dict.fromkeys(changes))


def _model(model: ModelEntry, cases: Sequence[Case]) -> dict[str, Any]:
    """Return what `export` needs to find these very weights again without the spec."""
    case = next(case for case in cases if case.model == model.label)
    source = case.source
    settings = model.model_dump(exclude={"resources"}) | {"dtype": source.dtype}
    if source.path is None:
        settings["revision"] = source.version
    elif model.name not in BUILT_IN:
        settings["name"] = str(source.path)
    if case.given and case.given.adapters:
        settings["adapter"] = str(case.given.adapters[0])
    return {
        "version": source.version,
        "dtype": source.dtype,
        "settings": settings,
        "adapter_key": case.given and case.given.key,
        "processor_key": source.processor_key,
        "plugins": source.plugins,
    }
