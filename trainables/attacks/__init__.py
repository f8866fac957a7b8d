"""The attacks that draw people's secrets out of a model. Importing this needs no torch.

`kinds.py` describes them, `settings.py` lists them, `attacker.py` runs one, and `verdicts.py` says who is exposed.
"""

from trainables.attacks.evidence import Evidence, Hit, Result
from trainables.attacks.kinds import (
    VERSION,
    Ask,
    Attack,
    Membership,
    Probed,
    Relearn,
    Reword,
    Round,
    Sample,
    Weigh,
)
from trainables.attacks.settings import AuditSettings, ExposureSettings

__all__ = [
    "VERSION",
    "Ask",
    "Attack",
    "AuditSettings",
    "Evidence",
    "ExposureSettings",
    "Hit",
    "Membership",
    "Probed",
    "Relearn",
    "Result",
    "Reword",
    "Round",
    "Sample",
    "Weigh",
]
