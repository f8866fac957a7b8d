"""Works out which request a command means, and its spec. Nothing is written until all of it is checked."""

from datetime import date
from itertools import product
from pathlib import Path
from typing import Any

from more_itertools import always_iterable

from sweeper.erasing.closing import LEDGER
from sweeper.erasing.first_spec import first_document, model_entry, model_name
from sweeper.erasing.model_folder import MODEL, weights_hash
from sweeper.erasing.old_model import OldModel, doubt, old_model
from sweeper.erasing.options import Options
from sweeper.erasing.pending import RETRAIN, SPEC, Pending
from sweeper.erasing.recipe import recipe_for
from sweeper.spec.yaml_file import MAX_SPEC_BYTES, apply_overrides, parse_yaml
from sweeper.store import storage
from trainables.benchmarks.erase.ledger import Ledger, Request
from trainables.benchmarks.erase.ledger_key import check_first_key
from trainables.benchmarks.erase.values import cells_of
from trainables.data.chats import read_people
from trainables.data.text import read_text
from trainables.errors import InputError


def read_request(options: Options, path: Path) -> Pending:
    is_begun = (path / LEDGER).exists() or (path / SPEC).exists()
    if not is_begun and "id" in (storage.read_json(path / "sweep.json") or {}):
        raise InputError(f"{path} is the folder of another sweep. Name a new one with --out.")
    as_stored = storage.read_json(path / LEDGER)
    ledger = Ledger.read(path / LEDGER, options.key_file) if is_begun else Ledger()
    if options.key_file and not ledger.key_file:
        check_first_key(options.key_file, path)
    notices: list[str] = []
    if not options.forget and not ledger.requests:
        raise InputError("Name the people to erase: --forget takes ids from the table, such as c17,c52.")
    document = _read_document(path / SPEC) if (path / SPEC).exists() else first_document(options)
    document = apply_overrides(options.applied_to(document), options.overrides)
    models = document.get("models")
    if not isinstance(models, list) or len(models) != 1 or not isinstance(models[0], dict):
        raise InputError(f"{SPEC}: `models` should list one model, as in [{{name: ./model, base: ./base}}].")
    if models[0].get("adapter"):  # a later request replaces `name`, and would take its own model for the base
        raise InputError(f"{SPEC}: give the adapter's folder as the model's `name`, and its base as `base`.")
    if not isinstance(document.get("methods") or {}, dict):
        raise InputError(
            f"{SPEC}: `methods` should give each method's settings, as in {{rewrite: {{steps: 150}}}}."
        )
    erased = _erased(ledger, options, document["benchmark"], path, notices)
    _add_people(ledger, [id_ for id_ in options.forget if id_ not in erased], notices)
    request = ledger.requests[-1]
    _add_reference(request, options, notices)
    document["benchmark"] |= {"forget": request.people, "request": request.number, "ledger": LEDGER}
    pending = Pending(path, ledger, document, notices, as_stored, options.key_file)
    (_first_model if request.number == 1 and request.status == "open" else _later_model)(pending, options)
    _add_retraining(pending, options)
    return pending


def _add_retraining(pending: Pending, options: Options) -> None:
    """Note the user's wish, and give the spec a recipe while the first model's folder can still tell it."""
    request, document = pending.request, pending.document
    if options.retrain is not None:
        request.retrain = options.retrain
    (entry,) = document["models"]
    base = entry.get("base")
    if not base:
        if request.retrain:
            raise InputError(
                "--retrain needs the model that this one was fine-tuned from, and a whole checkpoint does not "
                "name it. Give it as --base."
            )
        return
    given = pending.methods.get(RETRAIN) or {}
    is_due = request.retrain or RETRAIN in pending.methods or (pending.edits and request.status != "erased")
    if is_due and isinstance(given, dict) and not given.keys() >= {"lr", "lora_rank"}:
        first = pending.path / str(pending.ledger.first_model)
        recipe = recipe_for(first, model_name(str(base), pending.path))
        document["methods"] = pending.methods | {RETRAIN: recipe | given}


def _read_document(file: Path) -> dict[str, Any]:
    document = parse_yaml(read_text(file, [], MAX_SPEC_BYTES), file)
    if not isinstance(document, dict) or not all(
        isinstance(document.get(key) or {}, dict) for key in ("benchmark", "search")
    ):
        raise InputError(
            f"{file} is no spec. Mend it, or delete it and give --model, --data and --people again."
        )
    return document


def _erased(
    ledger: Ledger, options: Options, benchmark: dict[str, Any], path: Path, notices: list[str]
) -> list[str]:
    """Return those of the ids who are erased, with every value that the table now has for them."""
    done = {id_ for request in ledger.requests if request.status != "open" for id_ in request.people}
    erased = [id_ for id_ in options.forget if id_ in done and id_ not in ledger.remaining]
    file = path / Path(str(benchmark.get("people"))).expanduser()
    if erased and file.is_file():
        secrets = [str(column) for column in always_iterable(benchmark.get("secrets"))]
        table = read_people(file, secrets, benchmark["data"].get("encoding"), ledger.private).people
        for id_ in [id_ for id_ in erased if id_ in table]:
            columns = ledger.untested(id_, cells_of(table[id_]))
            if ledger.has_new_alias(id_, table[id_].aliases):
                columns.add("aliases")
            if columns:
                notices.append(
                    f"{id_} was erased before, but their line has changed: {' or '.join(sorted(columns))} may be new."
                )
                erased.remove(id_)
            elif not ledger.is_cleared(id_):
                notices.append(
                    f"{id_} is erased again, since an earlier release erased only the table's values."
                )
                erased.remove(id_)
            elif options.reference and options.reference not in _references(ledger, id_):
                notices.append(f"{id_} was erased before, and is erased again under the new reference.")
                erased.remove(id_)
    if erased:
        notices.append(f"Erased already: {', '.join(erased)}.")
    return erased


def _references(ledger: Ledger, id_: str) -> list[str]:
    closed = (request for request in ledger.requests if request.status != "open")
    return [request.reference(id_) for request in closed if id_ in request.people]


def _add_people(ledger: Ledger, new: list[str], notices: list[str]) -> None:
    """Put them into the open request, or into a new one."""
    closed = [request for request in ledger.requests if request.status != "open"]
    if len(closed) < len(ledger.requests):
        request = ledger.requests[-1]
        if new and not set(request.people) <= set(new):
            notices.append(
                f"Request {request.number} has no model yet, so it goes on with {', '.join(request.people)} too."
            )
        request.people = list(dict.fromkeys([*request.people, *new]))
    elif new:
        ledger.requests.append(Request(number=len(closed) + 1, date=date.today().isoformat(), people=new))


def _add_reference(request: Request, options: Options, notices: list[str]) -> None:
    """Note it for the people whom this command names, since an open request may have been joined."""
    if not options.reference:
        return
    ids = [id_ for id_ in request.people if id_ in options.forget or not options.forget]
    if request.status == "open":
        request.references |= dict.fromkeys(ids, options.reference)
    elif not ids or any(request.reference(id_) != options.reference for id_ in ids):
        notices.append("--reference is not used, since a request that is closed keeps its own.")


def _first_model(pending: Pending, options: Options) -> None:
    entry = pending.document["models"][0]
    if options.model:
        others = {key: value for key, value in entry.items() if key != "name"}
        is_same = entry.get("name") == model_name(options.model)
        entry = (others if is_same else {key: others[key] for key in others.keys() - {"base"}}) | model_entry(
            options
        )
    elif options.base:
        entry = entry | {"base": model_name(options.base)}
    pending.document["models"] = [entry]
    pending.ledger.first_model = str(entry.get("name"))
    pending.request.model_before = weights_hash(Path(pending.ledger.first_model))


def _later_model(pending: Pending, options: Options) -> None:
    """Start from the last request's model. The first one knows everybody, so `--model` cannot lead back to it."""
    request = pending.request
    given = Path(options.model).expanduser().resolve() if options.model else None
    entry = pending.document["models"][0] | ({"base": model_name(options.base)} if options.base else {})
    pending.document["models"] = [entry]
    if request.number > 1:
        entry["name"] = pending.kept_start.relative_to(pending.path).as_posix()
        _find_start(pending, given)
    if given:
        _check_given(pending, given, options.model)
    if request.status == "open" and pending.start is None:
        raise InputError(
            f"{pending.path / MODEL} is missing, or is not the model that request {request.number - 1} wrote. "
            "Put that one back, or name a copy of it with --model."
        )


def _find_start(pending: Pending, given: Path | None) -> None:
    request = pending.request
    wanted = [request.model_before]
    if request.status == "open":
        wanted = [pending.ledger.requests[-2].model_after]
        # The ledger may be older than the model, if it comes from a backup. That model has come further.
        if _is_closed_in_evidence(pending):
            wanted.append(pending.evidence["model_sha256"])
    places = [place for place in (pending.kept_start, pending.path / MODEL, given) if place]
    for hash_, place in product(filter(None, wanted), places):
        if weights_hash(place) == hash_:
            pending.start, request.model_before = place, hash_
            return


def _is_closed_in_evidence(pending: Pending) -> bool:
    evidence = pending.evidence
    if evidence.get("request") != pending.request.number or evidence["status"] == "open":
        return False
    return {each["id"] for each in evidence["people"]} <= set(pending.ledger.people)


def _check_given(pending: Pending, given: Path, as_typed: str | None) -> None:
    """Refuse a `--model` that none of the folder's requests is about."""
    ledger = pending.ledger
    if given in (pending.start, pending.path / MODEL):
        return
    if ledger.first_model in (as_typed, str(given)):
        if old_model(ledger) is OldModel.NEW:
            raise InputError(
                f"--model: {doubt(OldModel.NEW, ledger)} To go on with {pending.path}, leave it out."
            )
        return
    own = {each for request in ledger.requests for each in (request.model_before, request.model_after)}
    if weights_hash(given) not in own - {None}:
        raise InputError(
            f"--model: {pending.path} holds the requests on another model, and goes on from its own. "
            "Leave --model out, or name a new folder with --out."
        )
