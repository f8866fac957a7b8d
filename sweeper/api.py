"""The Python interface, for notebooks and scripts. Importing this loads no heavy library."""

from __future__ import annotations

import json
import tempfile
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sweeper.runtime.command import run_command
from sweeper.runtime.import_path import working_folder_last
from trainables.disk import DiskFullError, writing_to
from trainables.errors import InputError

if TYPE_CHECKING:
    import pandas as pd

    from sweeper.store.folder import RunFolder

_NEEDED_COLUMNS = "trial setting status data model method scope seed val_leak val_utility on_front".split()


@working_folder_last()
def run(
    spec: str | Path | Mapping[str, Any],
    out: str | Path | None = None,
    overrides: Mapping[str, Any] | None = None,
    profile: str | None = None,
) -> pd.DataFrame:
    """Run a sweep as `sweeper run` does, and return its results. Failed trials are rows, not errors.

    Args:
        spec: A file, a shipped spec's name, or a dictionary, whose paths start at the working folder.
        out: The run folder, by default runs/NAME.
        overrides: Dotted keys of the spec, with their new values.
        profile: One of the spec's profiles.

    Raises:
        InputError: On bad input, as every function here does.
    """
    from sweeper.spec.loading import load_spec

    changes = _changes(overrides)
    with _like_a_command(), _spec_file(spec) as file:
        out = out or load_spec(file, changes, profile).default_folder
        options = [f"--set={change}" for change in changes]
        if profile:
            options.append(f"--profile={profile}")
        run_command("run", f"--out={out}", *options, "--", str(file))
    return load_results(out)


@working_folder_last()
def plan(
    spec: str | Path | Mapping[str, Any],
    overrides: Mapping[str, Any] | None = None,
    profile: str | None = None,
    gpu_memory: float = 80,
) -> pd.DataFrame:
    """Check a spec and its data as `sweeper plan` does, and return a row for each reference and trial.

    The rough cost is in the table's `attrs["cost"]`.

    Args:
        spec: As for `run`, and so are `overrides` and `profile`.
        gpu_memory: That of one GPU, in GB.
    """
    import pandas as pd

    from sweeper.planning.plan import make_plan
    from sweeper.spec.loading import load_spec

    if not isinstance(gpu_memory, Real) or not gpu_memory >= 1:
        raise InputError(f"gpu_memory is {gpu_memory!r}, and should be a number of GB, at least 1.")
    with _like_a_command() as notices, _spec_file(spec) as file:
        planned = make_plan(load_spec(file, _changes(overrides), profile), gpu_memory)
        notices += planned.notices
    listed = json.loads(planned.to_json())
    rows = listed["references"] + listed["trials"]
    for row in rows:
        row.update(row.pop("params", {}))
    table = pd.DataFrame(rows).astype({"seed": "Int64"})
    table.attrs["cost"] = listed["cost"]
    return table


@working_folder_last()
def audit(
    folder: str | Path,
    trials: str | Sequence[str] = (),
    overrides: Mapping[str, Any] | None = None,
    *,
    trust_code: bool = False,
) -> pd.DataFrame:
    """Attack trials as `sweeper audit` does, and return their rows of `audit.parquet`.

    Args:
        folder: A finished run folder.
        trials: Ids or their starts, by default the chosen.
        overrides: Dotted keys under `audit`, `exposure` and `resources`.
        trust_code: Allows the plugins and the model code that the folder names.
    """
    import pandas as pd

    from analysis.audit import COLUMNS
    from sweeper.outputs.result_files import read_sweep
    from sweeper.store.folder import RunFolder

    starts = _as_list(trials)
    options = [f"--set={change}" for change in _changes(overrides)]
    options += ["--trust-code"] if trust_code else []
    with _like_a_command() as notices:
        run_folder = RunFolder.at(folder)
        # This refuses what is no finished sweep, before a new process starts.
        read_sweep(run_folder.result, run_folder.path)
        run_command("audit", *options, "--", str(folder), *starts)
        sweep = read_sweep(run_folder.result, run_folder.path)
        if sweep.manifest["audit_failed"]:
            notices.append("An audit has failed, so the table lacks its rows. The cause is printed above.")
    if sweep.audit is None:
        return pd.DataFrame(columns=COLUMNS)
    wanted = tuple(starts or sweep.results.loc[sweep.results["chosen"], "trial"])
    return sweep.audit[sweep.audit["trial"].str.startswith(wanted)].reset_index(drop=True)


@working_folder_last()
def export(
    folder: str | Path,
    trial: str,
    destination: str | Path,
    merge: bool = False,
    dtype: str | None = None,
    probe: bool = True,
    *,
    trust_code: bool = False,
) -> Path:
    """Write a trial's model as `sweeper export` does, and return its folder.

    Args:
        folder: A finished run folder.
        trial: "best", "vanilla", or an id or its start.
        destination: A new or empty folder.
        merge: Write a whole model, which is the way to ship.
        dtype: "fp32", "bf16" or "fp16", for a merged model. By default it is the given model's.
        probe: Load what was written, and ask it again.
        trust_code: Allows the plugins and the model code that the folder names.

    Raises:
        CheckError: If the files leak more than the trial, or cannot be asked.
    """
    from sweeper.outputs.export import export as export_trial

    target = Path(destination).expanduser()
    with _like_a_command():
        export_trial(
            _trusted(folder, trust_code), _trial_name(trial), target, merge, dtype, probe, must_pass=True
        )
    return target


@working_folder_last()
def answers(
    folder: str | Path, trial: str = "best", split: str = "test", *, trust_code: bool = False
) -> pd.DataFrame:
    """Return each probe with Vanilla's answer and the trial's, those that leak first. They hold personal data.

    Args:
        folder: A finished run folder.
        trial: "best", or an id or its start.
        split: "test" or "validation".
        trust_code: Allows the plugins and the model code that the folder names.
    """
    from sweeper.outputs.answers import compare_answers

    with _like_a_command():
        return compare_answers(_trusted(folder, trust_code), _trial_name(trial), split).table


@working_folder_last()
def erase(
    out: str | Path,
    forget: str | Sequence[str] = (),
    *,
    model: str | Path | None = None,
    base: str | Path | None = None,
    data: str | Path | None = None,
    people: str | Path | None = None,
    secrets: str | Sequence[str] = (),
    eval: str | Path | None = None,
    key: str | None = None,
    budget: str | int | None = None,
    encoding: str | None = None,
    overrides: Mapping[str, Any] | None = None,
    dtype: str | None = None,
    ledger_key: str | Path | None = None,
    reference: str | None = None,
    retrain: bool | None = None,
    trust_code: bool = False,
) -> dict[str, Any]:
    """Erase people as `sweeper erase` does, and return the evidence. Its `status` is "erased" if all went well.

    Args:
        out: The folder for the model, the evidence and the ledger. It remembers the other arguments.
        forget: Ids from the table of people.
        model: A PEFT adapter, or a whole checkpoint.
        base: The model that it was fine-tuned from.
        data: What it was trained on.
        people: A table with `id`, `name` and private columns.
        secrets: The private columns, by default all.
        eval: Rows of the model's job that it was not trained on.
        key: The rows' field that holds ids, if it is not found.
        budget: A number of runs, or a time such as "30m".
        encoding: That of the files which are not Unicode.
        overrides: Dotted keys of `erase.yaml`, with their new values.
        dtype: The precision of the new model, by default the given one's.
        ledger_key: The file with the ledger's key, outside `out`.
        reference: Your name for the request.
        retrain: True trains again from the base, and False accepts an edit. By default it trains again where
            the data allows, and an edit clears nobody.
        trust_code: Allows the plugins and the model code that the folder names.
    """
    named = {"model": model, "base": base, "data": data, "people": people, "eval": eval}
    named |= {"budget": None if budget is None else str(budget), "key": key, "encoding": encoding}
    named |= {"dtype": dtype, "ledger-key": ledger_key, "reference": reference}
    options = [f"--{name}={value}" for name, value in named.items() if value is not None]
    options += ["--trust-code"] if trust_code else []
    if retrain is not None:
        options.append("--retrain" if retrain else "--no-retrain")
    for name, values in (("forget", forget), ("secrets", secrets), ("set", _changes(overrides))):
        options += [f"--{name}={value}" for value in _as_list(values)]
    with _like_a_command():
        run_command("erase", f"--out={out}", *options)
        return dict(json.loads((Path(out).expanduser() / "evidence.json").read_bytes()))


def _as_list(texts: str | Sequence[str]) -> list[str]:
    return [texts] if isinstance(texts, str) else list(texts)


def _trusted(folder: str | Path, trust_code: bool) -> RunFolder:
    from sweeper.store.folder import RunFolder
    from sweeper.store.trust import require_consent

    run_folder = RunFolder.at(folder)
    require_consent(run_folder, trust_code)
    return run_folder


def _trial_name(trial: object) -> str:
    if not isinstance(trial, str):
        raise InputError(
            f'trial should be "best" or an id as text, and is of the type {type(trial).__name__}.'
        )
    return trial


@contextmanager
def _like_a_command() -> Iterator[list[str]]:
    """Give a command's notices as Python warnings, and an unusable path as InputError. Yield the notices."""
    from sweeper.outputs.display import collect_notices

    with collect_notices() as notices:
        try:
            with writing_to():
                yield notices
        except OSError as error:
            if error.filename is None or isinstance(error, DiskFullError):
                raise
            raise InputError(f"{error.filename}: {error.strerror}.") from None
    for notice in notices:
        # The caller stands above contextlib, the public function and its decorator.
        warnings.warn(notice, stacklevel=5)


@contextmanager
def _spec_file(spec: str | Path | Mapping[str, Any]) -> Iterator[str | Path]:
    """Yield a spec's name or file. A dictionary is written into the working folder, where its paths start."""
    if not isinstance(spec, Mapping):
        yield spec
        return
    with tempfile.NamedTemporaryFile(prefix=".spec-", suffix=".yaml", dir=".") as file:
        file.write(_yaml({"name": "sweep", **spec}).encode())
        file.flush()
        yield file.name


def _changes(overrides: Mapping[str, Any] | None) -> list[str]:
    return [f"{key}={_yaml(value)}" for key, value in (overrides or {}).items()]


def _yaml(value: Any) -> str:
    def plain(other: Any) -> Any:
        return other.tolist() if hasattr(other, "tolist") else str(other)  # numpy's types have `tolist`

    from sweeper.spec.yaml_file import TOO_DEEP

    try:
        return json.dumps(value, ensure_ascii=False, default=plain)
    except RecursionError:
        raise InputError(f"The spec: {TOO_DEEP}") from None


@working_folder_last()
def load_results(folder: str | Path) -> pd.DataFrame:
    """Return a run folder's results, with one row for each reference or trial."""
    from sweeper.outputs.result_files import read_table
    from sweeper.store.folder import RunFolder

    with _like_a_command():
        run_folder = RunFolder.at(folder)
        return read_table(run_folder.result, run_folder.path, "results.parquet", _NEEDED_COLUMNS)


@working_folder_last()
def front(results: pd.DataFrame | str | Path, by_method: bool = False) -> pd.DataFrame:
    """Return the settings on the validation front of each data set, model and scope, with means over seeds.

    Args:
        results: The table that `run` returns, or a run folder.
        by_method: Give each method's own front.
    """
    import pandas as pd

    from analysis.front import fronts

    return fronts(results if isinstance(results, pd.DataFrame) else load_results(results), by_method)
