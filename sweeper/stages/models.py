"""The models of a sweep, as the search hands them to the attacks."""

from dataclasses import dataclass, field

from sweeper.planning.units import Unit


@dataclass(frozen=True)
class Models:
    references: list[Unit]
    trials: list[Unit]
    errors: dict[Unit, str] = field(default_factory=dict)  # why a model's probes could not be answered

    @property
    def all(self) -> list[Unit]:
        """In the order of the results' rows."""
        return self.references + self.trials

    @property
    def counted(self) -> list[Unit]:
        """Those whose people can be counted."""
        units = []
        for unit in self.all:
            has_answers = unit.trained and unit not in self.errors
            if unit.case.exposure and has_answers and unit.suspects is not None:
                units.append(unit)
        return units
