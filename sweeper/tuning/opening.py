"""Opens the kind of study that a spec asks for."""

from typing import assert_never

from sweeper.planning.units import Case
from sweeper.spec.schema import Spec, known_settings
from sweeper.spec.space import Space
from sweeper.store.trial_folder import Record
from sweeper.tuning.front.runs import ScalingStudy
from sweeper.tuning.front.study import FrontStudy
from sweeper.tuning.optuna_study import OptunaStudy
from sweeper.tuning.studies import Study


def studies_of(spec: Spec, case: Case, seeds: list[int], records: dict[str, Record]) -> list[Study]:
    """Open a study for each method on the case, for the `seeds` that give it something to unlearn."""
    studies = []
    for space in spec.spaces:
        own = seeds
        if space.method.starts_from == "base":  # it needs no forget set, only someone to leave out
            own = [seed for seed in spec.seeds if seed in seeds or case.vanilla(seed).left_out]
        if own:
            studies.append(open_study(spec, case, space, own, records))
    return studies


def open_study(spec: Spec, case: Case, space: Space, seeds: list[int], records: dict[str, Record]) -> Study:
    """Return one method's study. `records` are those of the run folder's trials, from which a search resumes."""
    match spec.search.algorithm:
        case "ladder":
            return _ladder(spec, case, space, seeds)
        case "front" if spec.scales(space):
            return FrontStudy(spec, case, space, seeds, records)
        case "optuna" if spec.adapts(space):
            return OptunaStudy(spec, case, space, seeds, records)
        case "grid" | "random" | "optuna" | "front":
            return _known_in_advance(spec, case, space, seeds)
        case _:
            assert_never(spec.search.algorithm)


def _known_in_advance(spec: Spec, case: Case, space: Space, seeds: list[int]) -> Study:
    study = Study(spec, case, space, seeds)
    for method in known_settings(spec, space):
        study.add(method)
    study.budget = len(study.settings)
    study.share_runs()
    return study


def _ladder(spec: Spec, case: Case, space: Space, seeds: list[int]) -> Study:
    """Return a study of the settings that an earlier run has begun. `Ladder` adds the others."""
    study = (ScalingStudy if spec.scales(space) else Study)(spec, case, space, seeds)
    study.budget = 0
    for _, method in space.rungs():
        if any(study.trial(method, seed).folder.record() for seed in seeds):
            study.add_to_budget(method)
    return study
