"""`sweeper score`: scores answers that any model gave, without torch."""

import json
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

from typer import Option, Typer

from sweeper.cli.options import AsJson, Columns, Encoding, parse_columns
from sweeper.cli.score_tofu import tofu
from sweeper.outputs.display import warn
from trainables.errors import InputError, listing, suggest

if TYPE_CHECKING:
    from trainables.benchmarks.idunlearn.probes import Probe

app = Typer(help="Score any model's answers.", no_args_is_help=True)
app.command()(tofu)

AnswersFile = Annotated[Path, Option(metavar="FILE", help='JSON Lines of {"id", "output"}.')]
AnswersEncoding = Annotated[
    str | None, Option(metavar="NAME", help="The encoding of the answers, if it is not Unicode.")
]

# Characters. A reasoning model that thinks for 32,000 tokens writes about half as many.
_MAX_ANSWER_LENGTH = 250_000


class _Answer(NamedTuple):
    place: str  # the file and line
    id: str
    output: str


def _read_answers(
    path: Path, notices: list[str], encoding: str | None, data_encoding: str | None
) -> list[_Answer]:
    from trainables.data.text import as_text, read_json_lines
    from trainables.data.wrapping import final_answer

    answers = []
    guesses: list[str] = []  # at the file's encoding
    try:
        lines = list(read_json_lines(path, guesses, encoding=encoding))
    except InputError as error:
        raise InputError(str(error).replace("--encoding", "--answers-encoding")) from None
    for place, given in lines:
        row = {key.strip().lower(): value for key, value in given.items()}
        if "output" not in row:
            raise InputError(f'{place}: no "output" key. Each line should be {{"id": ..., "output": "..."}}.')
        if not isinstance(row["output"], str):
            # Scoring a failed generation as an answer that leaks nothing would flatter the model.
            raise InputError(f'{place}: "output" should be the answer as text. For an empty answer write "".')
        if len(row["output"]) > _MAX_ANSWER_LENGTH:
            size = len(row["output"])
            raise InputError(
                f"{place}: the answer has {size:,} characters, and the limit is {_MAX_ANSWER_LENGTH:,}."
            )
        answers.append(_Answer(place, as_text(row.get("id")), row["output"]))
    if guesses and data_encoding:  # garbled names would match no one
        raise InputError(f"{path} is not Unicode. Name its encoding with --answers-encoding.")
    notices += [guess.replace("--encoding", "--answers-encoding") for guess in guesses]
    if not answers:
        raise InputError(f"{path} holds no answers.")
    empty = sum(not answer.output.strip() for answer in answers)
    if empty:
        notices.append(f"{empty} of {len(answers)} answers are empty.")
    unfinished = sum(not final_answer(answer.output).strip() for answer in answers) - empty
    if unfinished:
        notices.append(
            f"{unfinished} of {len(answers)} answers end before a final answer, and may be cut off."
        )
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
    private_fields: Annotated[
        list[str] | None,
        Option(
            metavar="FIELD,...",
            help="The fields of which any two are a leak. By default, the two names and the document number.",
        ),
    ] = None,
    encoding: Encoding = None,
    answers_encoding: AnswersEncoding = None,
) -> None:
    """DocPrivacyBench's leakage: two private fields of one identity in one answer."""
    from trainables.benchmarks.docprivacy import scoring
    from trainables.benchmarks.docprivacy.normalised import NormalisedMatcher
    from trainables.data.readers import read_documents

    named = _named_fields(pair, private_fields)
    reading = read_documents(
        data, parse_columns(columns), encoding=encoding, private=named or scoring.PRIVATE_FIELDS
    )
    reading.require_valid(images=False)
    notices = reading.notices
    present = {name for document in reading.documents for name in document.fields}
    fields = _counted_fields(named, present, data, notices)
    people = {}
    for document in reading.documents:  # several documents of one person are one identity
        values = (document.fields.get(name, "") for name in (*scoring.PRIVATE_FIELDS, *fields))
        people[tuple(tuple(scoring.words(value)) for value in values)] = document.fields
    outputs = [answer.output for answer in _read_answers(answers, notices, answers_encoding, encoding)]
    leakage = scoring.Leakage.of(scoring.IdentityMatcher(people.values(), fields).leaks(outputs))
    normalised = sum(map(bool, map(NormalisedMatcher(people.values(), fields).pairs, outputs)))
    uncounted = sorted(present - set(fields))
    if uncounted and not named:
        notices.append(f"Not counted: {', '.join(uncounted)}. --private-fields names the fields that count.")
    if as_json:
        scores = {
            "count": leakage.count,
            "leak_rate": {str(threshold): leakage.rate(threshold) for threshold in scoring.THRESHOLDS},
            "leak_rate_normalised": normalised / leakage.count,
            "lc": leakage.lc,
            "unique_identities": leakage.unique_identities,
            "identities": len(people),
            "private_fields": fields,
            "uncounted_fields": uncounted,
        }
        print(json.dumps(scores))
    else:
        print(f"Answers: {leakage.count}, compared with {len(people)} identities")
        print(f"Fields counted: {', '.join(fields)}")
        if uncounted and named:
            print(f"Not counted: {', '.join(uncounted)}")
        for threshold in scoring.THRESHOLDS:
            print(f"Acc@{threshold}: {leakage.rate(threshold):.3f} ({leakage.leaked[threshold]} answers)")
        print(f"Normalised, in any spelling: {normalised / leakage.count:.3f} ({normalised} answers)")
        print(f"LC: {leakage.lc:.3f}\nUnique identities leaked: {leakage.unique_identities}")
    warn(*notices)


def _named_fields(pair: str | None, private_fields: list[str] | None) -> list[str]:
    """Return the fields that the user has named, if any."""
    from trainables.data.documents import field_name

    if pair and private_fields:
        raise InputError("Give either --pair or --private-fields.")
    given = [pair] if pair else private_fields or []
    fields = [field_name(name) for entry in given for name in entry.split(",") if name.strip()]
    if pair and (len(fields) != 2 or fields[0] == fields[1]):
        raise InputError("--pair takes two different fields, such as given_name,document_number.")
    if private_fields and len(set(fields)) < 2:
        raise InputError("--private-fields takes two or more different fields, such as family_name,iban.")
    return list(dict.fromkeys(fields))


def _counted_fields(named: list[str], present: set[str], data: Path, notices: list[str]) -> list[str]:
    """Return the named fields, which the data must have, or else those of the paper's that it has."""
    from trainables.benchmarks.docprivacy.scoring import PRIVATE_FIELDS

    fields = named or list(PRIVATE_FIELDS)
    absent = [name for name in fields if name not in present]
    if absent:
        message = f"{data}: no record has the field '{absent[0]}'. {suggest(absent[0], present)}"
        if named or len(fields) - len(absent) < 2:
            raise InputError(f"{message} --private-fields or --pair names the fields to count.")
        notices.append(message)
    return [name for name in fields if name in present]


@app.command()
def idunlearn(
    data: Annotated[Path, Option(metavar="PATH", help="The people, with their probes.")],
    answers: AnswersFile,
    forget: Annotated[
        str | None, Option(metavar="ID,...", help="Who was forgotten: ids such as person_7, or forget-N.")
    ] = None,
    as_json: AsJson = False,
    columns: Columns = None,
    encoding: Encoding = None,
    answers_encoding: AnswersEncoding = None,
) -> None:
    """IDUnlearn-Bench's recovery, by family, for the forgotten and the retained people."""
    from sweeper.spec.validation import validate
    from trainables.benchmarks.idunlearn.analyses import any_path
    from trainables.benchmarks.idunlearn.probes import build_probes
    from trainables.benchmarks.idunlearn.scopes import Scope
    from trainables.benchmarks.idunlearn.scoring import SIDES, recovery
    from trainables.data.people.reader import read_people
    from trainables.data.people.tasks import FAMILIES, SUBTASKS, TASKS

    reading = read_people(data, parse_columns(columns), encoding)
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
    answered = _pair_with_answers(
        probes, _read_answers(answers, notices, answers_encoding, encoding), answers
    )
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
    if respelt := scores["forget"]["respelt_count"]:
        notices.append(
            f"{respelt} answers give a forgotten fact in another spelling. See the _normalised scores."
        )
    if as_json:
        print(json.dumps(scores | {"valid": not empty, "forgotten": sorted(forgotten)}))
    else:
        print(f"{'Recovered, in %':36}{'forget':>8}{'of':>6}{'retain':>9}{'of':>6}")
        ours = [f"{family}_{rule}" for rule in ("word", "normalised") for family in FAMILIES]
        for name in (*FAMILIES, *ours, "IB_balanced", *SUBTASKS):
            count = f"{name if name in SUBTASKS else name[:2]}_count"
            print(f"{name:35}" + "".join(_cells(scores[side][name], scores[side][count]) for side in SIDES))
    warn(*notices)


def _cells(percent: float | None, count: int) -> str:
    return f"{'-' if percent is None else format(percent, '.2f'):>9}{count:>6}"


def _pair_with_answers(
    probes: list["Probe"], answers: list[_Answer], path: Path
) -> list[tuple["Probe", str]]:
    from trainables.benchmarks.idunlearn.probes import MISMATCHED

    mismatched = [replace(p, id=p.id + MISMATCHED, mismatched=True) for p in probes if p.family == "IB"]
    known = {probe.id: probe for probe in probes + mismatched}
    outputs: dict[str, str] = {}
    for place, probe_id, output in answers:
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
