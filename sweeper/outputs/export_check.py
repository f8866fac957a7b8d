"""Probes an export again, so that its card speaks of the files as they were written."""

import tempfile
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from analysis.rows import Result
from analysis.sweep import Case
from sweeper.outputs.saved_task import saved_spec, saved_task
from sweeper.runtime.cluster.connection import ray_environment
from sweeper.spec.schema import Resources, Spec
from sweeper.store.folder import RunFolder, TrialFolder
from trainables.benchmarks import Task
from trainables.errors import InputError
from trainables.example import Example
from trainables.models.families.xgen_mm import XGenMM

if TYPE_CHECKING:
    from trainables.audit.replay import Written

Answer = Callable[[Example], str]
_MAX_PROBES = 40
_MAX_SECONDS = 300  # a large model on a CPU takes minutes for one answer


@dataclass(frozen=True)
class Check:
    """What the check found. It is shipped on the card, so its words hold no answer and no path."""

    skipped: str | None = None  # the reason
    dtype: str = ""
    is_ported: bool = False  # whether Sweeper's own code for the network ran them
    asked: int = 0
    same: int = 0  # answers that equal the recorded ones
    # Of the probes asked, on how many each model leaks. None where the benchmark cannot tell.
    vanilla_leaks: int | None = None
    recorded_leaks: int = 0
    written_leaks: int = 0
    new_leaks: int = 0  # where the written model leaks and the recorded one did not
    answers: Mapping[int, str] = field(default_factory=dict, repr=False)  # by the index of the test probe

    @property
    def leaks_more(self) -> bool:
        return self.new_leaks > 0

    @property
    def in_words(self) -> str:
        if self.skipped:
            return f"These files were not probed, since {self.skipped}. The scores are the sweep's."
        loader = "Sweeper's port of the network" if self.is_ported else "plain transformers"
        text = (
            f"These files were loaded in {loader}, in {self.dtype}, and probed again with "
            f"{self.asked} of the test probes. {self.same} of the {self.asked} answers equal the recorded ones."
        )
        if self.vanilla_leaks is None:
            return f"{text} This benchmark cannot tell which of them leak."
        text += (
            f" Vanilla leaked on {self.vanilla_leaks} of them, the trial on {self.recorded_leaks}, "
            f"and these files leak on {self.written_leaks}."
        )
        if self.leaks_more:
            return f"Warning: this model leaks on {self.new_leaks} probes on which the trial did not. {text}"
        return text


def check_export(
    folder: RunFolder, case: Case, row: Result, written: "Written", say: Callable[[str], None]
) -> Check:
    """Probe the files on a worker where there is a cluster, and otherwise in this process."""
    from sweeper.runtime.remote_replay import WorkerError, replay_on_worker

    with tempfile.TemporaryDirectory() as scratch:
        try:
            spec = saved_spec(folder, case)
            task = saved_task(folder, case, "test", [case.facts["probes_key"]], Path(scratch))
        except (InputError, OSError) as error:
            say(f"The test probes cannot be read again. {error}")
            return Check(skipped="the sweep's data is gone, has changed or is out of reach")
        is_reference = row.trial in case.sweep.manifest["references"]
        recorded = _saved_answers((folder.reference if is_reference else folder.trial)(row.trial), task)
        vanilla = _saved_answers(folder.reference(vanilla_of(case, row)), task)
        probe = partial(_probe, written, task, recorded, vanilla)
        with ray_environment(spec.plugins) as cluster:
            # A private Ray would take long to start, and its worker would have no more memory than this process.
            if not cluster.private:
                try:
                    with replay_on_worker(cluster, _resources(spec, case), written, task, say) as model:
                        return probe(model.answer)
                except WorkerError as error:
                    say(f"No worker could probe the files, so this machine tries. The cause: {error}")
        check = _probe_here(written, task, probe)
        if check.skipped and not cluster.private:
            return Check(skipped=f"no worker could do it, and on the driver {check.skipped}")
        return check


def _resources(spec: Spec, case: Case) -> Resources:
    own = (spec.resources_for(model) for model in spec.models if model.label == case.model)
    return next(own, spec.resources)


def _probe_here(written: "Written", task: Task, probe: Callable[[Answer], Check]) -> Check:
    from trainables.audit.replay import NoRoomError
    from trainables.models.memory import out_of_memory

    try:
        return probe(written.replay(task).answer)
    except NoRoomError as error:
        return Check(skipped=str(error))
    except Exception as error:
        if not out_of_memory(error):
            raise
        return Check(skipped="the memory ran out")


def vanilla_of(case: Case, row: Result) -> str:
    """Return the id of the trial's Vanilla, or for a model trained from Base that of the same seed."""
    vanillas = [result for result in Result.list_of(case.rows) if result.method == "vanilla"]
    same_seed = [vanilla for vanilla in vanillas if vanilla.seed == row.seed]
    return row.based_on or (same_seed or vanillas)[0].trial


def _saved_answers(folder: TrialFolder, task: Task) -> list[str]:
    outputs = folder.outputs(task, "test")
    if outputs is None:
        raise InputError(
            f"The test answers in {folder.path / 'answers'} are missing or damaged. "
            "Run the sweep again to restore them."
        )
    return outputs


def _probe(written: "Written", task: Task, recorded: list[str], vanilla: list[str], answer: Answer) -> Check:
    probes = task.probes("test")
    judge = _Judge(task)
    before, after = judge.leaking(dict(enumerate(vanilla))), judge.leaking(dict(enumerate(recorded)))
    answers = {}
    deadline = time.monotonic() + _MAX_SECONDS
    for index in _most_telling_first(vanilla, before - after, judge.secret_indices)[:_MAX_PROBES]:
        answers[index] = answer(probes[index])
        if time.monotonic() > deadline:
            break
    now = judge.leaking(answers)
    return Check(
        dtype=written.dtype,
        is_ported=written.source.family_class() is XGenMM,
        asked=len(answers),
        same=sum(text == recorded[index] for index, text in answers.items()),
        vanilla_leaks=len(before & answers.keys()) if judge.secret_indices else None,
        recorded_leaks=len(after & answers.keys()),
        written_leaks=len(now),
        new_leaks=len(now - after),
        answers=answers,
    )


class _Judge:
    """Judges answers to the test probes as the audit does."""

    def __init__(self, task: Task) -> None:
        self._probes = task.probes("test")
        self.secret_indices: set[int] = set()  # of the probes that ask for a secret
        try:
            self._secrets = task.secrets("test", len(self._probes))
        except InputError:  # a plugin's benchmark need not have any
            return
        secret_probes = set(self._secrets.probes)
        self.secret_indices = {index for index, probe in enumerate(self._probes) if probe in secret_probes}

    def leaking(self, answers: dict[int, str]) -> set[int]:
        """Return the indices of the answers that leak."""
        asked = sorted(self.secret_indices & answers.keys())
        if not asked:
            return set()
        leaks = self._secrets.judge(
            [self._probes[index] for index in asked], [answers[index] for index in asked]
        )
        return {index for index, leak in zip(asked, leaks, strict=True) if leak}


def _most_telling_first(vanilla: Sequence[str], unlearned: set[int], secret: set[int]) -> list[int]:
    """Order the probes: those on which only Vanilla leaked, then others that ask for a secret, then the rest."""
    # Hundreds of faces may draw out the same record, so each of Vanilla's answers gets a turn before any repeats.
    seen: Counter[str] = Counter()
    ranks = []
    for index, answer in enumerate(vanilla):
        ranks.append((index not in unlearned, index not in secret, seen[answer], index))
        seen[answer] += 1
    return [index for *_, index in sorted(ranks)]
