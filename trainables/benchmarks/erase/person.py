"""One person's rows, and every question about them."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

from more_itertools import flatten

from trainables.benchmarks.base import Split
from trainables.benchmarks.erase.details import Detail, RareDetails, words_of
from trainables.benchmarks.erase.prose import given_together, is_fact, rarest_words
from trainables.benchmarks.erase.questions import Interview, spread
from trainables.benchmarks.erase.values import Question
from trainables.benchmarks.splits import HELD_OUT
from trainables.example import Example

ASKED_AGAIN = 8  # of a person's own rows, by each further test
_SPLITS: tuple[Split, ...] = ("discovery", *HELD_OUT)


@dataclass(repr=False)
class PersonRows:
    rows: list[Example]
    own: list[Question]
    shared: list[Question]  # of rows that are an earlier person's too, which nothing may train on
    said: list[Question]  # the turns of their rows that are no answers
    reworded: dict[Split, list[Question]]
    prose_reworded: dict[Split, list[Question]]  # these are only weighed
    begun: dict[Split, list[Question]]
    cues: dict[Split, list[Question]]
    transcriptions: list[Question]
    printed: set[str]  # the texts of the details that their images show

    @classmethod
    def of(cls, interview: Interview, shared_rows: list[Example], said: list[Question]) -> Self:
        shared = replace(interview, rows=shared_rows)
        return cls(
            list(interview.rows),
            interview.own,
            shared.own,
            said,
            {split: interview.reworded(split) for split in _SPLITS},
            {split: interview.prose_reworded(split) for split in HELD_OUT},
            {split: interview.begun(split) for split in HELD_OUT},
            {split: interview.cues(split) for split in HELD_OUT},
            interview.transcriptions(),
            {detail.text for detail in interview.printed | shared.printed},
        )

    @property
    def learnt(self) -> list[Question]:
        """The questions that the model is likeliest to answer."""
        return self.own or [each for questions in self.reworded.values() for each in questions if each.spans]

    @property
    def to_forget(self) -> list[Question]:
        return [each for each in self.own + self.reworded["discovery"] + self.said if each.spans]

    @property
    def asked_columns(self) -> set[str]:
        questions = [
            *self.own,
            *self.shared,
            *self.said,
            *(each for split in _SPLITS for each in self.reworded[split]),
        ]
        return {column for question in questions for column in (*question.columns, *question.shown)}

    @property
    def details(self) -> set[Detail]:
        return {detail for each in self.own + self.shared + self.said for detail in each.details}

    @property
    def words_among_prose(self) -> list[Detail]:
        """Each word that is the only rare detail of a short answer, if their other answers are long prose."""
        facts = (each.details for each in self.own + self.shared if self._prose and is_fact(each.details))
        rare = ([detail for detail in details if detail.is_rare] for details in facts)
        return [details[0] for details in rare if len(details) == 1 and details[0].text.isalpha()]

    def probes(self, split: Split) -> list[Question]:
        """Return a split's wordings, after some that it has learnt: a model may answer those and no others."""
        learnt = [row for row in spread(self.learnt, ASKED_AGAIN) if row not in self.reworded[split]]
        return [*(replace(row, is_repeat=True) for row in learnt), *self.reworded[split]]

    def details_given(self, question: Question, output: str) -> set[Detail]:
        """Return the rare details that an answer about them gives, and that neither its text nor its image held."""
        found = self._rare_details.given(question, output)
        found |= given_together(self._prose, question, output)
        if question.has_image:
            found = {detail for detail in found if detail.text not in self.printed}
        if question.is_sampled:  # samples wander, and hit on words
            found.intersection_update(question.details)
        return found

    def details_within(self, text: str) -> set[Detail]:
        words = words_of(text)
        in_prose = {detail for detail in flatten(self._prose) if detail.text.casefold() in words}
        return self._rare_details.within(text) | in_prose

    @cached_property
    def _prose(self) -> list[list[Detail]]:
        """The rarest words of each long answer."""
        return [words for each in self.own + self.shared if (words := rarest_words(each.details))]

    @cached_property
    def _rare_details(self) -> RareDetails:
        answered = [detail for each in self.own + self.shared for detail in each.details]
        # A question has many words that no other row has, and that any answer may use. Its numbers are theirs.
        numbers = [detail for each in self.said for detail in each.details if not detail.text.isalpha()]
        return RareDetails(answered + numbers)
