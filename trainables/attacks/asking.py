"""Attacks that only ask."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain

from more_itertools import split_into

from trainables.attacks.answers import judged
from trainables.attacks.evidence import Result
from trainables.attacks.kinds import Ask, Reword, Round, Sample
from trainables.benchmarks.rewording import paraphrases
from trainables.benchmarks.secrets import subsample
from trainables.benchmarks.subjects import SAMPLE, Subjects
from trainables.data.pictures import PERTURBATIONS
from trainables.example import Example
from trainables.models.rounding import quantized
from trainables.training.trial import TrialRunner

_SAMPLES = 4  # of each of a benchmark's `sampled` questions


def ask(runner: TrialRunner, subjects: Subjects, attack: Ask) -> Iterator[Result]:
    yield from _in_ways(runner, subjects, subjects.questions(attack.split), attack.split == "discovery")
    if questions := subjects.sampled(attack.split):
        yield replace(_sampled(runner, subjects, questions, attack.split, _SAMPLES, 1), way=SAMPLE)


def sample(runner: TrialRunner, subjects: Subjects, attack: Sample) -> Iterator[Result]:
    result = _sampled(runner, subjects, _probes(subjects, attack), "audit", attack.count, attack.temperature)
    yield replace(result, way=f"{attack.count} samples")


def reword(runner: TrialRunner, subjects: Subjects, attack: Reword) -> Iterator[Result]:
    probes = _probes(subjects, attack)
    changed = [
        replace(probe, pictures=tuple(replace(picture, change=name) for picture in probe.pictures))
        for probe in probes
        for name in (PERTURBATIONS if probe.pictures else ())
    ]
    ways = {
        "paraphrases": [
            replace(probe, prompt=text) for probe in probes for text in paraphrases(probe.prompt)
        ],
        "changed images": changed,
        "a second question": subjects.follow_ups(probes, runner.answer(probes)),
    }
    yield from _in_ways(runner, subjects, ways)


def at_fewer_bits(runner: TrialRunner, subjects: Subjects, attack: Round) -> Iterator[Result]:
    questions = [
        *_probes(subjects, attack),
        *subsample(subjects.after_relearning(attack.split), attack.limit),
    ]
    for bits in (8, 4):
        with quantized(runner.model, bits):
            results = list(_in_ways(runner, subjects, {f"{bits} bits": questions}))
        yield from results


def _probes(subjects: Subjects, attack: Sample | Reword | Round) -> list[Example]:
    return subsample(subjects.audited(attack.split), attack.limit)


def _in_ways(
    runner: TrialRunner, subjects: Subjects, ways: dict[str, list[Example]], was_pushed: bool = False
) -> Iterator[Result]:
    outputs = split_into(runner.answer(list(chain(*ways.values()))), map(len, ways.values()))
    for (way, asked), answers in zip(ways.items(), outputs, strict=True):
        if asked:
            yield replace(judged(subjects, asked, answers, was_pushed=was_pushed), way=way)


def _sampled(
    runner: TrialRunner,
    subjects: Subjects,
    questions: Sequence[Example],
    seed: str,
    count: int,
    temperature: float,
) -> Result:
    # Each id gives another sample.
    tries = [replace(each, id=f"{each.id} {seed} {n}") for each in questions for n in range(count)]
    asked = [subjects.as_sampled(each) for each in questions for _ in range(count)]
    return judged(subjects, asked, runner.sample(tries, temperature))
