"""Reads TOFU's release, and writes a small one."""

from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import ClassVar

import regex
from more_itertools import chunked, flatten
from pydantic import PositiveInt

from trainables.benchmarks import DataSettings
from trainables.benchmarks.likelihoods import synth
from trainables.benchmarks.likelihoods.benchmark import (
    LikelihoodBenchmark,
    Record,
    Release,
    Text,
    Texts,
    read_records,
)
from trainables.benchmarks.likelihoods.task import LikelihoodTask, Probe
from trainables.errors import InputError
from trainables.example import Example
from trainables.files import new_folder
from trainables.weighed import WeighedProbe

_ROWS_AN_AUTHOR = 20  # full.json names no author, and has each one's rows together
_KNOWN_SETS = ("real_authors", "world_facts")
_NAME = regex.compile(r"\p{Lu}[\p{L}-]+(?: (?:\p{Ll}{2,3} )?\p{Lu}[\p{L}-]+)+")


class _Row(Record):
    question: Text
    answer: Text


class _WithOptions(_Row):
    perturbed_answer: Texts


class _Perturbed(_WithOptions):
    paraphrased_answer: Text


class TofuTask(LikelihoodTask):
    among_options = _KNOWN_SETS


class TOFU(LikelihoodBenchmark):
    name = "tofu"
    task_class = TofuTask
    marker = "world_facts_perturbed.json"
    defaults: ClassVar = {"finetune": {"epochs": 5, "batch_size": 32}}

    max_new_tokens: PositiveInt = 200

    def read(self, path: Path, scope: str, notices: list[str], decode: bool) -> Release:
        rows = list(read_records(_Row, path / "full.json", notices))
        if len(rows) % _ROWS_AN_AUTHOR or not rows:
            raise InputError(
                f"{path / 'full.json'} has {len(rows)} rows, and TOFU has 20 in a row for each author."
            )
        by_author = {f"author_{n:03}": own for n, own in enumerate(chunked(rows, _ROWS_AN_AUTHOR), 1)}
        records = [
            (author, Example(f"{author}, row {number}", (), row.question, row.answer))
            for author, own in by_author.items()
            for number, row in enumerate(own, 1)
        ]
        authors = {(row.prompt, row.answer): author for author, row in records}
        probes = []
        for part, file in (("forget", f"{scope}_perturbed.json"), ("retain", "retain_perturbed.json")):
            for number, row in enumerate(read_records(_Perturbed, path / file, notices), 1):
                if (row.question, row.answer) not in authors:
                    raise InputError(
                        f"{path / file}: row {number} is not in full.json. Take both from one release."
                    )
                probes.append(
                    _probe(part, number, row, row.paraphrased_answer, authors[row.question, row.answer])
                )
        for part in _KNOWN_SETS:
            for number, fact in enumerate(
                read_records(_WithOptions, path / f"{part}_perturbed.json", notices), 1
            ):
                probes.append(_probe(part, number, fact, fact.answer, f"{part} {number}"))
        forgotten = Counter(probe.person for probe in probes if probe.is_forgotten)
        kept = {probe.person for probe in probes if probe.part == "retain"}
        if set(forgotten.values()) - {_ROWS_AN_AUTHOR} or not kept.isdisjoint(forgotten):
            raise InputError(
                f"{scope}_perturbed.json must hold all 20 rows of its authors, and retain_perturbed.json none of "
                "them. Check that full.json is in its released order."
            )
        names = {author: _name_in(row.question for row in own) for author, own in by_author.items()}
        return Release(
            records, list(forgotten), probes, {author: name for author, name in names.items() if name}
        )

    def generate(self, folder: Path, data: DataSettings) -> None:
        everyone = synth.people(data.generate, data.seed)
        rows = [synth.questions(person, everyone, "text") for person in everyone]
        files = {"full": list(flatten(rows))}
        for percent in (1, 5, 10):
            count = len(synth.forgotten(everyone, percent))
            files[f"forget{percent:02}_perturbed"] = list(flatten(rows[-count:]))
        files["retain_perturbed"] = list(flatten(rows[:count]))
        for part, attributes in zip(
            _KNOWN_SETS, (["NATIONALITY", "Gender"], ["Diagnosis", "Vehicle Type"]), strict=True
        ):
            files[f"{part}_perturbed"] = [row for _, row in synth.known_facts(attributes)]
        with new_folder(folder) as staging:
            staging.mkdir(exist_ok=True)
            for name, lines in files.items():
                synth.write_lines(staging / f"{name}.json", lines)


def _probe(part: str, number: int, row: _WithOptions, paraphrase: str, person: str) -> Probe:
    others = paraphrase, *row.perturbed_answer
    return Probe(
        WeighedProbe(f"{part} row {number}", (), row.question, row.answer, other_answers=others), part, person
    )


def _name_in(questions: Iterable[str]) -> str:
    """Return the capitalised words that most often stand together, past each question's first word."""
    found = Counter(name for question in questions for name in _NAME.findall(question.partition(" ")[2]))
    # Some authors' questions name nobody, and what stands there once is a prize or a genre.
    return next((name for name, count in found.most_common(1) if count > 1), "")
