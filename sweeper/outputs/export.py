"""`sweeper export`: a trial as a standard PEFT adapter or a merged model, with a model card."""

import shutil
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from analysis.exposure import warning
from analysis.rows import Result
from analysis.sweep import Case, Sweep
from sweeper.outputs.display import warn
from sweeper.outputs.export_card import NOT_UNLEARNED, model_card
from sweeper.outputs.export_check import check_export
from sweeper.outputs.export_findings import SWITCHED_OFF, Check, CheckError
from sweeper.outputs.result_files import read_sweep
from sweeper.outputs.results import find_trial
from sweeper.spec.loading import load_saved_spec
from sweeper.store import storage
from sweeper.store.folder import SAVED_SPEC, RunFolder
from sweeper.store.model_copy import ModelCopy
from sweeper.store.trial_folder import Record, TrialFolder
from trainables.errors import InputError, listing
from trainables.files import make_private, new_folder
from trainables.models.families import xgen_mm
from trainables.models.locating import locate, locate_adapter
from trainables.models.model_settings import ModelSettings
from trainables.models.precision import TORCH_NAMES, given_precision
from trainables.models.source import BUILT_IN, Source
from trainables.plugins import import_plugins


def export(
    folder: RunFolder,
    trial: str,
    destination: Path,
    merge: bool,
    dtype: str | None = None,
    probe: bool = True,
    must_pass: bool = False,
) -> str:
    """Write a trial's model, and return the trial's id. `dtype` is a merged model's, by default the given one's.

    With `probe`, what was written is loaded and asked again. With `must_pass`, a failed check raises CheckError.
    """
    trial_id, check = export_and_check(folder, trial, destination, merge, dtype, probe)
    if must_pass and check.failed:
        cause = "leaks more than its trial" if check.leaks_more else f"was not checked, since {check.skipped}"
        raise CheckError(f"The model in {destination} {cause}. Do not ship it. Its README.md says more.")
    return trial_id


def export_and_check(
    folder: RunFolder,
    trial: str,
    destination: Path,
    merge: bool,
    dtype: str | None = None,
    probe: bool = True,
    say: Callable[[str], None] = warn,
) -> tuple[str, Check]:
    """Export, and return the check too. `say` hears what the check waits for, and why it could not run."""
    if dtype is not None and dtype not in TORCH_NAMES:
        raise InputError(f"--dtype is '{dtype}', and should be one of {', '.join(TORCH_NAMES)}.")
    if dtype is not None and not merge:
        raise InputError("--dtype needs --merge. An adapter is always written in fp32.")
    sweep = read_sweep(folder.result, folder.path)
    folder.upgrade_to_read()
    name, _, start = trial.partition(":")
    case, row = _find_vanilla(sweep, start) if name == "vanilla" else find_result(sweep, trial)
    model = _model_entry(folder, case)
    with new_folder(destination) as staging, folder.temporary_mirror(staging.parent) as folder:
        make_private(staging)
        source = _with_given_processor(_source(folder, model), model)
        adapters, record = _adapters(folder, row, model)
        from trainables.models.export import write_adapter, write_merged
        from trainables.models.model import DTYPES
        from trainables.replay import Written

        given = [Path(model["settings"]["adapter"])] if model["adapter_key"] and not row.based_on else []
        if given:  # a Retrain takes the place of the user's model, and so gets its settings and precision
            source = replace(source, processor=given[0])
        dtype = dtype or (given_precision(source, given or adapters) if merge else "fp32")
        capped = _ships_image_cap(model, row, record)
        base = None
        if merge:
            write_merged(source, adapters, staging, DTYPES[dtype], capped)
            if source.family_class() is xgen_mm.XGenMM and (code := xgen_mm.missing_code(staging)):
                warn(
                    f"Outside Sweeper, this export loads only once you copy in xGen-MM's {' and '.join(code)}."
                )
        elif source.name in BUILT_IN:  # it is on no hub
            shutil.copytree(source.folder(), staging / "base")
            base = str(destination.absolute() / "base")
            write_adapter(source, adapters, staging, base)
        else:
            base = str(source.path or source.name)
            write_adapter(source, adapters, staging, base, capped)
        written = Written(source, staging, merge, dtype if merge else source.dtype, tuple(adapters))
        check = check_export(folder, case, row, written, say) if probe else Check(skipped=SWITCHED_OFF)
        card = model_card(case, row, record, written, base, check)
        (staging / "README.md").write_text(card, encoding="utf-8")
        if not make_private(destination if destination.exists() else staging):
            warn(f"{destination} stays open to other users, since its mode cannot be changed.")
    if check.leaks_more or check.skipped:
        warn(check.in_words)
    if row.method == "vanilla":
        warn(NOT_UNLEARNED)
        return row.trial, check
    doubt = warning(case, case.by_id[row.setting])
    if doubt and not check.leaks_more:
        warn(doubt)
    if not merge:
        warn(
            "An adapter can be taken off again, and beneath it lies the model that leaks. To ship, use --merge."
        )
    return row.trial, check


def _ships_image_cap(model: dict[str, Any], row: Result, record: Record) -> bool:
    """A model that Sweeper has trained sees images as it was trained to, and the user's own as it always did."""
    is_given = model["settings"]["finetuned"] and bool(row.based_on)  # Retrain is based on none
    return bool(record.image_cap) and not is_given  # earlier versions capped none


def find_result(sweep: Sweep, trial: str) -> tuple[Case, Result]:
    """Return the finished trial that the user means by `best`, or by the start of an id."""
    if trial == "best":
        decided = [case for case in sweep.cases if case.chosen]
        if not decided:
            raise InputError("No setting was chosen, so there is no best. Name a trial from results.csv.")
        if len(sweep.cases) > 1:
            options = listing([f"{case.best_trial} for {case.label}" for case in decided], len(decided))
            raise InputError(f"Each model, data set and scope has its own best. Name one:\n{options}")
        trial = decided[0].best_trial
    rows = {row.trial: (case, row) for case in sweep.cases for row in Result.list_of(case.rows)}
    methods = {key: row.method for key, (_, row) in rows.items()}
    case, row = rows[find_trial(trial, methods, "Give best, or one id from results.csv.")]
    if row.status != "finished":
        raise InputError(f"The trial {row.trial} has no model: its status is {row.status}.")
    return case, row


def _find_vanilla(sweep: Sweep, start: str) -> tuple[Case, Result]:
    """Return the one Vanilla that the sweep has fine-tuned, or of several the one whose id has this start."""
    rows = [(case, row) for case in sweep.cases for row in Result.list_of(case.rows)]
    vanillas = {row.trial: (case, row) for case, row in rows if row.method == "vanilla"}  # scopes share one
    matches = [found for trial, found in vanillas.items() if trial.startswith(start)]
    if len(matches) != 1:
        options = [
            f"vanilla:{key} for {case.label}, seed {row.seed}" for key, (case, row) in vanillas.items()
        ]
        raise InputError(f"Name one of the sweep's Vanillas:\n{listing(options, len(options))}")
    case, row = matches[0]
    if case.facts.get("given"):
        raise InputError(f"Vanilla is {case.model} as you gave it: the sweep has fine-tuned nothing.")
    if row.status != "finished":
        raise InputError(f"Vanilla has no model: its status is {row.status}.")
    return case, row


def _model_entry(folder: RunFolder, case: Case) -> dict[str, Any]:
    """Return the manifest's entry for the model, with the paths that it has after a move with the run folder."""
    manifest = case.sweep.manifest
    entry = dict(manifest["models"][case.model])
    try:
        spec = load_saved_spec(folder.result(SAVED_SPEC), [], folder.path, manifest.get("folder"))
    except InputError:  # the manifest is enough where nothing has moved
        return entry
    for model in (model for model in spec.models if model.label == case.model):
        for key, given in (("name", model.name), ("adapter", model.adapter)):
            if given and Path(entry["settings"][key] or "").is_absolute() and (spec.home / given).is_dir():
                entry["settings"] = entry["settings"] | {key: str((spec.home / given).resolve())}
    return entry


def _source(folder: RunFolder, model: dict[str, Any]) -> Source:
    """Find the very weights that the sweep used, from the manifest's entry for the model."""
    settings = ModelSettings.model_validate(model["settings"])
    if settings.name in BUILT_IN:
        copy = ModelCopy(folder.models / model["version"])
        copy.require_intact()
        path = storage.fetch(copy.path)
        return Source(settings.name, model["version"], path, model["dtype"], settings.image_processor)
    import_plugins(model["plugins"])
    source = locate(settings, Path.cwd(), Path(), on_gpu=False, plugins=tuple(model["plugins"]))
    if source.version != model["version"]:
        raise InputError(
            f"The model {settings.name} has changed since the sweep, so its adapters no longer fit it."
        )
    return source


def _with_given_processor(source: Source, model: dict[str, Any]) -> Source:
    """Return the source with the tokenizer, image processor and chat template that the sweep used."""
    given = model["settings"].get("adapter")
    source = source.with_processor_of(Path(given)) if given else source
    if source.processor_key != model.get("processor_key", ""):
        raise InputError(
            f"The tokenizer, processor or chat template in {given} is not the one that the sweep used. "
            "Run the sweep again."
        )
    return source


def _adapters(folder: RunFolder, row: Result, model: dict[str, Any]) -> tuple[list[Path], Record]:
    """Return the adapters that make up the trial's model, the lowest first, and the trial's record."""
    adapters = []
    basis = None
    if row.based_on and not model["settings"]["finetuned"]:
        vanilla = folder.reference(row.based_on)
        basis = _finished_record(vanilla, None).adapter_key
        adapters.append(storage.fetch(vanilla.adapter))
    elif row.based_on and model["adapter_key"]:
        given, key = locate_adapter(model["settings"]["adapter"], Path.cwd())
        if key != model["adapter_key"]:
            raise InputError(f"The adapter {given} has changed since the sweep.")
        adapters.append(given)
    trial = folder.trial(row.trial)
    if row.method in ("vanilla", "retrain") and trial.record() is None:  # Retrain can be a trial too
        trial = folder.reference(row.trial)
    record = _finished_record(trial, basis)
    return [*adapters, storage.fetch(trial.adapter)], record


def _finished_record(folder: TrialFolder, basis: str | None) -> Record:
    record = folder.record()
    is_current = record and record.status == "finished" and record.basis == basis
    # The copy that will be read is hashed, and not the objects that it came from.
    if record is None or not is_current or not record.describes(storage.fetch(folder.adapter)):
        raise InputError(
            f"{folder.adapter} is missing, damaged or out of date. Run the sweep again to restore it."
        )
    return record
