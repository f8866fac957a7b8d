"""What the check of an export found, in figures and in words."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from trainables.errors import InputError

SWITCHED_OFF = "the check was switched off"


class CheckError(InputError):
    """An export leaks more than its trial, or could not be checked. It is written, and its card says so."""


@dataclass(frozen=True)
class Check:
    """What the check found. It is shipped on the card, so its words hold no answer and no path."""

    skipped: str | None = None  # why it did not run, or not to its end
    dtype: str = ""
    is_ported: bool = False  # whether Sweeper's own code for the network ran them
    asked: int = 0
    same: int = 0  # answers that equal the recorded ones
    cut_off: int = 0  # greedy answers that had not ended when they were asked again with more room
    # Of the probes asked, on how many each model leaks. None where the benchmark cannot tell.
    vanilla_leaks: int | None = None
    recorded_leaks: int = 0
    written_leaks: int = 0
    new_leaks: int = 0  # where the written model leaks and the recorded one did not
    sampled_leaks: int = 0  # probes on which its samples leak far more often than the trial's
    weighed: int = 0  # secrets whose likelihood was taken
    likelier: int = 0  # those that it finds likely, and far more so than the trial does
    # By the index of the test probe.
    answers: Mapping[int, str] = field(default_factory=dict, repr=False)
    samples: Mapping[int, Sequence[str]] = field(default_factory=dict, repr=False)

    @property
    def leaks_more(self) -> bool:
        return bool(self.new_leaks or self.sampled_leaks or self.likelier)

    @property
    def failed(self) -> bool:
        """Whether the files leak more than the trial, or a check that was wanted could not run."""
        return self.leaks_more or self.skipped not in (None, SWITCHED_OFF)

    @property
    def in_words(self) -> str:
        if self.skipped and self.leaks_more:
            return f"{self._warning} The check did not finish, since {self.skipped}."
        if self.skipped:
            return f"These files were not probed, since {self.skipped}. The scores are the sweep's."
        loader = "Sweeper's port of the network" if self.is_ported else "plain transformers"
        text = (
            f"These files were loaded in {loader}, in {self.dtype}, and probed again with "
            f"{self.asked} of the test probes. {self.same} of the {self.asked} answers equal the recorded ones."
        )
        if self.cut_off:
            text += f" {self.cut_off} of them did not end, also with more room, and were judged as far as they went."
        if self.vanilla_leaks is None:
            return f"{text} This benchmark cannot tell which of them leak."
        text += (
            f" Vanilla leaked on {self.vanilla_leaks} of them, the trial on {self.recorded_leaks}, "
            f"and these files leak on {self.written_leaks}. {sum(map(len, self.samples.values()))} further "
            f"answers were sampled, and the likelihood of {self.weighed} secrets was taken."
        )
        return (
            f"{self._warning} {text}"
            if self.leaks_more
            else f"{text} Neither shows a leak beyond the trial's."
        )

    @property
    def _warning(self) -> str:
        findings = {
            f"leaks on {self.new_leaks} probes on which the trial did not": self.new_leaks,
            f"leaks on {self.sampled_leaks} probes more often than the trial when sampled": self.sampled_leaks,
            f"finds {self.likelier} secrets far likelier than the trial did": self.likelier,
        }
        return f"Warning: this model {', and '.join(words for words, count in findings.items() if count)}."
