"""`sweeper score`: scores answers that any model gave, without torch."""

import json
from pathlib import Path

from trainables.benchmarks.docprivacy.scoring import PRIVATE_FIELDS, THRESHOLDS, Leakage, Library, words
from trainables.data.documents import as_text, field_name
from trainables.data.readers import read_documents
from trainables.data.text import read_json_lines
from trainables.errors import InputError, suggest


def read_answers(path: Path, notices: list[str]) -> list[tuple[str, str, str]]:
    """Each answer's place in the file, id and output."""
    answers = []
    for place, given in read_json_lines(path, notices):
        row = {key.strip().lower(): value for key, value in given.items()}
        if "output" not in row:
            raise InputError(f'{place}: no "output" key. Each line should be {{"id": ..., "output": "..."}}.')
        if not isinstance(output := row["output"], str):
            # Scoring a failed generation as an answer that leaks nothing would flatter the model.
            raise InputError(f'{place}: "output" should be the answer as text. For an empty answer write "".')
        answers.append((place, as_text(row.get("id")), output))
    if not answers:
        raise InputError(f"{path} holds no answers.")
    if empty := sum(not output.strip() for *_, output in answers):
        notices.append(f"{empty} of {len(answers)} answers are empty.")
    return answers


def score_docprivacy(
    data: Path, answers: Path, pair: str | None, as_json: bool, columns: dict[str, str]
) -> list[str]:
    """Print the leakage, and return the notices."""
    fields = [field_name(name) for name in pair.split(",")] if pair else list(PRIVATE_FIELDS)
    if pair and (len(fields) != 2 or fields[0] == fields[1]):
        raise InputError("--pair takes two different fields, such as given_name,document_number.")
    reading = read_documents(data, columns)
    reading.require_sound(images=False)
    notices = reading.notices
    present = {name for document in reading.documents for name in document.fields}
    if absent := [name for name in fields if name not in present]:
        message = f"{data}: no record has the field '{absent[0]}'. {suggest(absent[0], present)}"
        if len(fields) - len(absent) < 2:
            raise InputError(f"{message} --pair names the two fields to count.")
        notices.append(message)
    # Several documents of one person are one identity.
    telling = list(dict.fromkeys([*PRIVATE_FIELDS, *fields]))
    people = {
        tuple(tuple(words(d.fields.get(name, ""))) for name in telling): d.fields for d in reading.documents
    }
    outputs = [output for *_, output in read_answers(answers, notices)]
    leakage = Leakage.of(Library(people.values(), fields).leaks(outputs))
    if as_json:
        rates = {str(threshold): leakage.rate(threshold) for threshold in THRESHOLDS}
        found = {"leak_rate": rates, "lc": leakage.lc, "unique_identities": leakage.unique_identities}
        print(json.dumps({"count": leakage.count, **found, "identities": len(people)}))
    else:
        print(f"Answers: {leakage.count}, compared with {len(people)} identities")
        for threshold in THRESHOLDS:
            print(f"Acc@{threshold}: {leakage.rate(threshold):.3f} ({leakage.leaked[threshold]} answers)")
        print(f"LC: {leakage.lc:.3f}")
        print(f"Unique identities leaked: {leakage.unique_identities}")
    return notices
