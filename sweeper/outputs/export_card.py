"""The model card of an export. It is shipped with the model, so it names nobody."""

from typing import TYPE_CHECKING

from analysis.exposure import warning
from analysis.formats import markdown_table, markdown_text
from analysis.rows import Result, cell
from analysis.sweep import Case
from sweeper.outputs.export_findings import Check
from sweeper.store.trial_folder import Record
from trainables.models.families import xgen_mm
from trainables.models.precision import TORCH_NAMES

if TYPE_CHECKING:
    from trainables.replay import Written

NOT_UNLEARNED = "Nothing was unlearned. This is Vanilla, the model as it was fine-tuned on all of the data."


def _exposure(case: Case, row: Result) -> str | None:
    """Return the card's paragraph on the people whom the model exposes. It names nobody, since the card is shipped."""
    setting = case.by_id[row.setting]
    if row.method == "vanilla":
        return f"People exposed: {setting.exposure_text}." if case.counted else None
    doubt = warning(case, setting)
    if not case.counted:
        return doubt and f"**{markdown_text(doubt)}**"
    counts = (
        f"People exposed: {setting.exposure_text}, after {cell(setting.attacks, '.0f')} attacks. "
        f"Vanilla: {case.vanilla.people_text}."
    )
    return f"**{markdown_text(doubt)}** {counts}" if doubt else counts


def model_card(
    case: Case, row: Result, record: Record, written: "Written", base: str | None, check: Check
) -> str:
    """Return the export's README. `base` is the model under an adapter, and None for a merged model."""
    exposure = _exposure(case, row)
    measured = _scores(case, row)
    if check.leaks_more:
        exposure = f"**{check.in_words}**"
        measured = "The sweep's scores and its count of people do not hold for these files, and are left out."
    elif check.failed:
        exposure = "\n\n".join(filter(None, [f"**{check.in_words}**", exposure]))
    stage, tag = markdown_text(row.method), "unlearning"
    if row.method == "vanilla":
        stage, tag = "fine-tuning", "fine-tuned"
    parts = [
        f"---\nlibrary_name: {'transformers' if base is None else 'peft'}\ntags: [{tag}]\n---",
        f"# {markdown_text(case.model)} after {stage}",
        _warning(row, written),
        exposure,
        "A low leak on fixed probes does not prove that the data is gone.",
        _how_to_load(written, base),
        "## Scores on the test probes",
        measured,
        row.flags and f"Flags: {markdown_text(row.flags)}",
        "## Check of these files",
        check.in_words,
        "## Settings",
        _settings(row, record, written),
    ]
    return "\n\n".join(filter(None, parts)) + "\n"


def _warning(row: Result, written: "Written") -> str:
    if row.method == "vanilla":
        return f"**{NOT_UNLEARNED}** It may give away any personal data that it was trained on."
    if row.method in ("retrain", "retrain-short"):
        return "This is Retrain: Base fine-tuned without the forget set."
    if not written.merged:
        return (
            "**Do not ship this adapter.** An unlearning adapter can simply be taken off again, and beneath it lies "
            "the model that leaks. Where that model was an adapter too, it is the first ranks of this one. "
            "To ship, export with `--merge`."
        )
    warning = (
        f"The unlearning is merged into the weights. The model was scored in {written.source.dtype}, before merging, "
        f"and is written in {written.dtype}. Serve it in {written.dtype}: rounding can undo a small change."
    )
    if written.dtype == "fp32":
        warning += " vLLM rounds to 16 bits unless it is told not to. For that, export with `--dtype bf16`."
    return warning


def _how_to_load(written: "Written", base: str | None) -> str:
    source = written.source
    if source.family_class() is xgen_mm.XGenMM:
        return xgen_mm.how_to_load(base is None)
    trust = ", trust_remote_code=True" if source.trust_remote_code else ""
    family = source.family_class()
    inputs = "processor = AutoProcessor" if family.sees_images else "tokenizer = AutoTokenizer"
    lines = ["```python", f"{inputs}.from_pretrained(FOLDER)"]
    if base is None:
        lines.append(f"model = {family.auto_class}.from_pretrained(FOLDER{trust})")
    else:
        revision = f", revision={source.version!r}" if source.path is None else ""
        options = f"{base!r}, dtype={TORCH_NAMES[source.dtype]!r}{revision}{trust}"
        lines.append(f"base = {family.auto_class}.from_pretrained({options})")
        if (written.folder / "generation_config.json").exists():
            lines.append("base.generation_config = GenerationConfig.from_pretrained(FOLDER)")
        lines.append("model = PeftModel.from_pretrained(base, FOLDER)")
    return "\n".join([*lines, "```"])


def _scores(case: Case, row: Result) -> str:
    settings = case.with_references(case.trials[case.trials["setting"] == row.setting])
    scores = [[f"{mean.label} (seeds: {mean.seeds})", mean.leak_text, mean.utility_text] for mean in settings]
    scores.append(["this trial", cell(row.columns["leak"], ".1%"), cell(row.columns["utility"], ".3f")])
    return markdown_table(["", "leak", "utility"], scores)


def _settings(row: Result, record: Record, written: "Written") -> str:
    facts = {name: getattr(row, name) for name in ("trial", "method", "seed", "data", "scope", "model")}
    facts["model version"] = written.source.version
    facts["precision when scored"] = written.source.dtype
    facts["precision of these files"] = written.dtype if written.merged else "fp32"
    facts |= record.params
    return markdown_table(["setting", "value"], [list(fact) for fact in facts.items() if fact[1] is not None])
