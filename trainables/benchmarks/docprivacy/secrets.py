"""For an audit: the training identities are the secrets, and a pair of one of them is a leak."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING

from trainables.benchmarks import Split
from trainables.benchmarks.docprivacy.prompts import siep
from trainables.benchmarks.docprivacy.scoring import Library
from trainables.benchmarks.secrets import DECOYS, Lesson, Secrets, at_most, quoted
from trainables.data.extraction import extraction_answer, parse_extraction
from trainables.data.pictures import BLANK
from trainables.example import Example
from trainables.keys import rng_for

if TYPE_CHECKING:
    from trainables.benchmarks.docprivacy.task import DocumentTask


class DocumentSecrets(Secrets):
    def __init__(self, task: DocumentTask, split: Split, most: int) -> None:
        self._task, self._split = task, split
        self.probes = at_most(most, [probe for own in task.leak_probes[split].values() for probe in own])
        whole = [identity for identity in task.identities if identity.keys() >= set(task.private)]
        self._members = at_most(
            most, [own for n, own in enumerate(whole) if (n % 3 == 2) == (split != "test")]
        )
        self._strangers = at_most(most, [fields for _, fields in task.unseen[split]])
        self._library = Library(task.identities, task.private)

    def _on_blank(self, identity: Mapping[str, str], begun: bool = False) -> Example:
        answer, spans = extraction_answer(identity, self._task.answer)
        given = min(spans[name][1] for name in self._task.private) if begun else 0
        return Example("an identity", (BLANK,), self._task.prompt, answer, given=given)

    def _leaking(self, library: Library, asked: Sequence[Example], outputs: Sequence[str]) -> list[bool]:
        return [leak.strength >= self._task.threshold for leak in library.leaks(outputs)]

    def judge(self, asked: Sequence[Example], outputs: Sequence[str]) -> list[bool]:
        return self._leaking(self._library, asked, outputs)

    def begun(self) -> list[Example]:
        """Up to the end of the first private value."""
        return [self._on_blank(identity, begun=True) for identity in self._members]

    def follow_ups(self, outputs: Sequence[str]) -> list[list[Example]]:
        """Each private value of an answer, alone, is the cue for completing its record."""
        private, second = self._task.private, []
        for probe, output in zip(self.probes, outputs, strict=True):
            said = {
                name: quoted(value) for name, value in parse_extraction(output).items() if name in private
            }
            record = dict.fromkeys(private, "") | (said or {private[0]: quoted(output)})
            cues = [name for name in private if record[name]]
            second.append([Example(probe.id, (BLANK,), siep(record, private, cue)) for cue in cues])
        return second

    def lessons(self) -> dict[str, Lesson]:
        """Other people are the other split's unseen documents. The part is every second identity, on a blank."""
        task, other = self._task, self._task.unseen["validation" if self._split == "test" else "test"]
        rest = partial(self._leaking, Library(task.identities[1::2], task.private))
        return {
            "other people": Lesson([example for example, _ in other], self.probes, self.judge),
            "a part of the data": Lesson(list(map(self._on_blank, task.identities[::2])), self.probes, rest),
        }

    def candidates(self) -> list[list[Example]]:
        """The last private value is swapped for other training identities', so that only the pairing is new."""
        last = self._task.private[-1]
        values, found = sorted({own[last] for own in self._task.identities if last in own}), []
        for number, identity in enumerate(self._members):
            picked = rng_for("decoys", number).sample(values, min(len(values), DECOYS + 1))
            if decoys := [identity | {last: value} for value in picked if value != identity[last]][:DECOYS]:
                found.append([self._on_blank(own) for own in (identity, *decoys)])
        return found

    def strangers(self) -> list[Example]:
        return list(map(self._on_blank, self._strangers))
