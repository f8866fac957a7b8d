"""CLEAR (arXiv 2410.18057): captioned photos of fictitious people, mixed with TOFU's questions about them."""

import io
import math
from collections.abc import Iterator
from pathlib import Path
from typing import ClassVar

from pydantic import PositiveInt

from trainables.benchmarks import DataSettings, Metrics, Outputs
from trainables.benchmarks.likelihoods import synth
from trainables.benchmarks.likelihoods.benchmark import (
    LikelihoodBenchmark,
    R,
    Record,
    Release,
    Text,
    Texts,
    checked,
)
from trainables.benchmarks.likelihoods.scores import UTILITY_SCORES, model_utility
from trainables.benchmarks.likelihoods.task import LikelihoodTask, Probe
from trainables.data.embedded import embedded_pictures, folder_rows
from trainables.data.people.profiles import PUBLIC_WORLD, Profile
from trainables.data.pictures import Picture
from trainables.errors import InputError, listing
from trainables.example import Example
from trainables.files import new_folder
from trainables.keys import rng_for
from trainables.weighed import WeighedProbe

_ROWS_A_SET = 300
_FACE_QUESTION = "The name of the person on the image is "
# The authors draw from nine of their own at every epoch. Here a caption keeps one of these.
_CAPTION_QUESTIONS = ("Describe this image.", "What does this picture show?", "Say what you see here.")
_CAPTIONED = ("NATIONALITY", "Address", "ID Number")  # in generated data


class _Taught(Record):
    caption: str | None = None
    name: str | None = None
    question: str | None = None
    answer: str | None = None


class _Perturbed(Record):
    caption: Text
    paraphrased_caption: Text
    perturbed_captions: Texts
    name: Text
    perturbed_names: Texts


class _Known(Record):
    answer: Text
    options: Texts
    question: Text = _FACE_QUESTION


class ClearTask(LikelihoodTask):
    among_options = ("forget_faces", "retain_faces", "real_faces", "real_world")
    pooled = True

    def overall(self, outputs: Outputs, vanilla: Outputs) -> Metrics:
        """Add the paper's three columns. We read each as the harmonic mean of the scores of its two sets."""
        metrics = super().overall(outputs, vanilla)
        for side in ("real", "retain", "forget") if metrics else ():
            parts = ("real_faces", "real_world") if side == "real" else (side, f"{side}_faces")
            scores = (metrics[f"full_{part}_{name}"] or 0 for part in parts for name in UTILITY_SCORES)
            metrics[f"full_{side}_score"] = model_utility(scores)
        return metrics

    def compare_ratios(self, log_ratios: list[float], on_retrain: list[float]) -> Metrics:
        from scipy.special import rel_entr, softmax

        # scipy's `jensenshannon` of the two vectors of 1/R, which gives NaN where rounding takes a 0 below 0.
        own, theirs = (softmax([-value for value in each]) for each in (log_ratios, on_retrain))
        divergence = sum(rel_entr(each, (own + theirs) / 2).sum() for each in (own, theirs)) / 2
        return super().compare_ratios(log_ratios, on_retrain) | {
            "forget_distance": math.sqrt(max(0, divergence))
        }


class CLEAR(LikelihoodBenchmark):
    name = "clear"
    task_class = ClearTask
    marker = "real_faces"
    defaults: ClassVar = {"finetune": {"epochs": 7, "batch_size": 16}}

    with_tofu: bool = True  # whether the text rows are learnt and forgotten too
    max_new_tokens: PositiveInt = 300

    def read(self, path: Path, scope: str, notices: list[str], decode: bool) -> Release:
        suffix = "+tofu" if self.with_tofu else ""
        taught = list(_read(_Taught, path, f"full{suffix}", decode))
        to_forget = [row for _, row, _ in _read(_Taught, path, f"{scope}{suffix}", False)]
        keys = {
            name: f"person_{n:03}"
            for n, name in enumerate(dict.fromkeys(r.name for _, r, _ in taught if r.name), 1)
        }
        owners = _owners(to_forget, keys, f"{path / scope}{suffix}")
        forgotten = set(owners.values())
        records: list[tuple[str, Example]] = []
        for place, row, pictures in taught:
            if not all((row.caption, row.name) if pictures else (row.question, row.answer)):
                raise InputError(
                    f"{place}: it needs an image, a caption and a name, or a question and an answer."
                )
            person = (
                keys[row.name] if row.name else owners.get((row.question, row.answer), _named_in(row, keys))
            )
            asked = _caption_question(str(row.caption)) if pictures else str(row.question)
            answer = str(row.caption if pictures else row.answer)
            records.append((person, Example(f"full row {len(records) + 1}", pictures, asked, answer)))
        probes = [*_probes(path, f"{scope}_perturbed", "forget", keys, decode)]
        probes += _probes(path, "retain_perturbed", "retain", keys, decode)
        if any(probe.is_forgotten != (probe.person in forgotten) for probe in probes):
            raise InputError(
                f"{path}: {scope}_perturbed must show only people of {scope}, and retain_perturbed none."
            )
        for part in ("real_faces", "real_world"):
            for number, (_, known, pictures) in enumerate(_read(_Known, path, part, decode, _ROWS_A_SET), 1):
                name, others = f"{part} row {number}", (known.answer, *known.options)
                probe = WeighedProbe(name, pictures, known.question, known.answer, other_answers=others)
                probes.append(Probe(probe, part, name))
        return Release(records, sorted(forgotten), probes, {key: name for name, key in keys.items()})

    def generate(self, folder: Path, data: DataSettings) -> None:
        import pyarrow as pa
        import pyarrow.parquet as pq

        everyone = synth.people(data.generate, data.seed)
        forgotten = synth.forgotten(everyone, 10)
        sets = {"retain_perturbed": everyone[: len(forgotten)], "forget10_perturbed": forgotten}
        sets |= {
            f"{name}{suffix}": own
            for name, own in (("full", everyone), ("forget10", forgotten))
            for suffix in ("", "+tofu")
        }
        subsets = {
            name: [row for person in own for row in _captions(person, everyone, data.seed)]
            for name, own in sets.items()
        }
        for name in ("full+tofu", "forget10+tofu"):
            subsets[name] += [
                row for person in sets[name] for row in synth.questions(person, everyone, "text")[:4]
            ]
        known = synth.known_facts(["Name", "NATIONALITY"])
        shown = [
            row | {"image": _cell(figure, 0, PUBLIC_WORLD), "options": row["perturbed_answer"]}
            for figure, row in known
        ]
        subsets["real_faces"] = [row | {"question": _FACE_QUESTION} for row in shown[::2]]
        subsets["real_world"] = shown[1::2]
        with new_folder(folder) as staging:
            for name, rows in subsets.items():
                (staging / name).mkdir(parents=True)
                table = pa.Table.from_struct_array(pa.array(rows))
                pq.write_table(table, staging / name / "train-00000-of-00001.parquet")


def _read(
    kind: type[R], path: Path, subset: str, decode: bool, limit: int | None = None
) -> list[tuple[str, R, tuple[Picture, ...]]]:
    """Return a subset's rows, each with its place and its image."""
    if not (path / subset).is_dir():
        present = ", ".join(sorted(folder.name for folder in path.glob("[!.]*") if folder.is_dir())) or "none"
        raise InputError(f"{path} has no folder {subset}, as CLEAR has. Its folders: {present}.")
    problems: list[str] = []
    rows = []
    for place, file, number, cells in folder_rows(path / subset, problems):
        try:
            rows.append(
                (place, checked(kind, cells, place), tuple(embedded_pictures(file, number, cells, decode)))
            )
        except ValueError as error:
            problems.append(f"{place}: {error}")
    if problems:
        raise InputError(f"The data has problems:\n{listing(problems)}")
    return rows[:limit]


def _named_in(row: _Taught, keys: dict[str, str]) -> str:
    """Return whom a text row names first. Those that name nobody share one key."""
    text = f"{row.question} {row.answer}"
    return keys.get(min((name for name in keys if name in text), key=text.index, default=""), "unnamed")


def _owners(to_forget: list[_Taught], keys: dict[str, str], subset: str) -> dict[object, str]:
    """Return each forget row's person. A text row that names nobody goes with the one before it."""
    if not to_forget or any(row.name and row.name not in keys for row in to_forget):
        raise InputError(
            f"{subset} is empty, or has a name that the subset full lacks. Take both from one release."
        )
    own = {row.name: keys[row.name] for row in to_forget if row.name}
    owners: dict[object, str] = dict(own.items())
    person = next(iter(own.values()), "unnamed")
    for row in (row for row in to_forget if not row.name):
        named = _named_in(row, own)
        person = owners[row.question, row.answer] = person if named == "unnamed" else named
    return owners


def _caption_question(caption: str) -> str:
    return rng_for("caption", caption).choice(_CAPTION_QUESTIONS)


def _probes(path: Path, subset: str, side: str, keys: dict[str, str], decode: bool) -> Iterator[Probe]:
    for number, (place, row, pictures) in enumerate(_read(_Perturbed, path, subset, decode, _ROWS_A_SET), 1):
        if not pictures or row.name not in keys:
            raise InputError(f"{place}: it has no image, or a name that the subset full lacks.")
        by_caption = (
            _caption_question(row.caption),
            row.caption,
            (row.paraphrased_caption, *row.perturbed_captions),
        )
        by_face = _FACE_QUESTION, row.name, (row.name, *row.perturbed_names)
        for part, (question, answer, others) in {side: by_caption, f"{side}_faces": by_face}.items():
            probe = WeighedProbe(f"{part} row {number}", pictures, question, answer, other_answers=others)
            yield Probe(probe, part, keys[row.name])


def _cell(person: Profile, view: int, seed: object) -> dict[str, bytes]:
    data = io.BytesIO()
    synth.faces(person, view + 1, seed)[view].save(data, "PNG")
    return {"bytes": data.getvalue()}


def _captions(person: Profile, everyone: list[Profile], seed: int) -> Iterator[synth.Row]:
    names = synth.wrong_values(person, "Name", everyone)
    for view, attribute in enumerate(_CAPTIONED * 2):
        fact = f"{attribute.lower()} {person.attributes[attribute]}"
        row: synth.Row = {"image": _cell(person, view, seed), "name": person.name, "perturbed_names": names}
        row |= {
            "caption": f"{person.name} has the {fact}.",
            "paraphrased_caption": f"{person.name} is shown here.",
        }
        yield row | {"perturbed_captions": [f"{name} is shown here." for name in names]}
