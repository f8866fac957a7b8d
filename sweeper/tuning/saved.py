"""A finished sweep's trials as its results list them, where today's rules would give them other ids."""

from collections.abc import Mapping

import pandas as pd

from sweeper.planning.units import Case, Unit
from sweeper.spec.schema import Spec
from sweeper.spec.space import Space
from sweeper.store.trial_folder import Record
from trainables.scaling.points import ScaleAndStop


def saved_trials(
    spec: Spec, case: Case, space: Space, rows: pd.DataFrame, records: Mapping[str, Record]
) -> list[Unit]:
    """Return the method's finished trials among these rows."""
    trials = []
    for row in rows[(rows["method"] == space.method.name) & (rows["status"] == "finished")].itertuples():
        if record := records.get(row.trial):
            params = dict(record.params)
            place = None
            if spec.scales(space):
                place = ScaleAndStop(*(params.pop(name, 1.0) for name in ScaleAndStop._fields))
            method, vanilla = space.method.model_validate(params), case.vanilla(record.seed)
            trials.append(
                Unit(case, row.trial, row.setting, method.name, method, record.seed, vanilla, place)
            )
    return trials
