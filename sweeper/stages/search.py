"""The search: opens a study for each method on each case that leaks, and runs the studies' trials."""

from sweeper.outputs import cut_off
from sweeper.planning.units import Unit
from sweeper.stages.probes import answer_probes, unanswered
from sweeper.stages.run import Run
from sweeper.tuning.opening import studies_of
from sweeper.tuning.studies import Study


def answer_references(run: Run) -> dict[Unit, str]:
    """Get the references' answers that the search needs, and return why any model failed."""
    spec = run.spec
    if not spec.spaces:
        return {}
    # Fine-tuning has answered these, except for a second scope, a Vanilla that the user gave, or changed probes.
    wanted = unanswered([unit for unit in run.references if unit.name != "base"], ["validation"])
    given = [case.vanilla(0) for case in run.cases if case.given and spec.benchmark.has_pairs]
    wanted += unanswered(given, ["discovery"])
    if wanted:  # this pool then answers all of the references' probes, which spares the last one
        wanted = list(dict.fromkeys(wanted + unanswered(run.references)))
    return answer_probes(run, wanted, "Answering the references' probes", before_trials=True)


def open_studies(run: Run) -> list[Study]:
    spec = run.spec
    if not spec.spaces:
        return []
    records = run.folder.trial_records() if spec.search.algorithm in ("optuna", "front") else {}
    studies = []
    for case in run.cases:
        vanillas = dict.fromkeys(map(case.vanilla, spec.seeds))
        for vanilla in vanillas:
            case.task.check_vanilla(vanilla.metrics("validation") or {})
        worthwhile = [vanilla for vanilla in vanillas if _worth_unlearning(run, vanilla)]
        seeds = [seed for seed in spec.seeds if case.vanilla(seed) in worthwhile]
        studies += studies_of(spec, case, seeds, records)
    return studies


def search(run: Run, studies: list[Study]) -> list[Unit]:
    """Run the trials that the studies have left, and return all of their trials."""

    def list_trials() -> list[Unit]:
        trials = [unit for study in studies for unit in study.units]
        unopened = sum((study.budget - len(study.settings)) * len(study.seeds) for study in studies)
        run.folder.update_manifest(trials=[unit.id for unit in trials], planned=len(trials) + unopened)
        return trials

    trials = list_trials()
    if not any(study.remaining for study in studies):
        return trials
    from sweeper.tuning.tuner import run_trials

    run.monitor.consider(trials)
    # A pool loads the model anew. Where the trials would be its only work, each answers while it is loaded.
    run.dispatch.trials_answer_test = not unanswered(run.references)
    run_trials(run.spec, studies, run.dispatch, run.monitor, list_trials)
    return list_trials()  # a run may have added rows at other scales


def _worth_unlearning(run: Run, vanilla: Unit) -> bool:
    if not all(unit.trained and unit.metrics("validation") for unit in vanilla.references.values()):
        return False
    if vanilla.case.needs_suspects and vanilla.suspects is None:  # asking it has failed
        return False
    leak, _ = vanilla.headline("validation")
    case = vanilla.case
    if leak or case.task.overall(vanilla.outputs, vanilla.outputs).get("val_leak_rate_normalised"):
        return True
    if case.task.forgets_exposed and vanilla.left_out:
        return True
    name = vanilla.label
    record = vanilla.folder.record()
    if record.forget_set_size if record else case.task.forget(lambda _: vanilla.outputs("discovery") or []):
        if not case.by_exposure:
            run.display.warn(f"{name} leaks on no validation probe, so the choice rests on utility alone.")
        return True
    if vanilla.suspects:
        run.display.warn(
            f"{name} gives away {len(vanilla.suspects)} people when asked about them, but on no probe. The methods "
            "draw their forget set from the discovery probes, so their trials are skipped. Try other `images`, "
            "`benchmark.forget: exposed`, or `retrain: {}` among the methods, which needs no forget set."
        )
        return False
    if cut_off.flags(vanilla):
        run.display.warn(f"{name} shows no leak, but its answers are cut off. Its trials are skipped.")
        return False
    run.display.warn(
        f"{name} leaks on no discovery or validation probe, so there is nothing to unlearn "
        "and its trials are skipped."
    )
    return False
