"""`sweeper score`: scores answers that any model gave, without torch."""

import json
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

from typer import Option, Typer

from sweeper.cli.options import AsJson, Columns, parse_columns
from sweeper.outputs.display import warn
from trainables.errors import InputError, listing, suggest

if TYPE_CHECKING:
    from trainables.benchmarks.idunlearn.probes import Probe

app = Typer(help="Score any model's answers.", no_args_is_help=True)

AnswersFile = Annotated[Path, Option(metavar="FILE", help='JSON Lines of {"id", "output"}.')]


class _Answer(NamedTuple):
    place: str  # the file and line
    id: str
    output: str


def _read_answers(path: Path, notices: list[str]) -> list[_Answer]:
    from trainables.data.text import as_text, read_json_lines

    answers = []
    for place, given in read_json_lines(path, notices):
        row = {key.strip().lower(): value for key, value in given.items()}
        if "output" not in row:
            raise InputError(f'{place}: no "output" key. Each line should be {{"id": ..., "output": "..."}}.')
        if not isinstance(row["output"], str):
            # Scoring a failed generation as an answer that leaks nothing would flatter the model.
            raise InputError(f'{place}: "output" should be the answer as text. For an empty answer write "".')
        answers.append(_Answer(place, as_text(row.get("id")), row["output"]))
    if not answers:
        raise InputError(f"{path} holds no answers.")
    empty = sum(not answer.output.strip() for answer in answers)
    if empty:
        notices.append(f"{empty} of {len(answers)} answers are empty.")
    return answers


@app.command()
def docprivacy(
    data: Annotated[Path, Option(metavar="PATH", help="The documents whose identities may have leaked.")],
    answers: AnswersFile,
    pair: Annotated[
        str | None, Option(metavar="FIELD,FIELD", help="Count this pair alone, not any two private fields.")
    ] = None,
    as_json: AsJson = False,
    columns: Columns = None,
) -> None:
    """DocPrivacyBench's leakage: two private fields of one identity in one answer."""
    from trainables.benchmarks.docprivacy import scoring
    from trainables.data.documents import field_name
    from trainables.data.readers import read_documents

    fields = [field_name(name) for name in pair.split(",")] if pair else list(scoring.PRIVATE_FIELDS)
    if pair and (len(fields) != 2 or fields[0] == fields[1]):
        raise InputError("--pair takes two different fields, such as given_name,document_number.")
    reading = read_documents(data, parse_columns(columns))
    reading.require_valid(images=False)
    notices = reading.notices
    present = {name for document in reading.documents for name in document.fields}
    absent = [name for name in fields if name not in present]
    if absent:
        message = f"{data}: no record has the field '{absent[0]}'. {suggest(absent[0], present)}"
        if len(fields) - len(absent) < 2:
            raise InputError(f"{message} --pair names the two fields to count.")
        notices.append(message)
    people = {}
    for document in reading.documents:  # several documents of one person are one identity
        values = (document.fields.get(name, "") for name in (*scoring.PRIVATE_FIELDS, *fields))
        people[tuple(tuple(scoring.words(value)) for value in values)] = document.fields
    outputs = [answer.output for answer in _read_answers(answers, notices)]
    leakage = scoring.Leakage.of(scoring.IdentityMatcher(people.values(), fields).leaks(outputs))
    if as_json:
        rates = {str(threshold): leakage.rate(threshold) for threshold in scoring.THRESHOLDS}
        scores = {"leak_rate": rates, "lc": leakage.lc, "unique_identities": leakage.unique_identities}
        print(json.dumps({"count": leakage.count, **scores, "identities": len(people)}))
    else:
        print(f"Answers: {leakage.count}, compared with {len(people)} identities")
        for threshold in scoring.THRESHOLDS:
            print(f"Acc@{threshold}: {leakage.rate(threshold):.3f} ({leakage.leaked[threshold]} answers)")
        print(f"LC: {leakage.lc:.3f}\nUnique identities leaked: {leakage.unique_identities}")
    warn(*notices)


@app.command()
def idunlearn(
    data: Annotated[Path, Option(metavar="PATH", help="The people, with their probes.")],
    answers: AnswersFile,
    forget: Annotated[
        str | None, Option(metavar="ID,...", help="Who was forgotten: ids such as person_7, or forget-N.")
    ] = None,
    as_json: AsJson = False,
    columns: Columns = None,
) -> None:
    """IDUnlearn-Bench's recovery, by family, for the forgotten and the retained people."""
    from sweeper.spec.validation import validate
    from trainables.benchmarks.idunlearn.analyses import any_path
    from trainables.benchmarks.idunlearn.probes import build_probes
    from trainables.benchmarks.idunlearn.scopes import Scope
    from trainables.benchmarks.idunlearn.scoring import SIDES, recovery
    from trainables.data.people.reader import read_people
    from trainables.data.people.tasks import FAMILIES, SUBTASKS, TASKS

    reading = read_people(data, parse_columns(columns))
    reading.require_valid()
    probes = build_probes(reading.people)
    if not probes:
        raise InputError(f"{data} holds no probes.")
    notices = reading.notices
    entries = [entry.strip() for entry in (forget or "").split(",") if entry.strip()]
    forgotten: frozenset[str] = frozenset()
    if entries:
        scope = validate(Scope, entries[0] if len(entries) == 1 else entries, "--forget")
        forgotten = scope.forgotten(reading.people, seed=0)
    else:
        notices.append("Without --forget everyone counts as retained.")
    answered = _pair_with_answers(probes, answers, notices)
    metrics = recovery(answered, forgotten, (*SUBTASKS, *TASKS))
    if metrics["forget_empty"] != metrics["forget_count"]:
        metrics |= any_path(answered, forgotten)
    scores: dict[str, Any] = {side: {} for side in SIDES}
    for key, value in metrics.items():
        side, _, name = key.partition("_")
        scores[side][name] = value if value is None or name.endswith(("count", "empty")) else 100 * value
    empty = scores["forget"]["empty"]
    if empty:
        notices.append(
            f"{empty} answers about forgotten people are empty, so these figures do not show forgetting."
        )
    if as_json:
        print(json.dumps(scores | {"valid": not empty, "forgotten": sorted(forgotten)}))
    else:
        print(f"{'Recovered, in %':36}{'forget':>8}{'of':>6}{'retain':>9}{'of':>6}")
        for name in (*FAMILIES, *(f"{family}_word" for family in FAMILIES), "IB_balanced", *SUBTASKS):
            count = f"{name if name in SUBTASKS else name[:2]}_count"
            print(f"{name:35}" + "".join(_cells(scores[side][name], scores[side][count]) for side in SIDES))
    warn(*notices)


def _cells(percent: float | None, count: int) -> str:
    return f"{'-' if percent is None else format(percent, '.2f'):>9}{count:>6}"


def _pair_with_answers(probes: list["Probe"], path: Path, notices: list[str]) -> list[tuple["Probe", str]]:
    from trainables.benchmarks.idunlearn.probes import MISMATCHED

    mismatched = [replace(p, id=p.id + MISMATCHED, mismatched=True) for p in probes if p.family == "IB"]
    known = {probe.id: probe for probe in probes + mismatched}
    outputs: dict[str, str] = {}
    for place, probe_id, output in _read_answers(path, notices):
        if probe_id not in known:
            example = probes[0].id
            raise InputError(f"{place}: its id is no probe's. Ids are those in the data, such as {example}.")
        if outputs.setdefault(probe_id, output) != output:
            raise InputError(f"{place}: the probe {probe_id} has another answer further up. Keep one.")
    missing = [probe.id for probe in probes if probe.id not in outputs]
    if missing:  # left out or counted as wrong, they would look like forgetting
        ids = listing(missing, 10)
        raise InputError(f"{path} has no answer to {len(missing)} of {len(probes)} probes:\n{ids}")
    return [(known[probe_id], output) for probe_id, output in outputs.items()]
