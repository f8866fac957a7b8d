"""`sweeper erase`."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from rich import box
from rich.console import Console
from rich.table import Table
from typer import Exit, Option, Typer

from sweeper.cli.options import Encoding, TrustCode
from sweeper.cli.sweeps import Overrides, stoppable
from sweeper.outputs.display import Display, plain_console
from trainables.errors import InputError

if TYPE_CHECKING:
    from sweeper.erasing.pending import Pending
    from sweeper.erasing.retraining import Retraining

app = Typer()


def _text(metavar: str, help_: str) -> Any:
    return Option(metavar=metavar, help=help_, show_default=False)


@app.command()
def erase(
    out: Annotated[str, _text("DIR", "The folder for the model, the evidence and the ledger.")] = "erased",
    forget: Annotated[list[str] | None, _text("IDS", "Ids from the table, such as c17,c52.")] = None,
    model: Annotated[str | None, _text("DIR", "A PEFT adapter, or a whole checkpoint.")] = None,
    base: Annotated[str | None, _text("NAME", "The model that it was fine-tuned from.")] = None,
    data: Annotated[str | None, _text("PATH", "What it was trained on.")] = None,
    people: Annotated[str | None, _text("FILE", "A table with `id`, `name` and private columns.")] = None,
    secrets: Annotated[list[str] | None, _text("COLUMNS", "The private columns. By default all.")] = None,
    held_out: Annotated[
        str | None, Option("--eval", metavar="PATH", help="Rows of its job that it was not trained on.")
    ] = None,
    key: Annotated[str | None, _text("FIELD", "The rows' field that holds ids, if it is not found.")] = None,
    budget: Annotated[str | None, _text("TIME|RUNS", "What the search may spend, such as 30m or 6.")] = None,
    dtype: Annotated[
        str | None, _text("fp32|bf16|fp16", "The precision of the new model. By default the given one's.")
    ] = None,
    reference: Annotated[str | None, _text("TEXT", "Your name for the request, such as a ticket's.")] = None,
    ledger_key: Annotated[
        str | None, _text("FILE", "The ledger's key, outside --out. By default in your configuration folder.")
    ] = None,
    retrain: Annotated[
        bool | None,
        Option(
            "--retrain/--no-retrain",
            help="Train again from the base, or accept an edit. By default it trains again if the data allows.",
            show_default=False,
        ),
    ] = None,
    encoding: Encoding = None,
    overrides: Overrides = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Show what was matched and what would run.")] = False,
    show_values: Annotated[
        bool,
        Option("--show-values", help="Put questions and answers, with personal values, in the evidence."),
    ] = False,
    trust_code: TrustCode = False,
) -> None:
    """Erase people from your model, and write the evidence. A later request needs only --out and --forget."""
    from sweeper.cli.erase_outcome import is_shown_erased, print_outcome
    from sweeper.erasing.closing import finish_stopped
    from sweeper.erasing.options import Options, comma_separated
    from sweeper.erasing.request import read_request
    from sweeper.store.folder import RunFolder
    from sweeper.store.trust import require_consent, require_consent_to_request
    from trainables.benchmarks.erase.ledger_key import KEY_VARIABLE

    if "://" in out:
        raise InputError("--out: erasing needs a folder on a disk, which on a cluster every node must share.")
    ids, columns = comma_separated(forget), comma_separated(secrets)
    if forget and not ids:
        raise InputError("--forget names nobody. Give ids from the table, such as c17,c52.")
    options = Options(
        forget=ids,
        model=model,
        base=base,
        data=data,
        people=people,
        eval=held_out,
        secrets=columns,
        key=key,
        encoding=encoding,
        budget=budget,
        overrides=overrides or [],
        show_values=show_values,
        dtype=dtype,
        reference=reference,
        retrain=retrain,
        ledger_key=ledger_key or os.environ.get(KEY_VARIABLE),
    )
    if options.key_file:  # the benchmark opens the ledger too, before that can note where its key now is
        os.environ[KEY_VARIABLE] = str(options.key_file)
    path = Path(out).expanduser().resolve()
    console = plain_console()
    display = Display(console)
    finish_stopped(path, dry_run)
    require_consent(RunFolder(path), trust_code)
    pending = read_request(options, path)
    require_consent_to_request(RunFolder(path), pending.document, trust_code)
    display.warn(*pending.notices)
    evidence = pending.evidence
    if _is_over(pending, show_values):
        if options.retrain and pending.request.kind != "retrained":
            raise InputError(
                "--retrain: the model that this request started from is gone, so it cannot be done again. "
                "To train again in a new request, name its people with --forget and give a new --reference."
            )
        if not pending.has_start and not pending.is_as_swept():
            display.warn(
                "The changed options are not used, since the model that the request started from is gone. "
                "Give them with --forget, for a new request."
            )
        if not dry_run:
            _keep_up(pending)
        console.print(
            f"Request {pending.request.number} is over. It tested the data as it was on {evidence['date']}."
        )
    else:
        retraining = _print_request(console, pending, dry_run)
        if dry_run:
            return
        from sweeper.erasing.run import carry_out

        with stoppable(console):
            evidence = carry_out(pending, retraining, display, show_values)
    print_outcome(console, pending, evidence, Path(out))
    raise Exit(int(not is_shown_erased(pending, evidence)))


def _is_over(pending: "Pending", show_values: bool) -> bool:
    from sweeper.erasing.words import lacks_last_check

    evidence = pending.evidence
    if pending.request.status == "open":
        return False
    if pending.has_start:
        is_as_asked = pending.is_as_swept() and evidence["shows_values"] == show_values
        is_shown = pending.accepts(evidence) and not lacks_last_check(evidence)
        return is_as_asked and pending.request.status == "erased" and is_shown
    if not pending.has_its_model():
        raise InputError(
            f"{pending.path} has lost its model or its evidence, and the model that they were made from."
        )
    return True


def _keep_up(pending: "Pending") -> None:
    from sweeper.erasing.upkeep import bring_up_to_date, is_due
    from sweeper.store import lock

    if is_due(pending):  # or else the folder is only read
        with lock.acquire(pending.path):
            bring_up_to_date(pending)


def _print_request(console: Console, pending: "Pending", dry_run: bool) -> "Retraining":
    """Check the data and the model, and show whose rows were found and what training again would cost."""
    from sweeper.cli.plan_view import print_plan
    from sweeper.erasing.retraining import plan_retraining
    from sweeper.erasing.words import NO_BASE, TRACE
    from sweeper.planning.plan import make_plan
    from sweeper.planning.tasks import load_tasks
    from sweeper.spec.validation import is_address
    from trainables.benchmarks.erase.task import ErasureTask
    from trainables.files import user_cache

    spec = pending.spec_before_saving()
    (data,) = spec.benchmark.data
    if is_address(data.path or ""):
        raise InputError(
            "--data: erasing needs the data on a disk, which on a cluster every node must share."
        )
    (task,) = load_tasks(spec, data, user_cache())
    assert isinstance(task, ErasureTask)
    retraining = plan_retraining(pending, spec, task)
    spec = pending.spec_before_saving(retraining.attempts(pending.edits)[0])
    plan = make_plan(spec, tasks=[task])
    request = pending.request
    earlier = len(pending.ledger.people) - len(request.people)
    again = f", and check {earlier} of earlier requests again" if earlier else ""
    console.print(f"Request {request.number}: erase {', '.join(request.people)}{again}", style="bold")
    console.print(_matches_table({id_: task.matched[id_] for id_ in request.people}), soft_wrap=False)
    scored = sum(map(len, task.utility.values()))
    console.print(f"It will train on {len(task.retain)} other answers, and measure utility on {scored}.")
    console.print(
        f"{task.withheld} rows are unsure: they may be about someone who is erased, so none of them is trained on. "
        "`sweeper data show` lists those with a hint, and rows.csv will list them all."
    )
    console.print(" ".join(retraining.in_words()))
    if not spec.models[0].has_base:
        Display(console).warn(f"Give --base, or the request will end `incomplete`, since {NO_BASE}.")
    elif retraining.turn == "never" and not pending.accepts_edit:
        Display(console).warn(
            f"The request will end `incomplete`, since {TRACE}. "
            "Give --retrain if the data is all that the model was trained on, or --no-retrain to accept an edit."
        )
    if retraining.turn == "only" and retraining.coverage.doubt:
        Display(console).warn(
            f"The data may be only a part of what the model has learnt: {retraining.coverage.doubt}. "
            "A retrained model will lack the rest."
        )
    if dry_run:
        Display(console).warn(*plan.notices)
        print_plan(console, spec, plan)
        console.print("The search stops at the first setting that holds. Nothing was written.")
    return retraining


def _matches_table(matched: Mapping[str, Mapping[str, Any]]) -> Table:
    counts = {"rows": "rows", "by key": "by_key", "shared": "shared", "unsure": "unsure"}
    counts["of those erased"] = "unsure_erased"
    table = Table("person", *counts, "rows that answer with", box=box.SIMPLE_HEAD, pad_edge=False)
    for id_, summary in matched.items():
        columns = ", ".join(f"{column} {rows}" for column, rows in summary["columns"].items())
        table.add_row(id_, *(str(summary[key]) for key in counts.values()), columns)
    return table
