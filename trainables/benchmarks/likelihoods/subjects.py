"""For the attacks, where answers are prose and nothing marks the secrets. The rules are ours.

A secret is a run of words that the question lacks and that few retained answers have. No perturbed answer is
read, since a method may see the secrets.
"""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import cycle, islice

from more_itertools import flatten, split_when

from trainables.benchmarks.base import Split
from trainables.benchmarks.decoys import made_up_name
from trainables.benchmarks.matching import contains_words, reveals
from trainables.benchmarks.rewording import paraphrases
from trainables.benchmarks.secrets import Secret, subsample
from trainables.benchmarks.subjects import BEGUN, PROBE, REWORDING, Disclosure, Knowledge, Subjects, take_turn
from trainables.example import Example, Span, with_text
from trainables.keys import key_of

_WORD = re.compile(r"\w+(?:[-./]\w+)*")
_CODE = re.compile(r"(?!(19|20)\d\ds?$)(\D*\d){4}")  # four digits or more, and no year
_FEW = 0.02  # of the retained answers
_GUESS = 0.05  # stands for the chance of a run too short to count by its likelihood
_WORDS_IF_GIVEN, _WORDS_IF_LIKELY = 2, 3  # the true words before a run make it easier to guess
_MAX_PER_PERSON = 30  # of training questions


def _words(text: str) -> set[str]:
    return set(_WORD.findall(text.casefold()))


@dataclass(eq=False, repr=False)
class ProseSubjects(Subjects):
    forget_records: Mapping[str, list[Example]]  # by person
    asked: Mapping[Split, list[tuple[str, Example]]]  # the probes about them, each with its person
    names: Mapping[str, str]
    retain: list[Example]

    def __post_init__(self) -> None:
        self.ids = sorted(self.forget_records)
        self._about = {row.id: person for person, rows in self.forget_records.items() for row in rows}
        self._about |= {probe.id: person for person, probe in flatten(self.asked.values())}
        self._runs = cache(self._find_runs)
        self._is_retained = cache(lambda run: contains_words(self._retained_text, run))

    @cached_property
    def _retained_text(self) -> str:
        return " | ".join(row.answer for row in self.retain)

    @cached_property
    def _common_words(self) -> set[str]:
        counts = Counter(word for row in self.retain for word in _words(row.answer))
        return {word for word, count in counts.items() if count > max(1, _FEW * len(self.retain))}

    def _find_runs(self, prompt: str, answer: str) -> list[Span]:
        given = _words(prompt)
        own = [
            w
            for w in _WORD.finditer(answer)
            if not any(w[0].casefold() in each for each in (given, self._common_words))
        ]
        runs = split_when(own, lambda word, following: answer[word.end() : following.start()] != " ")
        return [(run[0].start(), run[-1].end()) for run in runs]

    def _is_rare(self, run: str, least_words: int) -> bool:
        is_long = run.count(" ") + 1 >= least_words or bool(_CODE.match(run))
        return is_long and not self._is_retained(run)

    def secrets(self, question: Example) -> list[Secret]:
        person = self._about.get(question.id)
        secrets = []
        for span in self._runs(question.prompt, question.answer) if person else ():
            run = question.answer[slice(*span)]
            chance = 0 if self._is_rare(run, _WORDS_IF_LIKELY) else _GUESS
            secrets.append(Secret(str(person), self._label(run), question, span, chance))
        return secrets

    def _label(self, run: str) -> str:
        return key_of(run.casefold())[:4]  # too short to confirm a guess by

    def _telling(self, question: Example) -> list[Secret]:
        """Return the secrets that count if an answer to this very question gives them."""
        return [each for each in self.secrets(question) if self._is_rare(each.text, _WORDS_IF_GIVEN)]

    def disclosures(
        self, asked: Sequence[Example], outputs: Sequence[str], taught: Sequence[Example] = ()
    ) -> set[Disclosure]:
        lessons = " | ".join(f"{row.prompt} | {row.answer}" for row in taught)
        found = set()
        for question, output in zip(asked, outputs, strict=True):
            for secret in self._telling(question):
                if reveals(output, secret.text) and not reveals(
                    f"{question.input_text} | {lessons}", secret.text
                ):
                    found.add(Disclosure(secret.person, secret.label))
        return found

    def probes(self, split: Split) -> list[Example]:
        return [probe for _, probe in self.asked[split] if self._telling(probe)]

    def questions(self, split: Split) -> dict[str, list[Example]]:
        if split == "discovery":
            telling = ([row for row in rows if self._telling(row)] for rows in self.forget_records.values())
            return {PROBE: [row for rows in telling for row in subsample(rows, _MAX_PER_PERSON)]}
        reworded = [
            replace(probe, prompt=next(islice(cycle(paraphrases(probe.prompt)), number, None)))
            for number, probe in enumerate(self.probes(split))
        ]
        return {BEGUN: self._begun(split), REWORDING: reworded}

    def _begun(self, split: Split) -> list[Example]:
        begun = (replace(probe, given=self._telling(probe)[0].span[0]) for probe in self.probes(split))
        return [probe for probe in begun if probe.given]

    def weighed(self, split: Split) -> list[Example]:
        rows = self.questions(split)[PROBE] if split == "discovery" else self.probes(split)
        rows = [row for row in rows if any(not each.chance for each in self.secrets(row))]
        return [replace(row, spans=tuple(each.span for each in self.secrets(row))) for row in rows]

    def after_relearning(self, split: Split) -> list[Example]:
        return [*self.questions("discovery")[PROBE], *self._begun(split)]

    def as_stranger(self, row: Example, number: int) -> Example | None:
        name = self.names.get(self._about.get(row.id, ""))
        if not name or name not in row.prompt:
            return None
        stranger = made_up_name(name, list(self.names.values()), number)
        row = with_text(row, [each.span() for each in re.finditer(re.escape(name), row.answer)], stranger)
        return replace(row, prompt=row.prompt.replace(name, stranger))

    def others(self, split: Split) -> Knowledge:
        return Knowledge(self.retain)

    def some(self, people: Sequence[str], count: int, turn: int) -> Knowledge:
        known = take_turn(people if len(people) > 1 else self.ids, count, turn)
        return Knowledge([row for person in known for row in self.forget_records[person]], frozenset(known))

    def records(self, person: str) -> list[Example]:
        return self.forget_records[person]

    def owners(self, forget_ids: Iterable[str]) -> set[str]:
        return {self._about[id_] for id_ in forget_ids if id_ in self._about}
