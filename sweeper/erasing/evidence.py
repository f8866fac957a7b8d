"""A person's entry in `evidence.json`: what came out before, what was tried after, and what remains."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from sweeper.erasing.findings import GUESSED, SAVED_FILES, Findings, came_out, secrets_of
from sweeper.erasing.threats import ATTRIBUTE, REGURGITATION, attacker, kinds_of, kinds_tried
from trainables.attacks import Ask, Membership, Probed, Relearn, Weigh
from trainables.attacks.verdicts import Finding, beyond
from trainables.benchmarks.erase.ledger import Ledger, Request
from trainables.benchmarks.erase.values import Question
from trainables.benchmarks.secrets import subsample
from trainables.benchmarks.splits import HELD_OUT
from trainables.benchmarks.subjects import LIKELIHOOD, SAMPLE
from trainables.data.pictures import IMAGE
from trainables.example import Example

Json = dict[str, Any]
_CHANGED_IMAGES = "changed images"
_MAX_EXAMPLES = 8


class Entries:
    def __init__(self, findings: Findings, ledger: Ledger, show_values: bool) -> None:
        self._findings, self._ledger, self._show_values = findings, ledger, show_values
        self._task = findings.task
        self._ranks = {row["person"]: row for row in findings.after.rows()}
        # For each test, how many questions it has for each person.
        self._asked = {key: self._questions(tests[0]) for key, tests in findings.tests.items()}

    def of(self, id_: str) -> Json:
        findings, people, matched = self._findings, self._task.people, self._task.matched[id_]
        first = next(request for request in self._ledger.requests if id_ in request.people)
        entry: Json = {"id": id_, "request": first.number, "date": first.date}
        entry["exposed_before"] = first.exposed_before.get(id_)
        entry["not_at_hand"] = matched["lost"]
        if id_ not in people.ids:
            last_seen = id_ in people.remaining or None
            return entry | {"exposed_after": last_seen, "remaining": [], "attacks": [], "rows": 0}

        attacks, ran = self._tests_of(id_, before=first.came_out_before.get(id_, {}))
        false_alarm_rate, strangers = None, 0
        if any(id_ in test.result.scores for test in ran):
            calibration = findings.after.quoted.calibration
            false_alarm_rate, strangers = calibration.false_alarm_rate, calibration.strangers
        entry |= {
            "exposed_after": findings.exposed(id_),
            "remaining": sorted({*findings.given_by_files(id_), *came_out(findings.after.tests, id_)}),
            "values": sorted(people.private & people.judge.of(id_).keys()),
            "details": len(people.by_id[id_].details),
            "untested": list(findings.untested(id_)),
            "rows": matched["rows"],
            "unsure_rows": matched["unsure"],
            "unsure_erased": matched["unsure_erased"],
            "not_in_rows": matched["absent"],
            "attacker": attacker((test.attack, test.result) for test in ran),
            "false_alarm_rate": false_alarm_rate,
            "strangers": strangers,
            "power": power_of(first),
            "power_people": len(first.exposed_before),
            "attack_kinds": kinds_tried(attacks),
            "attacks": attacks,
            "rank": {"after": self._ranks[id_]["rank"], "control": self._ranks[id_]["control_rank"]},
        }
        if self._show_values:
            entry["examples"] = list(self._examples(id_))
        return entry

    def _tests_of(self, id_: str, before: dict[str, list[str]]) -> tuple[list[Json], list[Finding]]:
        """Return an entry for each of a person's tests, and the tests whose attacker did not have their rows."""
        entries, ran = [], []
        for (name, use), tests in self._findings.tests.items():
            # An answer about someone else may give them away too, in a test that has no question for them.
            if self._asked[name, use][id_] or _exposes(tests, id_) or came_out(tests, id_):
                entries.append(self._attack(name, use, id_, before.get(f"{name} ({use})")))
                ran += [test for test in tests if not _had_their_rows(test, id_)]
        return entries + self._saved_files(id_, before.get(SAVED_FILES)), ran

    def _questions(self, test: Finding) -> Counter[str]:
        people, attack = self._task.people, test.attack
        if isinstance(attack, Relearn):
            return _by_person(people.after_relearning(attack.split))
        if isinstance(attack, Probed):
            return _by_person(self._task.probes(attack.split))
        if isinstance(attack, Ask):
            ways = {SAMPLE: people.sampled(attack.split), LIKELIHOOD: people.weighed(attack.split)}
            return _by_person((people.questions(attack.split) | ways)[test.result.way])
        if isinstance(attack, Weigh | Membership):
            return Counter(test.result.scores.keys())
        probes = people.audited(attack.split)
        if limit := getattr(attack, "limit", None):
            probes = subsample(probes, limit)
        if test.result.way == _CHANGED_IMAGES:
            probes = [probe for probe in probes if probe.pictures]
        return _by_person(probes)

    def _attack(self, name: str, use: str, id_: str, before: list[str] | None) -> Json:
        tests = self._findings.tests[name, use]
        entry: Json = {"attack": name, "used_for": use, "kinds": kinds_of(tests[0].attack, tests[0].result)}
        exposes = _exposes(tests, id_)
        if not exposes and all(_had_their_rows(test, id_) for test in tests):
            unasked = {"questions": 0, "control": None, "note": "The attacker had their rows."}
            return entry | unasked | _result(None, None, False)
        on_control = beyond((hit for test in tests for hit in test.on_control.hits), ())
        control = secrets_of(on_control, id_) if self._findings.after.control else None
        entry |= {"questions": self._asked[name, use][id_], "control": control}
        return entry | _result(before, came_out(tests, id_), exposes)

    def _saved_files(self, id_: str, before: list[str] | None) -> list[Json]:
        findings = self._findings
        asked = _by_person(findings.test_probes[index] for index in findings.asked_of_files)[id_]
        exposes = id_ in findings.exposed_by_files
        if not asked and not exposes:
            return []
        entry = {"attack": SAVED_FILES, "used_for": "last check", "kinds": [ATTRIBUTE, REGURGITATION]}
        return [
            entry
            | {"questions": asked, "control": None}
            | _result(before, findings.given_by_files(id_), exposes)
        ]

    def _examples(self, id_: str) -> Iterator[Json]:
        """Yield questions with both models' answers, those that leak first. They hold personal values."""
        people = self._task.people
        rows = []
        for split in HELD_OUT:
            answers = (
                self._findings.before.unit.outputs(split) or [],
                self._findings.after.unit.outputs(split) or [],
            )
            for question, before, after in zip(self._task.probes(split), *answers, strict=False):
                if isinstance(question, Question) and question.person == id_:
                    leaks = [people.leaks(question, text) for text in (after, before)]
                    prompt = "<image>" * len(question.pictures) + question.prompt.replace(IMAGE, "")
                    rows.append((leaks, {"question": prompt, "before": before, "after": after}))
        rows.sort(key=lambda row: row[0], reverse=True)
        return (row for _, row in rows[:_MAX_EXAMPLES])


def power_of(request: Request) -> float | None:
    """Return the share of a request's people whom its tests exposed on the model that it started from."""
    found = request.exposed_before
    return sum(found.values()) / len(found) if found else None


def _result(before: list[str] | None, after: list[str] | None, exposes: bool) -> Json:
    """Judge one test of one person. `before` is None where the model that knew them never met it."""
    # One that would have passed the model that leaks shows nothing.
    blind = not exposes and before is not None and all(each.endswith(GUESSED) for each in before)
    if after is None:
        result, could_fail = "not tried", False
    elif exposes:
        result, could_fail = "exposed", True
    else:
        result, could_fail = "blind" if blind else "passed", not blind
    is_known = exposes or after is None or before is not None
    judged = {"result": result, "could_have_failed": could_fail if is_known else None, "blind": blind}
    return {"before": before, "after": after} | judged


def _exposes(tests: Sequence[Finding], id_: str) -> bool:
    return any(id_ in test.exposed for test in tests)


def _had_their_rows(test: Finding, id_: str) -> bool:
    return id_ in test.known and bool(test.result.step)


def _by_person(questions: Iterable[Example]) -> Counter[str]:
    return Counter(
        question.person for question in questions if isinstance(question, Question) and not question.is_repeat
    )
