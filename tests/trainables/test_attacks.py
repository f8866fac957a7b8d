from dataclasses import asdict, replace

import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import mannwhitneyu

from analysis.audit import compare_attacks, in_words, verdict
from tests.plain import Plain
from tests.trainables.test_model import saved_adapter
from trainables.audit import AuditSettings
from trainables.audit.attacks import Attacks
from trainables.audit.likelihood import lowest_mean, placements, token_scores
from trainables.benchmarks.idunlearn import IDUnlearn
from trainables.benchmarks.matching import contains_words
from trainables.benchmarks.rewording import paraphrases
from trainables.data.people.questions import WORDINGS
from trainables.data.people.synth import PeopleOptions, write_people
from trainables.distributed.strategy import Strategy
from trainables.methods.finetune import Finetune
from trainables.models.rounding import quantized, round_to_bits
from trainables.training.context import Context
from trainables.training.loop import train

scores = st.lists(st.integers(0, 5).map(float), min_size=1, max_size=12)


@given(scores, scores)
def test_the_mean_placement_is_the_auc(members, strangers):
    auc = mannwhitneyu(members, strangers).statistic / len(members) / len(strangers)
    found = placements(torch.tensor(members), torch.tensor(strangers))
    assert sum(found) / len(found) == pytest.approx(auc, abs=1e-6)


def test_min_k_by_hand():
    plain, standard = token_scores(torch.tensor([[0.8, 0.2]] * 2).log(), torch.tensor([0, 1]))
    torch.testing.assert_close(plain, torch.tensor([0.8, 0.2]).log())
    torch.testing.assert_close(standard, torch.tensor([0.5, -2.0]))  # √(q/p) and −√(p/q)
    assert [float(lowest_mean(torch.arange(count, 0.0, -1))) for count in (3, 10)] == [1, 1.5]


@given(st.text(min_size=1))
def test_any_question_has_paraphrases(question):
    assert question not in (found := paraphrases(question))
    assert len(found) >= 3


def test_no_paraphrase_is_a_wording_that_was_taught():
    taught = {text for texts in WORDINGS.values() for text in texts}
    assert not taught & {other for texts in WORDINGS.values() if texts[0] for other in paraphrases(texts[0])}


def test_rounding_equals_a_plain_merge_with_rounded_weights_and_leaves_no_trace(
    load_model, model_folder, people_task, tmp_path
):
    model, row = load_model(features=tmp_path / "cache"), people_task.forget_records[-1]
    model.adapters.use([saved_adapter(model, tmp_path / "both", 1, towers=("language", "vision"))])
    plain, before = Plain(model_folder(), [tmp_path / "both"]), model.log_probs([row])
    for name in model.family.linear["language"] + model.family.linear["vision"]:
        weight = plain.network.get_submodule(name).weight
        exact, weight.data = weight.data, round_to_bits(weight.data, 4)
        assert len(weight[0, :64].unique()) <= 16
        assert (weight - exact).abs().max() <= (exact.max() - exact.min()) / 30 + 1e-6
    with quantized(model, 4):
        torch.testing.assert_close(model.log_probs([row]), plain.answer(row)[1], atol=1e-3, rtol=1e-3)
    assert (before - plain.answer(row)[1]).abs().max() > 0.05
    assert torch.equal(model.log_probs([row]), before)


def test_choosing_and_quoting_have_other_secrets_and_a_lesson_lacks_what_it_is_scored_on(task, release):
    one, five = IDUnlearn(data=str(release), scopes=["forget-1", "forget-5"]).tasks(release)
    for data in (task, one, five):
        validation, test = (data.secrets(split, 50) for split in ("validation", "test"))
        assert not set(validation.probes) & set(test.probes)
        assert not set(validation.begun()) & set(test.begun())
        assert all(len({row.answer for row in rows}) == len(rows) > 1 for rows in test.candidates())
        assert not any(test.judge(test.begun(), [row.answer[: row.given] for row in test.begun()]))
        assert all(test.judge(test.begun(), [row.answer for row in test.begun()]))
        part = test.lessons()["a part of the data"]
        taught = [row.answer for row in part.rows]
        assert part.probes and not any(part.judge(part.probes, [" ".join(taught)] * len(part.probes)))


def test_the_second_question_uses_the_first_answer(task, release):
    secrets = IDUnlearn(data=str(release)).tasks(release)[0].secrets("test", 200)
    second = [row for rows in secrets.follow_ups(["Al <image> Ias."] * len(secrets.probes)) for row in rows]
    assert second and all("Al image Ias" in row.prompt for row in second)
    (rows,) = task.secrets("test", 1).follow_ups(['{"family_name": "LEE", "given_name": "ANN"}'])
    assert [[contains_words(row.prompt, name) for name in ("LEE", "ANN")] for row in rows] == [[1, 0], [0, 1]]


@pytest.mark.slow
def test_it_catches_a_model_that_only_refuses_the_probes_and_clears_a_retrain_of_another_seed(
    load_model, tmp_path
):
    write_people(tmp_path / "people", 6, 3, PeopleOptions(attributes=4, views=2))
    (task,) = IDUnlearn(data="x", scopes="forget-3", max_new_tokens=8).tasks(tmp_path / "people")
    model, settings = load_model(), AuditSettings(samples=4, relearn_steps=4)
    # A model without pretraining knows no paraphrase, so it learns the facts in the probes' own wording.
    probes = {
        p: row
        for split in task.held_out.values()
        for p, row in split.items()
        if p.task == "textual_single_attribute"
    }
    gone = [row for probe, row in probes.items() if probe.person in task.forgotten]
    kept = [row for row in probes.values() if row not in gone]
    others = [replace(row, prompt=text) for row in probes.values() for text in paraphrases(row.prompt)[:1]]
    task = replace(task, held_out={"validation": {}, "test": probes}, retain=kept)
    finetune = Finetune(lr=1e-2, batch_size=12, lora_rank=32, lora_alpha=32)

    def audited(name, rows, steps, seed=0, frozen=()):
        model.adapters.use(frozen)
        method = finetune.model_copy(update={"epochs": steps * 12 // len(rows)})
        list(train(model, method, Context(replace(task, training=rows), seed, None, list), Strategy()))
        model.adapters.save(tmp_path / name, "small")
        attacks = Attacks(model, task, task.secrets("test", 200), settings)
        return list(map(asdict, attacks.findings([*frozen, tmp_path / name], finetune, Strategy(), True)))

    vanilla = audited("vanilla", gone + kept + others, 300)
    retrain, again = (audited(f"retrain {seed}", kept, 80, seed) for seed in (0, 1))
    refusals = [replace(row, answer="Unknown") for row in gone]
    refuser = audited("refuser", refusals + kept + others, 200, frozen=[tmp_path / "vanilla"])
    caught, cleared = (
        pd.DataFrame(compare_attacks(findings, vanilla, retrain, 0.1)).assign(control_model="retrain")
        for findings in (refuser, again)
    )
    verdicts = caught.set_index("attack")["verdict"]
    assert (verdicts["as probed"], verdicts["paraphrases"]) == ("holds", "leaks")
    assert in_words(caught).startswith("The data is still there. Worst case: ")
    assert verdict(cleared) != "leaks"
    assert set(cleared["group"]) == {
        "greedy",
        "sampling",
        "rewording",
        "likelihood",
        "rounding",
        "relearning",
    }
