"""Opens the kind of study that a spec asks for."""

from sweeper.planning.units import Case
from sweeper.spec.schema import Spec
from sweeper.spec.space import Space
from sweeper.store.folder import Record
from sweeper.tuning import studies
from sweeper.tuning.front.runs import ScalingLadder
from sweeper.tuning.front.study import FrontStudy


def open_study(
    spec: Spec, case: Case, space: Space, seeds: list[int], records: dict[str, Record]
) -> studies.Study:
    if not spec.scales(space):
        return studies.open_study(spec, case, space, seeds, records)
    if spec.search.algorithm == "ladder":
        return ScalingLadder(spec, case, space, seeds)
    return FrontStudy(spec, case, space, seeds, records)
