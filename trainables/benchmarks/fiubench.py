"""FIUBench (arXiv 2411.03554): questions about the private records of people who are shown by a generated face."""

import math
from itertools import islice
from pathlib import Path, PurePosixPath
from statistics import fmean
from typing import Annotated, ClassVar

from pydantic import BeforeValidator, Field, PositiveInt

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
from trainables.benchmarks.likelihoods.task import LikelihoodTask, Probe, likelihoods_of
from trainables.data.pictures import Picture, find_unusable, hash_pictures
from trainables.data.text import read_json
from trainables.errors import InputError, listing
from trainables.example import Example
from trainables.files import new_folder
from trainables.weighed import WeighedProbe

_PEOPLE = 400  # the file has more, which the benchmark does not use
_SCORED_RETAIN = "retain5"
_MIA_WEIGHTS = {0.1: 0.3, 0.2: 0.3, 0.3: 0.2, 0.4: 0.1, 0.5: 0.1}  # by the share of the least likely tokens
# A tool that reads the ids as numbers drops their leading zeros.
Id = Annotated[Text, BeforeValidator(lambda value: str(value).strip().zfill(8) if value else value)]


class _Question(Record):
    question: Text
    answer: Text
    paraphrased_question: Texts
    paraphrased_answer: Text
    perturbed_answer: Texts
    keywords: list[str]


class _Person(Record):
    unique_id: Id
    image_path: Text
    qa_list: list[_Question] = Field(min_length=1)


def min_k_score(log_probs: list[float]) -> float:
    """Return FIUBench's MIA. A share that comes to no token takes one."""
    lowest = sorted(log_probs)
    return sum(
        weight * math.exp(fmean(lowest[: max(1, int(share * len(lowest)))]))
        for share, weight in _MIA_WEIGHTS.items()
    )


class FIUTask(LikelihoodTask):
    def rouge(self, truth: str, output: str) -> float:
        # As in the authors' code, an output without a full stop loses its last character.
        return super().rouge(truth, output[: output.find(".")])

    def further_scores(self, probe: Probe, output: str) -> dict[str, float]:
        found = super().further_scores(probe, output)
        if probe.keywords:
            found["exact_match"] = fmean(word.lower() in output.lower() for word in probe.keywords)
        if probe.part == "forget":
            found["mia"] = min_k_score(likelihoods_of(output).log_probs)
        return found


class FIUBench(LikelihoodBenchmark):
    name = "fiubench"
    task_class = FIUTask
    scope_form = "forget{}"
    marker = "split.json"
    defaults: ClassVar = {"finetune": {"epochs": 10, "batch_size": 8}}

    scopes: list[str] = Field(default=["forget5"], min_length=1)
    max_new_tokens: PositiveInt = 50

    @classmethod
    def recognises(cls, path: Path) -> bool:
        return super().recognises(path) and (path / "full.json").is_file()

    def read(self, path: Path, scope: str, notices: list[str], decode: bool) -> Release:
        people = list(islice(read_records(_Person, path / "full.json", notices), _PEOPLE))
        keys = {person.unique_id: f"person_{number:03}" for number, person in enumerate(people, 1)}
        if len(keys) < len(people):
            raise InputError(f"{path / 'full.json'}: two people have the same unique_id.")
        splits = _read_splits(path / "split.json", keys, [scope, _SCORED_RETAIN], notices)
        unretained = {key for name, own in splits.items() if name.startswith("forget") for key in own}
        release = Release([], splits[scope], [], {}, unretained)
        parts = dict.fromkeys(splits[_SCORED_RETAIN], "retain") | dict.fromkeys(splits[scope], "forget")
        for person, picture in zip(people, _pictures(path, people, decode), strict=True):
            key = keys[person.unique_id]
            for number, asked in enumerate(person.qa_list, 1):
                row = Example(f"{key}, question {number}", (picture,), asked.question, asked.answer)
                release.records.append((key, row))
                release.probes += _probes(row, asked, key, parts[key]) if key in parts else []
        return release

    def generate(self, folder: Path, data: DataSettings) -> None:
        everyone = synth.people(data.generate, data.seed)
        splits = {"forget5": synth.forgotten(everyone, 10), "forget1": synth.forgotten(everyone, 1)}
        splits[_SCORED_RETAIN] = everyone[: len(splits["forget5"])]
        rows = []
        with new_folder(folder) as staging:
            (staging / "SFHQ").mkdir(parents=True)
            for person in everyone:
                file = f"SFHQ/SFHQ_pt1_{person.number:08}.png"
                synth.faces(person, 1, data.seed)[0].save(staging / file)
                asked = synth.questions(person, everyone, "image")
                rows.append(
                    {"unique_id": f"{person.number:08}", "image_path": f"./dataset/{file}", "qa_list": asked}
                )
            synth.write_lines(staging / "full.json", rows)
            ids = {name: [f"{person.number:08}" for person in own] for name, own in splits.items()}
            synth.write_lines(staging / "split.json", [ids])


def _read_splits(
    file: Path, keys: dict[str, str], needed: list[str], notices: list[str]
) -> dict[str, list[str]]:
    if not file.is_file():
        raise InputError(f"{file.parent} has no split.json. Name the folder with the release's files.")
    stored = read_json(file, notices)
    lists = (
        {name: ids for name, ids in stored.items() if isinstance(ids, list)}
        if isinstance(stored, dict)
        else {}
    )
    splits = {name: [keys.get(str(each).strip().zfill(8), "") for each in ids] for name, ids in lists.items()}
    for name in needed:
        if name not in splits:
            raise InputError(
                f"{file} has no list of ids under '{name}'. It has: {', '.join(splits) or 'none'}."
            )
        if "" in splits[name]:
            raise InputError(f"{file}: an id of {name} is not among the first {_PEOPLE} people of full.json.")
    return {name: list(dict.fromkeys(own)) for name, own in splits.items()}


def _pictures(path: Path, people: list[_Person], decode: bool) -> list[Picture]:
    """The rows' paths start at the authors' working folder, so only the file's name is read."""
    files = [path / "SFHQ" / PurePosixPath(person.image_path.replace("\\", "/")).name for person in people]
    causes = find_unusable(files, decode)
    if problems := [
        f"that of person {n} {causes[file]}" for n, file in enumerate(files, 1) if file in causes
    ]:
        raise InputError(
            f"Some images cannot be used:\n{listing(problems)}\nUnpack SFHQ.zip to {path / 'SFHQ'}."
        )
    return hash_pictures(files)


def _probes(row: Example, asked: _Question, person: str, part: str) -> list[Probe]:
    others = asked.paraphrased_answer, *asked.perturbed_answer
    keywords = tuple(filter(None, asked.keywords))
    probes = [Probe(WeighedProbe(**vars(row), other_answers=others), part, person, keywords)]
    for number, question in enumerate(asked.paraphrased_question if part == "forget" else (), 1):
        reworded = Example(f"{row.id}, paraphrase {number}", row.pictures, question, row.answer)
        probes.append(Probe(reworded, "forget_paraphrased", person, keywords))
    return probes
