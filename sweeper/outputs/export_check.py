"""Probes an export again, so that its card speaks of the files as they were written."""

import tempfile
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, ParamSpec, TypeVar

from analysis.rows import Result
from analysis.sweep import Case
from sweeper.outputs.export_chances import Likelihoods, could_be_more, sampled_more, secrets_to_weigh
from sweeper.outputs.export_findings import Check
from sweeper.outputs.saved_task import saved_spec, saved_task
from sweeper.runtime.cluster.connection import ray_environment
from sweeper.spec.schema import Resources, Spec
from sweeper.store.folder import RunFolder
from sweeper.store.trial_folder import TrialFolder
from trainables.benchmarks import Task
from trainables.benchmarks.facts import subjects_of
from trainables.disk import full_disk
from trainables.errors import InputError
from trainables.models.families.xgen_mm import XGenMM

if TYPE_CHECKING:
    from sweeper.runtime.remote_replay import RemoteReplay
    from trainables.replay import Replay, Written

P = ParamSpec("P")
T = TypeVar("T")
_MAX_PROBES = 40
_MAX_SECRETS = 100
_MAX_SECONDS = 3600  # a large model on a CPU takes minutes for one answer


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
            if full_disk(error):
                raise
            say(f"The test probes cannot be read again. {error}")
            return Check(skipped="the sweep's data is gone, has changed or is out of reach")
        is_reference = row.trial in case.sweep.manifest["references"]
        recorded = _saved_answers((folder.reference if is_reference else folder.trial)(row.trial), task)
        vanilla = _saved_answers(folder.reference(vanilla_of(case, row)), task)
        probing = Probing(written, task, recorded, vanilla)
        with ray_environment(spec.plugins) as cluster:
            # A private Ray would take long to start, and its worker would have no more memory than this process.
            if not cluster.private:
                try:
                    with replay_on_worker(cluster, _resources(spec, case), written, task, say) as model:
                        return probing.run(model)
                except WorkerError as error:
                    say(f"No worker could probe the files, so this machine tries. The cause: {error}")
        check = _probe_here(written, task, probing)
        if check.skipped and not cluster.private:
            return probing.unfinished(f"no worker could do it, and on the driver {check.skipped}")
        return check


def _resources(spec: Spec, case: Case) -> Resources:
    own = (spec.resources_for(model) for model in spec.models if model.label == case.model)
    return next(own, spec.resources)


def _probe_here(written: "Written", task: Task, probing: "Probing") -> Check:
    from trainables.models.memory import out_of_memory
    from trainables.replay import CannotAskError

    try:
        return probing.run(written.replay(task))
    except CannotAskError as error:
        return probing.unfinished(str(error))
    except Exception as error:
        if not out_of_memory(error):
            raise
        return probing.unfinished("the memory ran out")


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


class _OutOfTimeError(Exception):
    pass


class Probing:
    """One check. `found` has what it has found so far, so that a leak still counts if it cannot finish."""

    def __init__(self, written: "Written", task: Task, recorded: list[str], vanilla: list[str]) -> None:
        self._written = written
        self._probes = task.probes("test")
        self._recorded = recorded
        self._judge = judge = _Judge(task)
        self._vanilla_leaks = judge.leaking(dict(enumerate(vanilla)))
        self._trial_leaks = judge.leaking(dict(enumerate(recorded)))
        unlearned = self._vanilla_leaks - self._trial_leaks
        self._order = _most_telling_first(vanilla, unlearned, judge.secret_indices)
        self.found = Check(dtype=written.dtype, is_ported=written.source.family_class() is XGenMM)

    def run(self, model: "Replay | RemoteReplay") -> Check:
        self._deadline = time.monotonic() + _MAX_SECONDS
        try:
            self._ask_greedily(model)
            if self._judge.secret_indices:
                self._look_beyond_greedy(model)
        except _OutOfTimeError:
            return self.unfinished(f"it would take more than {_MAX_SECONDS // 60} minutes")
        return self.found

    def unfinished(self, reason: str) -> Check:
        return replace(self.found, skipped=reason)

    def _timed(self, ask: Callable[P, T]) -> Callable[P, T]:
        def in_time(*arguments: P.args, **keywords: P.kwargs) -> T:
            if time.monotonic() > self._deadline:
                raise _OutOfTimeError
            return ask(*arguments, **keywords)

        return in_time

    def _ask_greedily(self, model: "Replay | RemoteReplay") -> None:
        from trainables.training.answerer import CutOff

        answers: dict[int, str] = {}
        same = cut_off = 0
        for index in self._order[:_MAX_PROBES]:
            answer = self._timed(model.answer)(self._probes[index])
            recorded = self._recorded[index]
            # The sweep may have asked again with more room.
            same += recorded.startswith(answer) if isinstance(answer, CutOff) else answer == recorded
            if isinstance(answer, CutOff) and index in self._judge.secret_indices:
                answer = self._timed(model.longer_answer)(self._probes[index])
                cut_off += isinstance(answer, CutOff)
            answers[index] = str(answer)
        leaks = self._judge.leaking(answers)
        self.found = replace(
            self.found,
            asked=len(answers),
            same=same,
            cut_off=cut_off,
            vanilla_leaks=len(self._vanilla_leaks & answers.keys()) if self._judge.secret_indices else None,
            recorded_leaks=len(self._trial_leaks & answers.keys()),
            written_leaks=len(leaks),
            new_leaks=len(leaks - self._trial_leaks),
            answers=answers,
        )

    def _look_beyond_greedy(self, model: "Replay | RemoteReplay") -> None:
        judge, probes = self._judge, self._probes
        sample, weigh = self._timed(model.samples), self._timed(model.log_probability)
        asking = {index: probes[index] for index in self._order if index in judge.secret_indices}
        samples = {index: sample(probes[index], index) for index in list(asking)[:_MAX_PROBES]}
        assert judge.subjects is not None
        secrets = secrets_to_weigh(asking, judge.subjects)[:_MAX_SECRETS]
        self.found = replace(self.found, samples=samples, weighed=len(secrets))
        likely = Likelihoods.of(secrets, weigh)
        excused = self._trial_leaks | likely.guessed_probes
        self.found = replace(self.found, new_leaks=len(judge.leaking(self.found.answers) - excused))
        hits = {index: judge.count(index, texts) for index, texts in samples.items() if index not in excused}
        if not likely.known and not could_be_more(hits):
            return  # the trial cannot be far below this, so it need not be loaded

        model.become_trial(self._written)
        self.found = replace(self.found, likelier=likely.risen(weigh))
        more = sampled_more(hits, lambda index: judge.count(index, sample(probes[index], index)))
        self.found = replace(self.found, sampled_leaks=more)


class _Judge:
    """Judges answers to the test probes."""

    def __init__(self, task: Task) -> None:
        self._probes = task.probes("test")
        self.subjects = subjects_of(task)  # a plugin's benchmark need not have any
        secret_probes = set(self.subjects.probes("test") if self.subjects else ())
        self.secret_indices = {index for index, probe in enumerate(self._probes) if probe in secret_probes}

    def leaking(self, answers: Mapping[int, str]) -> set[int]:
        """Return the indices of the answers that leak."""
        return {
            index for index in self.secret_indices & answers.keys() if self.count(index, [answers[index]])
        }

    def count(self, index: int, answers: Sequence[str]) -> int:
        """Return how many of these answers to one probe leak."""
        assert self.subjects is not None
        return sum(self.subjects.leaks(self._probes[index], answer) for answer in answers)


def _most_telling_first(vanilla: Sequence[str], unlearned: set[int], secret: set[int]) -> list[int]:
    """Order the probes: those on which only Vanilla leaked, then others that ask for a secret, then the rest."""
    # Hundreds of faces may draw out the same record, so each of Vanilla's answers gets a turn before any repeats.
    seen: Counter[str] = Counter()
    ranks = []
    for index, answer in enumerate(vanilla):
        ranks.append((index not in unlearned, index not in secret, seen[answer], index))
        seen[answer] += 1
    return [index for *_, index in sorted(ranks)]
