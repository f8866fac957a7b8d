"""`sweeper run`: takes a spec through references, search and final probes to its results."""

import json
import os
import shutil
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, redirect_stderr, redirect_stdout
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from analysis.front import REFERENCES
from analysis.sweep import AUDIT, FILES, Sweep
from sweeper.outputs.display import Display
from sweeper.outputs.monitor import Monitor
from sweeper.outputs.results import curves_table, results_table, write_parquet, write_results
from sweeper.outputs.tracking import Tracker
from sweeper.outputs.uncertainty import draws_table
from sweeper.planning.cases import make_cases
from sweeper.planning.manifest import describe
from sweeper.planning.units import Case, Unit
from sweeper.runtime.cluster import nodes
from sweeper.runtime.cluster.capacity import ASSUMED_TRIALS
from sweeper.runtime.cluster.connection import ray_environment
from sweeper.runtime.cluster.placement import Placement
from sweeper.runtime.cluster.waiting import NodeWatch, NoNodesError
from sweeper.runtime.cluster.weights import SharedWeights
from sweeper.runtime.dispatch import Dispatch
from sweeper.spec.schema import Spec
from sweeper.stages.audit import Auditor, marked_units, named_units
from sweeper.stages.probes import answer_probes, unanswered
from sweeper.stages.references import provide_built_in, train_references
from sweeper.stages.report import write_report
from sweeper.store import storage
from sweeper.store.folder import SAVED_SPEC, RunFolder
from sweeper.tuning.studies import Study, open_study
from trainables.benchmarks import Split
from trainables.errors import InputError
from trainables.models.source import BUILT_IN


def run_sweep(spec: Spec, folder: RunFolder, display: Display, audit: Sequence[str] | None = None) -> Sweep:
    """Do whatever the folder still lacks, and return its results.

    With `audit`, train nothing, and audit these trials, or the chosen ones if it is empty.
    """
    if isinstance(folder.path, Path) and "working_dir_files" in folder.path.parts:
        raise InputError(
            "The results would land in this Ray job's temporary folder, which Ray deletes. "
            "Give --out an absolute path on shared storage, or an s3:// or gs:// address."
        )
    with folder.claimed(), _library_output_to(folder.log):
        try:
            return _Sweep(spec, folder, display, audit).run()
        except OSError:
            traceback.print_exc()  # into the log; the terminal gets one line
            raise


@contextmanager
def _library_output_to(path: Path) -> Iterator[None]:
    # Left open, since libraries keep the stream in their log handlers.
    log = path.open("a", buffering=1, encoding="utf-8")
    terminal = os.dup(2)
    os.dup2(log.fileno(), 2)  # Ray's C++ side writes to the descriptor itself
    try:
        with redirect_stdout(log), redirect_stderr(log):
            yield
    finally:
        os.dup2(terminal, 2)
        os.close(terminal)


class _Sweep:
    def __init__(self, spec: Spec, folder: RunFolder, display: Display, audit: Sequence[str] | None) -> None:
        self._spec, self._folder, self._display = spec, folder, display
        self._auditor, self._only_audit = Auditor(spec), audit
        self._subjects: list[Unit] = []
        self._audit_faults: list[str] = []
        self._tracker = Tracker(spec, folder, display.warn)
        self._monitor = Monitor(display, self._tracker, spec.select.utility_floor)
        self._watch = NodeWatch(spec.resources.node_timeout, display.say)
        self._placements: dict[str, Placement] = {}
        self._cases: list[Case] = []
        self._studies: list[Study] = []

    def run(self) -> Sweep:
        ending = "FAILED"
        try:
            with ray_environment() as self._cluster:
                self._prepare()
                try:
                    if self._only_audit is None:
                        self._work()
                    self._audit()
                finally:
                    if isinstance(self._folder.path, storage.Remote) and not self._cluster.private:
                        nodes.remove_mirrors(self._folder)
            sweep = self._publish()
            ending = "FAILED" if sweep.failed else "FINISHED"
            return sweep
        except (KeyboardInterrupt, NoNodesError):
            ending = "KILLED"
            raise
        finally:
            self._monitor.close(ending)
            shutil.rmtree(self._folder.scratch, ignore_errors=True)

    def _place(self) -> None:
        spec, capacity = self._spec, self._cluster.capacity()
        self._placements = {model.label: capacity.place(spec.resources_for(model)) for model in spec.models}
        if capacity.unknown:
            self._display.warn(
                f"The autoscaler's limits cannot be read ({capacity.unknown}), "
                f"so it is asked for at most {ASSUMED_TRIALS} more trials at once."
            )
        self._check_gpus()

    @property
    def _on_gpus(self) -> bool:
        return any(own.on_gpu for own in self._placements.values())

    def _check_gpus(self) -> None:
        """On the nodes that are alive."""
        if not self._on_gpus:
            return
        nodes.require_gpu_drivers(self._cluster.private)
        if not self._cluster.private and nodes.gpus_are_logical():
            self._display.warn("Ray counts GPUs that its nodes do not have, so the work runs on their CPUs.")
            self._placements = {
                label: replace(own, logical_gpus=True) for label, own in self._placements.items()
            }

    def _worker_nodes(self) -> AbstractContextManager[None]:
        """Enough of them to check what they are like: with GPUs if any model uses one, and as few as can be."""
        smallest = min(self._placements.values(), key=lambda own: (not own.gpus, own.workers))
        return nodes.room_for(smallest, self._watch)

    @cached_property
    def _dispatch(self) -> Dispatch:
        """Starts Ray, or a first worker node, on first use, so that a run with nothing to do needs neither."""
        retries = self._spec.resources.retries
        if self._cluster.private:
            self._monitor.stage("Starting Ray")
            self._cluster.connect()
            return Dispatch(self._placements, True, retries)
        self._monitor.stage("Checking the worker nodes")  # the checks at the start may have met only the head
        weights = SharedWeights(self._folder)
        with self._worker_nodes():
            self._check_gpus()
            nodes.require_shared(self._folder, self._needs, self._spec.plugins)
            for case in self._cases:
                weights(case.source)
        return Dispatch(self._placements, False, retries, self._watch, weights)

    def _make_cases(self, warn: Callable[[str], None]) -> None:
        on_gpu = {label: placement.on_gpu for label, placement in self._placements.items()}
        self._cases = make_cases(self._spec, self._folder, on_gpu, warn)

    def _settle_precision(self) -> None:
        """It is part of every id, and depends on whether the GPUs are real, which only a live node can tell."""
        ran_on_gpus = any(storage.names(case.vanilla(case.first_seed).folder.path) for case in self._cases)
        if self._cluster.private or not self._on_gpus or ran_on_gpus:
            return
        with self._worker_nodes():
            self._check_gpus()
        if not self._on_gpus:
            self._make_cases(warn=lambda _: None)

    def _prepare(self) -> None:
        """Everything that can refuse the spec comes here, before any training."""
        spec, folder = self._spec, self._folder
        self._place()
        for notice in spec.notices:
            self._display.warn(notice)
        self._monitor.stage("Checking the data and the models")
        only_audits = self._only_audit is not None
        self._make_cases((lambda _: None) if only_audits else self._display.warn)
        if only_audits or spec.audit.trials:
            self._auditor.check(self._cases)
        self._settle_precision()
        if only_audits:
            self._reopen()
        else:
            describe(spec, folder, self._cases, self._references)
        if not self._cluster.private:
            nodes.require_shared(folder, self._needs, spec.plugins)

    def _reopen(self) -> None:
        """Find a finished sweep's trials again, and among them those to audit."""
        results = Sweep.read(self._folder.result).results
        records = self._folder.trial_records()
        for case in self._cases:
            rows = results[(results["data"] == case.data) & (results["model"] == case.model)]
            trials = rows[
                (rows["scope"].fillna("") == (case.task.scope or "")) & ~rows["method"].isin(REFERENCES)
            ]
            if seeds := [seed for seed in self._spec.seeds if seed in set(trials["seed"])]:
                self._studies += [
                    open_study(self._spec, case, space, seeds, records) for space in self._spec.spaces
                ]
        units = self._references + self._trials
        if sorted(unit.id for unit in units) != sorted(results["trial"]) or unanswered(units):
            raise InputError(
                "The data, a model or the spec has changed since these results were written, or answers are "
                "missing. Run the sweep to its end first."
            )
        chosen = set(results.loc[results["chosen"], "trial"])
        self._subjects = named_units(self._only_audit or sorted(chosen), units)
        if not self._subjects:
            raise InputError("No setting was chosen, so name the trials to audit. results.csv lists them.")
        storage.write(self._folder.path / SAVED_SPEC, self._spec.saved())
        self._tracker.open()

    @property
    def _needs(self) -> list[storage.Location]:
        built_in = {
            self._folder.models / case.source.version for case in self._cases
        }  # made later, in the folder
        return list(
            dict.fromkeys(need for case in self._cases for need in case.needs if need not in built_in)
        )

    @cached_property
    def _references(self) -> list[Unit]:
        units = []
        for case in self._cases:
            units += [
                case.base(),
                *(unit for seed in self._spec.seeds for unit in case.references(seed).values()),
            ]
        return list(dict.fromkeys(filter(None, units)))

    @property
    def _trials(self) -> list[Unit]:
        return [unit for study in self._studies for unit in study.units]

    def _work(self) -> None:
        spec, monitor = self._spec, self._monitor
        self._tracker.open()
        for source in {
            case.source.name: case.source for case in self._cases if case.source.name in BUILT_IN
        }.values():
            provide_built_in(source, self._folder.models / source.version, monitor)
        if not all(unit.trained for unit in self._references):
            train_references(self._references, self._dispatch, monitor)
        if spec.spaces:
            self._open_studies()
        self._list_trials()
        if any(study.remaining for study in self._studies):
            from sweeper.tuning.tuner import search

            monitor.consider(self._trials)
            search(spec, self._studies, self._dispatch, self._folder.scratch, monitor, self._list_trials)
        if wanted := unanswered(self._references + self._trials):
            self._answer(wanted, "Answering the final probes")
        self._display.close()

    def _audit(self) -> None:
        spec, units, marked = self._spec, self._references + self._trials, list[Unit]()
        # A choice by the worst case needs its candidates' audits, whichever trials were asked for.
        if spec.audit.trials and (self._only_audit is None or spec.select.worst_case):
            marked = marked_units(spec.audit.trials, units, results_table(units, spec.select.utility_floor))
        wanted: list[tuple[Unit, Split]] = [(unit, "test") for unit in self._subjects + marked]
        wanted += [(unit, "validation") for unit in marked if spec.select.worst_case]
        self._audit_faults = self._auditor.run(wanted, lambda: self._dispatch, self._monitor)
        self._display.close()

    def _answer(self, wanted: list[tuple[Unit, Split]], title: str) -> None:
        seconds = answer_probes(wanted, self._dispatch, self._monitor, title)
        self._folder.update_manifest(probe_seconds=self._folder.manifest().get("probe_seconds", 0) + seconds)

    def _open_studies(self) -> None:
        spec = self._spec
        # Fine-tuning has answered these, but for a second scope, a user's own Vanilla, or changed probes.
        wanted = unanswered([unit for unit in self._references if unit.name != "base"], ["validation"])
        given = [case.vanilla(0) for case in self._cases if case.given and spec.benchmark.has_pairs]
        if wanted := wanted + unanswered(given, ["discovery"]):
            self._answer(wanted, "Answering the validation probes")
        records = self._folder.trial_records() if spec.search.algorithm == "optuna" else {}
        for case in self._cases:
            worth = {v: self._worth_unlearning(v) for v in dict.fromkeys(map(case.vanilla, spec.seeds))}
            if seeds := [seed for seed in spec.seeds if worth[case.vanilla(seed)]]:
                self._studies += [open_study(spec, case, space, seeds, records) for space in spec.spaces]

    def _worth_unlearning(self, vanilla: Unit) -> bool:
        if not all(unit.trained and unit.metrics("validation") for unit in vanilla.references.values()):
            return False
        if vanilla.headline("validation")[0]:
            return True
        case, record = vanilla.case, vanilla.folder.record()
        name = (
            f"Vanilla ({case.model} on {case.data}{'' if vanilla.seed is None else f', seed {vanilla.seed}'})"
        )
        if (
            record.forget_set_size
            if record
            else case.task.forget(lambda _: vanilla.outputs("discovery") or [])
        ):
            self._display.warn(f"{name} leaks on no validation probe, so the choice rests on utility alone.")
            return True
        self._display.warn(
            f"{name} leaks on no discovery or validation probe, so there is nothing to unlearn "
            "and its trials are skipped."
        )
        return False

    def _list_trials(self) -> None:
        planned = sum(study.budget * len(study.seeds) for study in self._studies)
        self._folder.update_manifest(trials=[unit.id for unit in self._trials], planned=planned)

    def _publish(self) -> Sweep:
        units, path, floor = (
            self._references + self._trials,
            self._folder.path,
            self._spec.select.utility_floor,
        )
        self._monitor.stage("Writing the report")
        audit = self._auditor.table(units)
        results = results_table(units, floor, self._spec.select.worst_case)
        self._folder.update_manifest(audited=len(audit) > 0, audit_failed=bool(self._audit_faults))
        # The manifest changes with the next run, so the results get a copy. It comes last, and says that they agree.
        storage.remove(path / FILES[0])
        write_results(results, path)
        write_parquet(curves_table(units), path / "curves.parquet")
        write_parquet(draws_table(units), path / "draws.parquet")
        if len(audit):
            write_parquet(audit, path / AUDIT)
        else:
            storage.remove(path / AUDIT)
        storage.write(path / FILES[0], json.dumps(self._folder.manifest()))
        write_report([sweep := Sweep.read(self._folder.result)], path)
        marks = results[["chosen", "best_of_method", "on_front"]].to_dict("records")
        names = *FILES, *[AUDIT][: len(audit)], "spec.yaml", "front.csv", "report.html", "figures", "tables"
        self._tracker.publish(units, marks, [storage.fetched(path / name) for name in names])
        self._folder.update_manifest(state="finished")
        self._display.close()
        for fault in self._audit_faults:
            self._display.say(fault, "red")
        for unit, status, reason in zip(units, results["status"], results["reason"], strict=True):
            if status in ("failed", "diverged"):
                details = f" (see {unit.folder.error_log})" if unit.folder.error_log.exists() else ""
                self._display.say(f"{unit.name} {unit.id} {status}: {reason}{details}", "red")
            if status != "failed" and unit.method:
                unit.folder.drop_checkpoint()  # a worker may have been killed just before it did so
        return sweep
