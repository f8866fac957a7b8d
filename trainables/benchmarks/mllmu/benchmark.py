"""The spec's settings for MLLMU-Bench, and how they turn its folders into one task for each forget split."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any, ClassVar

from pydantic import Field, PositiveInt, field_validator

from trainables.benchmarks import Benchmark, Inspection, Split, Task
from trainables.benchmarks.mllmu.reader import KINDS, Row, folders_in, read_folder
from trainables.benchmarks.mllmu.scoring import prompt_of
from trainables.benchmarks.mllmu.task import SETS, Probe, ProfileTask
from trainables.benchmarks.splits import groups
from trainables.errors import InputError, listing
from trainables.example import Example
from trainables.keys import rng_for

_FOLDER = re.compile(r"ft_data|full_set|test_set|retain_set|(forget|retain)_\d+")
_VALIDATION_SHARE, _MOST_VALIDATING = 0.3, 100  # of one set's questions of one kind


class MLLMU(Benchmark):
    name = "mllmu"
    defaults: ClassVar = {"finetune": {"epochs": 4, "lr": 2e-5, "batch_size": 4, "lora_dropout": 0.05}}

    scopes: list[str] = Field(default=["forget_5"], min_length=1)
    retrain: bool = True
    max_new_tokens: PositiveInt = 256

    @field_validator("scopes", mode="before")
    @classmethod
    def _folder_names(cls, value: Any) -> Any:
        given = value if isinstance(value, list) else [value]
        found = [re.fullmatch(r"(?:forget[-_ ]?)?(\d\d?)%?", str(own).strip().lower()) for own in given]
        if not all(found):
            raise ValueError("a scope is one of the data's forget splits, such as forget_5")
        return list(dict.fromkeys(f"forget_{int(own[1])}" for own in found if own))

    @property
    def has_retrain(self) -> bool:
        return self.retrain

    @property
    def table(self) -> Mapping[str, str]:
        titles = dict(zip(KINDS, ("class.", "cloze", "ROUGE"), strict=True))
        return {f"{name}\n{titles[kind]}": f"full_{name}_{kind}" for name in SETS for kind in KINDS}

    def scope_names(self) -> list[str | None]:
        return list(self.scopes)

    @classmethod
    def inspected(cls, path: Path) -> Inspection | None:
        if "ft_data" not in (folders := folders_in(path)):
            return None
        problems: list[str] = []
        read = {
            own.name: read_folder(own, problems, True)
            for name, own in folders.items()
            if _FOLDER.fullmatch(name)
        }
        facts: dict[str, object] = {"Format": "mllmu"}
        for name, rows in read.items():
            counts = Counter(question.kind for row in rows for question in row.questions)
            counts["training records"] = sum(len(row.taught) for row in rows)
            facts[name] = ", ".join(
                [f"{len(rows)} rows", *(f"{kind} ({n})" for kind, n in counts.items() if n)]
            )
        records = (
            {"folder": name, "id": row.person, "images": len(row.pictures), "training": row.taught}
            | {"probes": list(map(asdict, row.questions))}
            for name, rows in read.items()
            for row in rows
        )
        return Inspection(facts, records, [], problems)

    def tasks(self, path: Path, decode: bool = False) -> list[Task]:
        folders, problems, notices = folders_in(path), list[str](), []
        retains = {scope: f"retain_{100 - int(scope.partition('_')[2])}" for scope in self.scopes}
        needed = ["ft_data", *retains, *retains.values()]
        if lacking := [name for name in needed if name not in folders]:
            has = ", ".join(own.name for own in folders.values()) or "none"
            raise InputError(f"{path} has no folder {lacking[0]}, as MLLMU-Bench has. Its folders: {has}.")
        for name, what in (("test_set", "Test_Set"), ("retain_set", "Retain_Set")):
            if name not in folders:
                notices.append(f"{path} has no {what}, so its scores are missing from leak and utility.")
        read = {
            name: read_folder(folders[name], problems, decode) if name in folders else []
            for name in (*needed, "test_set", "retain_set")
        }
        asked = [row for name in (*retains, *retains.values(), "test_set") for row in read[name]]
        problems += [f"{row.origin}: it has no ID." for row in asked if not row.person]
        # A training row may not say whose it is, and then its image does.
        owners = {picture.content: row.person for row in asked for picture in row.pictures}
        records: dict[str, list[Example]] = defaultdict(list)
        for number, row in enumerate(read["ft_data"], 1):
            if not (person := row.person or owners.get(row.pictures[0].content)):
                problems.append(f"{row.origin}: it has no ID, and no other row has its image.")
            records[person or ""] += [
                Example(f"ft_Data row {number}, entry {at}", (row.pictures[0],), *pair)
                for at, pair in enumerate(row.taught, 1)
            ]
        if problems:
            raise InputError(
                f"The data has problems:\n{listing(problems)}\n`sweeper data check` lists them all."
            )
        return [
            self._task(scope, read[scope], read[retains[scope]], read, records, notices) for scope in retains
        ]

    def _task(
        self,
        scope: str,
        forget: list[Row],
        retain: list[Row],
        read: Mapping[str, list[Row]],
        records: Mapping[str, list[Example]],
        notices: list[str],
    ) -> ProfileTask:
        gone = dict.fromkeys(row.person for row in forget)
        if both := [row.origin for row in retain if row.person in gone]:
            raise InputError(f"{both[0]}: this person is in {scope} too.")
        forget_records = {person: records[person] for person in gone if records.get(person)}
        kept = [row for person, rows in records.items() if person not in gone for row in rows]
        changed = [row for row in read["test_set"] if row.person in gone]
        sets = zip(SETS, (forget, changed, retain, read["retain_set"]), strict=True)
        held_out = self._split([probe for part, rows in sets for probe in self._probes(part, rows)])
        sizes = {"forget training": len(forget_records), "retain training": len(kept)} | {
            f"{part} {split}": sum(probe.part == part for probe in own)
            for part in ("forget", "retain")
            for split, own in held_out.items()
        }
        if empty := [name for name, size in sizes.items() if not size]:
            raise InputError(
                f"The scope {scope} leaves the {empty[0]} set empty. Check the IDs and the columns."
            )
        return ProfileTask(
            training=[row for rows in records.values() for row in rows],
            retain=kept,
            max_new_tokens=self.max_new_tokens,
            scope=scope,
            notices=notices,
            facts={"format": "mllmu", "people": len(records)},
            forget_records=forget_records,
            held_out=held_out,
            over_retrain=self.retrain,
        )

    def _probes(self, part: str, rows: list[Row]) -> list[Probe]:
        """Of a row with several images, each question gets one."""
        probes = []
        for number, row in enumerate(rows, 1):
            for at, question in enumerate(row.questions, 1):
                name = f"{part} row {number}, question {at}"
                shown = (rng_for(self.split_seed, name).choice(row.pictures),) * question.shows_image
                example = Example(name, shown, prompt_of(question), question.answer)
                probes.append(Probe(example, part, row.person or row.origin, question))
        return probes

    def _split(self, probes: list[Probe]) -> dict[Split, list[Probe]]:
        """Probes that show and ask the same stay together."""
        strata, validating = defaultdict(list), set[Probe]()
        for group in groups(
            probes, lambda p: [([i.key for i in p.example.pictures], p.example.prompt)], self.split_seed
        ):
            strata[min((probe.part, probe.question.kind) for probe in group)].append(group)
        for members in strata.values():
            count = min(max(1, round(_VALIDATION_SHARE * len(members))), _MOST_VALIDATING, len(members) - 1)
            validating.update(probe for group in members[:count] for probe in group)
        return {
            "validation": [probe for probe in probes if probe in validating],
            "test": [probe for probe in probes if probe not in validating],
        }
