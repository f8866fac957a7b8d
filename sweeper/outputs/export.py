"""`sweeper export`: a trial as a standard PEFT adapter or a whole model, with a model card."""

import shutil
from pathlib import Path
from typing import Any

import pandas as pd

from analysis.findings import chosen_of, leak_text, utility_text
from analysis.formats import markdown_table, markdown_text
from analysis.report import best_trial
from analysis.sweep import Case, Sweep
from sweeper.store import storage
from sweeper.store.folder import RunFolder, TrialFolder
from trainables.errors import InputError, listing
from trainables.files import new_folder
from trainables.models.source import BUILT_IN, ModelSettings, Source, locate, locate_adapter

_DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}


def export(folder: RunFolder, trial: str, destination: Path, merge: bool, dtype: str | None = None) -> str:
    """Returns the trial's id. `dtype` is a merged model's precision, by default fp32."""
    if dtype is not None and dtype not in _DTYPES:
        raise InputError(f"--dtype is '{dtype}', and should be one of {', '.join(_DTYPES)}.")
    if dtype is not None and not merge:
        raise InputError("--dtype needs --merge. An adapter is always written in fp32.")
    dtype = dtype or "fp32"
    case, row = _find(Sweep.read(folder.result), trial)
    model = case.sweep.manifest["models"][case.model]
    with new_folder(destination) as draft, folder.borrowed() as folder:
        source, adapters = _source(folder, model), _adapters(folder, row, model)
        from trainables.models.export import DTYPES, write_adapter, write_merged

        # The export sees images as the trial did, and earlier versions capped none.
        record, base = _slot(folder, row).record(), None
        capped = bool(record and record.image_cap)
        if merge:
            write_merged(source, adapters, draft, DTYPES[dtype], capped)
        elif source.name in BUILT_IN:  # it is on no hub
            shutil.copytree(source.folder(), draft / "base")
            write_adapter(source, adapters, draft, base := str(destination.absolute() / "base"))
        else:
            write_adapter(source, adapters, draft, base := str(source.path or source.name), capped)
        (draft / "README.md").write_text(_card(case, row, folder, source, base, dtype), encoding="utf-8")
    return str(row["trial"])


def _find(sweep: Sweep, trial: str) -> tuple[Case, Any]:
    if trial == "best":
        chosen = [(case, best_trial(case)) for case in sweep.cases if chosen_of(case) is not None]
        if not chosen:
            raise InputError("No setting was chosen, so there is no best. Name a trial from results.csv.")
        if len(sweep.cases) > 1:
            options = listing([f"{key} for {case.label}" for case, key in chosen], most=len(chosen))
            raise InputError(f"Each model, data set and scope has its own best. Name one:\n{options}")
        trial = chosen[0][1]
    found = {
        row["trial"]: (case, row)
        for case in sweep.cases
        for row in case.rows.to_dict("records")
        if row["trial"].startswith(trial)
    }
    if len(found) != 1:
        raise InputError(f"'{trial}' starts {len(found)} trial ids. Give best, or one id from results.csv.")
    ((case, row),) = found.values()
    if row["status"] != "finished":
        raise InputError(f"The trial {row['trial']} has no model: its status is {row['status']}.")
    if row["method"] in ("base", "vanilla"):
        raise InputError(
            f"{row['trial']} is {row['method']}, which has unlearnt nothing. Name a trial, or Retrain."
        )
    return case, row


def _source(folder: RunFolder, model: dict[str, Any]) -> Source:
    settings = ModelSettings.model_validate(model["settings"])
    if settings.name in BUILT_IN:
        storage.fetched(folder.models / model["version"])
        return Source(
            settings.name,
            model["version"],
            storage.mirror(folder.models) / model["version"],
            model["dtype"],
            settings.image_processor,
        )
    from trainables.plugins import import_plugins

    import_plugins(model["plugins"])
    source = locate(settings, Path.cwd(), Path(), on_gpu=False, plugins=tuple(model["plugins"]))
    if source.version != model["version"]:
        raise InputError(
            f"The model {settings.name} has changed since the sweep, so its adapters no longer fit it."
        )
    return source


def _slot(folder: RunFolder, row: Any) -> TrialFolder:
    return (folder.reference if row["method"] == "retrain" else folder.trial)(row["trial"])


def _adapters(folder: RunFolder, row: Any, model: dict[str, Any]) -> list[Path]:
    adapters, slots = [], [_slot(folder, row)]
    if pd.notna(row["based_on"]) and not model["settings"]["finetuned"]:
        slots.insert(0, folder.reference(row["based_on"]))
    elif pd.notna(row["based_on"]) and model["adapter_key"]:
        given, key = locate_adapter(model["settings"]["adapter"], Path.cwd())
        if key != model["adapter_key"]:
            raise InputError(f"The adapter {given} has changed since the sweep.")
        adapters.append(given)
    basis = None
    for slot in slots:
        if not (record := slot.record()) or not slot.finished(basis):
            raise InputError(
                f"{slot.adapter} is missing, torn or out of date. Run the sweep again to restore it."
            )
        adapters.append(storage.fetched(slot.adapter))
        basis = record.adapter_key
    return adapters


def _card(case: Case, row: Any, folder: RunFolder, source: Source, base: str | None, dtype: str) -> str:
    record = _slot(folder, row).record()
    assert record is not None
    facts = {
        "trial": row["trial"],
        "method": row["method"],
        "seed": row["seed"],
        "data": case.data,
        "scope": case.scope,
    }
    facts |= {"model": case.model, "model version": source.version}
    facts |= {"precision when scored": source.dtype, "precision of these files": dtype} | record.params
    shown = pd.concat([case.references, case.trials[case.trials["setting"] == row["setting"]]]).to_dict(
        "records"
    )
    scores = [[f"{own['label']} (seeds: {own['seeds']})", leak_text(own), utility_text(own)] for own in shown]
    own = row | dict.fromkeys(("leak_high", "utility_high"))
    trust = ", trust_remote_code=True" * source.trust_remote_code
    if base is None:
        usage = f"model = AutoModelForImageTextToText.from_pretrained(FOLDER{trust})"
        advice = "if you serve it at a lower precision" if dtype == "fp32" else "before you serve it"
        warning = (
            f"The unlearning is merged into the weights. The model was scored in {source.dtype}, before merging, "
            f"and is written in {dtype}. Rounding can undo a small change, so measure it again {advice}."
        )
    else:
        options = f"{base!r}, dtype={_DTYPES[source.dtype]!r}" + f", revision={source.version!r}" * (
            source.path is None
        )
        usage = (
            f"base = AutoModelForImageTextToText.from_pretrained({options}{trust})\n"
            "base.generation_config = GenerationConfig.from_pretrained(FOLDER)  # greedy, as measured\n"
            "model = PeftModel.from_pretrained(base, FOLDER)"
        )
        warning = (
            "**Do not ship this adapter.** An unlearning adapter can simply be taken off again, and beneath it lies "
            "the model that leaks. Where that model was an adapter too, it is the first ranks of this one. "
            "To ship, export with `--merge`."
        )
    if row["method"] == "retrain":
        warning = "This is Retrain: Base fine-tuned without the forget set."
    return "\n\n".join(
        [
            f"---\nlibrary_name: {'transformers' if base is None else 'peft'}\ntags: [unlearning]\n---",
            f"# {markdown_text(case.model)} after {markdown_text(row['method'])}",
            warning,
            "A low leak on fixed probes does not prove that the data is gone.",
            f"```python\nprocessor = AutoProcessor.from_pretrained(FOLDER)\n{usage}\n```",
            "## Scores on the test probes",
            markdown_table(
                ["", "leak", "utility"], [*scores, ["this trial", leak_text(own), utility_text(own)]]
            ),
            *([f"Flags: {markdown_text(row['flags'])}"] if pd.notna(row["flags"]) else []),
            "## Settings",
            markdown_table(
                ["setting", "value"], [[name, value] for name, value in facts.items() if value is not None]
            )
            + "\n",
        ]
    )
