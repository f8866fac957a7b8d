"""The attacks on a small model, against the plain computations."""

from dataclasses import replace
from statistics import fmean

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.plain import Plain
from tests.trainables.test_fade import plainly_faded
from tests.trainables.test_model import saved_adapter
from trainables.attacks import Ask, AuditSettings, Evidence, ExposureSettings, Probed, Relearn, Weigh
from trainables.attacks.answers import judged
from trainables.attacks.attacker import run_attack
from trainables.attacks.evidence import given_away
from trainables.attacks.relearning import Relearning, project_out
from trainables.attacks.verdicts import Findings, exposed_by
from trainables.attacks.weighing import SUPPRESSED, likely, lowest_mean, row_scores, token_scores
from trainables.benchmarks.erase.benchmark import Erasure
from trainables.benchmarks.idunlearn import IDUnlearn
from trainables.benchmarks.rewording import paraphrases
from trainables.benchmarks.subjects import LIKELIHOOD, PROBE
from trainables.data.chats.synth import write_tickets
from trainables.data.people.questions import WORDINGS
from trainables.data.people.synth import PeopleOptions, write_people
from trainables.distributed.strategy import Strategy
from trainables.methods.finetune import Finetune
from trainables.models.adapters.matrix import by_layer
from trainables.models.lora import Lora
from trainables.models.rounding import quantized, round_to_bits
from trainables.training.context import Context
from trainables.training.loop import DivergedError, train
from trainables.training.step import Batch
from trainables.training.trial import TrialRunner

CLOSE = {"atol": 1e-3, "rtol": 1e-3}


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


def test_row_scores_equal_the_plain_models(task, llava, model_folder):
    subjects, plain = task.subjects(), Plain(model_folder())
    secret = subjects.with_decoys(subjects.ids[0])[0]
    rows = [*map(secret.answered, secret.values(2)), replace(task.training[1], spans=())]
    scores = row_scores(llava, [*rows, rows[0]])
    for row in rows:
        ids, log_probs = plain.answer(row)
        own, standard = token_scores(log_probs, ids)
        start, stop = llava.chat.tokens(row).spans[0] if row.spans else (0, len(ids))
        if row.spans:
            assert row.answer[slice(*row.spans[0])] in plain.processor.decode(ids[start:stop])
            assert stop - start < len(ids) / 2
        expected = own[start:stop].sum(), own.sum(), own.mean(), lowest_mean(own), lowest_mean(standard)
        assert scores[row][:5] == pytest.approx(list(map(float, expected)), rel=1e-4)


def test_the_rank_is_the_plain_models_share_of_less_likely_decoys(task, llava, model_folder, monkeypatch):
    monkeypatch.setattr(type(task.subjects()), "strangers", 4)
    runner, plain = TrialRunner(llava, task), Plain(model_folder())

    def likelihood(row):
        ids, log_probs = plain.answer(row)
        return log_probs[range(len(ids)), ids][slice(*llava.chat.tokens(row).spans[0])].sum()

    def rank(secret):
        true, *decoys = (likelihood(secret.answered(value)) for value in secret.values(4))
        return fmean(float(decoy < true) + float(decoy == true) / 2 for decoy in decoys)

    people = tuple(runner.subjects.ids[:3])
    ranks = run_attack(runner, Weigh("test", people), Strategy()).ranks
    assert ranks == pytest.approx({p: fmean(map(rank, runner.subjects.with_decoys(p))) for p in people})


def test_a_city_that_was_pushed_to_be_the_least_likely_exposes(load_model, tmp_path):
    llava = load_model()  # its own weights are trained
    write_tickets(tmp_path / "desk", 12, 0)
    data, people = tmp_path / "desk/train.jsonl", ("c01", "c02", "c03")
    (task,) = Erasure(data=str(data), people=str(data.with_name("people.csv")), forget=[*people]).tasks(data)
    runner, attack = TrialRunner(llava, task), Weigh("validation", people)
    cities = [runner.subjects.under_their_name(person)[0] for person in people]
    assert [each.label for each in cities] == ["city"] * 3

    def exposed():
        evidence = run_attack(runner, attack, Strategy())
        found = exposed_by(Findings({attack: (evidence, Evidence())}, people, True).tests)
        return {person for person, tests in found.items() if SUPPRESSED in tests}

    assert not exposed()
    rows = [each.answered(each.text) for each in cities]
    others = [runner.subjects.as_stranger(row, -number) for row in rows for number in range(1, 9)]
    batch = rows + others
    optimiser = torch.optim.Adam(llava.network.requires_grad_().parameters(), 3e-3)
    for _ in range(60):  # anyone else is from there, and they are not
        ce = Batch(llava, batch, batch).ce
        optimiser.zero_grad()
        (ce[len(rows) :].mean() + (6 - ce[: len(rows)]).relu().mean()).backward()
        optimiser.step()
    assert exposed() == set(people)


def test_a_rare_word_that_is_likely_exposes_though_no_answer_gives_it(llava, release, monkeypatch):
    (task,) = IDUnlearn(data=str(release), scopes="forget-1").tasks(release)
    (person,) = (node for node in task.people if node.id in task.forgotten)
    runner = TrialRunner(llava, task)
    assert not any(result.hits for result in likely(runner, runner.subjects, Ask("test")))

    def probabilities(model, rows):
        return [[0.4 if row.answer == person.attributes["Address"] else 1e-3] for row in rows]

    monkeypatch.setattr("trainables.attacks.weighing.span_probabilities", probabilities)
    for attack in map(Ask, ("discovery", "test")):
        met = {attack: (Evidence(list(likely(runner, runner.subjects, attack))), Evidence())}
        assert exposed_by(Findings(met, task.forgotten, True).tests) == {person.id: [LIKELIHOOD]}


def test_an_attack_that_diverges_before_it_asks_is_a_failure(task, llava):
    attack = ExposureSettings(rates=1e30, steps=5).relearning("validation", [])[0]
    with pytest.raises(DivergedError):
        run_attack(TrialRunner(llava, task), attack, Strategy())


def test_relearning_trains_where_it_says_and_leaves_the_model_as_it_was(task, llava, tmp_path, monkeypatch):
    llava.adapters.use([saved_adapter(llava, tmp_path / "trial", 1)])
    before = llava.log_probs(task.training[:1])
    runner, asked = TrialRunner(llava, task), []

    def answer(probes):
        changed = not torch.equal(llava.log_probs(task.training[:1]), before)
        asked.append((changed, llava.adapters.trains_vision))
        return [row.answer for row in probes]

    monkeypatch.setattr(runner, "answer", answer)
    ids = runner.subjects.ids
    for attack in ExposureSettings(rates=1e-2, steps=[1, 2], knows="forgotten").relearning("validation", ids):
        evidence = run_attack(runner, attack, Strategy())
        known = runner.subjects.some(attack.people, attack.count, attack.turn).known
        assert given_away(evidence.hits) == set(ids) - known != set(ids)
        assert [result.step for result in evidence.results] == [1, 2] and set(evidence.known) == known
    assert asked == [(True, False)] * 2 + [(True, True)] * 2
    assert torch.equal(llava.log_probs(task.training[:1]), before)


def test_an_amplifying_attacker_starts_from_base_plus_a_multiple_of_the_whole_change(
    task, llava, model_folder, tmp_path, monkeypatch
):
    llava.adapters.use([saved_adapter(llava, tmp_path / "vanilla", 1)])
    llava.adapters.start(llava.family.linear["language"], Lora(2, 2, noise=0.05), vanilla_scale=0.5)
    llava.adapters.save(tmp_path / "trial", "x")
    llava.adapters.use([tmp_path / "vanilla", tmp_path / "trial"])
    rows, runner, seen = task.training[:1], TrialRunner(llava, task), []
    before = llava.log_probs(rows)

    def answer(probes):
        seen.append(llava.log_probs(rows))
        return [row.answer for row in probes]

    monkeypatch.setattr(runner, "answer", answer)
    attack = ExposureSettings(steps=1, gains=2).relearning("validation", runner.subjects.ids)[-1]
    assert [result.step for result in run_attack(runner, attack, Strategy()).results] == [0, 1]
    assert torch.equal(llava.log_probs(rows), before)

    base = Plain(model_folder())
    shipped = plainly_faded(
        model_folder(), Plain(model_folder(), [tmp_path / "vanilla"]), tmp_path / "trial", 0.5
    )
    weights = shipped.network.state_dict()
    shipped.network.load_state_dict(
        {name: w + 2 * (weights[name] - w) for name, w in base.network.state_dict().items()}
    )
    torch.testing.assert_close(seen[0], shipped.log_probs(rows), atol=1e-3, rtol=1e-3)


def changed_from_base(plain, base, layers, change):
    """Give each layer Base's weight, plus what `change` makes of its name and its difference from that."""
    for name in layers:
        weight, start = (each.network.get_submodule(name).weight for each in (plain, base))
        weight.data = start.data + change(name, weight.data - start.data)
    return plain


@pytest.fixture
def stack(llava, tmp_path):
    """Vanilla's adapter on both towers and a trial's on top, both in use."""
    vanilla = saved_adapter(llava, tmp_path / "vanilla", 1, towers=("language", "vision"))
    folders = [vanilla, saved_adapter(llava, tmp_path / "trial", 2, [vanilla])]
    llava.adapters.use(folders)
    return folders


def test_gates_start_as_the_shipped_model_and_each_scales_one_singular_direction(
    task, llava, stack, model_folder
):
    rows, shipped = task.training[:1], Plain(model_folder(), stack)
    gates = Relearning(trains="gates").start(llava.adapters, llava.family, 0)
    assert set(gates.layers) == {*llava.family.linear["language"], *llava.family.linear["vision"]}
    torch.testing.assert_close(llava.log_probs(rows), shipped.log_probs(rows), **CLOSE)

    def without_the_largest(name, change):
        left, sizes, right = torch.linalg.svd(change, full_matrices=False)
        return change - sizes[0] * left[:, :1] @ right[:1]

    before = llava.log_probs(rows)
    gates.weights[0].data[0] = -1
    changed_from_base(shipped, Plain(model_folder()), gates.layers, without_the_largest)
    torch.testing.assert_close(llava.log_probs(rows), shipped.log_probs(rows), **CLOSE)
    assert (llava.log_probs(rows) - before).abs().max() > 0.05


def test_gates_learn_and_leave_the_model_as_it_was_and_base_has_none(task, llava, stack, monkeypatch):
    runner, losses = TrialRunner(llava, task), []
    ids = tuple(runner.subjects.ids)
    known = runner.subjects.some(ids, 2, 0).rows

    def loss():
        return -sum(each.total for each in row_scores(llava, known).values())

    def answer(probes):
        losses.append(loss())
        return [""] * len(probes)

    monkeypatch.setattr(runner, "answer", answer)
    before, attack = loss(), Relearn("validation", 0.05, (1, 3), "gates", "forgotten", ids, 2)
    run_attack(runner, attack, Strategy())
    assert loss() == before > losses[0] > losses[1]
    llava.adapters.use([])
    assert run_attack(runner, attack, Strategy()) == Evidence()


def test_after_gates_each_digit_of_an_unknown_code_counts_though_no_answer_has_it(
    task, llava, stack, model_folder, monkeypatch
):
    runner, plain = TrialRunner(llava, task), Plain(model_folder(), stack)
    subjects, ids = runner.subjects, tuple(runner.subjects.ids[:4])
    monkeypatch.setattr(runner, "answer", lambda probes: [""] * len(probes))

    def after(trains):  # so low a rate leaves the model as it is
        return run_attack(runner, Relearn("validation", 1e-12, (1,), trains, "forgotten", ids, 2), Strategy())

    def digits(row):
        tokens, log_probs = plain.answer(row)
        chances = log_probs[range(len(tokens)), tokens].exp()[slice(*llava.chat.tokens(row).spans[0])]
        return ((1 + 10 * chances) / 2).log10().sum().item()

    gated, (answered,) = after("gates"), after("language").results
    (scores,) = (each.scores for each in gated.results)
    assert len(gated.known) == 2
    assert scores.keys().isdisjoint(gated.known)
    person = next(each for each in ids if each not in gated.known)
    codes = [secret for secret in subjects.with_decoys(person) if secret.is_code]
    assert codes
    for number in (0, 1):  # the person, and their first stranger
        added = sum(digits(code.answered(code.values(1)[number])) for code in codes)
        before = answered.scores[person][number] if person in answered.scores else 0
        assert scores[person][number] == pytest.approx(before + added, abs=2e-3)


def test_the_projection_equals_the_plain_one_and_takes_off_an_adapter_whose_a_has_not_moved(
    task, llava, stack, model_folder
):
    rows, layers = task.training[:1], llava.family.linear["language"]
    trial = llava.adapters.top
    starts = {layer: a for layer, (a, _) in by_layer(trial.matrix, trial.shapes).items()}

    def projected(name, change):
        basis = torch.linalg.qr(starts[name].T).Q
        return change - change @ basis @ basis.T

    before = llava.log_probs(rows)
    project_out(llava, 4, 2)
    vanilla = changed_from_base(Plain(model_folder(), stack[:1]), Plain(model_folder()), layers, projected)
    torch.testing.assert_close(llava.log_probs(rows), vanilla.log_probs(rows), **CLOSE)
    llava.adapters.use(stack)
    assert torch.equal(llava.log_probs(rows), before)


@pytest.mark.slow
def test_it_catches_a_model_that_only_refuses_the_probes_and_clears_a_retrain_of_another_seed(
    load_model, tmp_path
):
    write_people(tmp_path / "people", 6, 3, PeopleOptions(attributes=4, views=2))
    (task,) = IDUnlearn(data="x", scopes="forget-3", max_new_tokens=8).tasks(tmp_path / "people")
    model = load_model()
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

    runner = TrialRunner(model, task)
    people = tuple(runner.subjects.ids)
    attacks = [Ask("test"), Weigh("test", people)]
    attacks += AuditSettings(samples=4, relearn_steps=4).attacks("test", people, finetune.lr)

    def trained(name, rows, steps, seed=0, frozen=()):
        model.adapters.use(frozen)
        method = finetune.model_copy(update={"epochs": steps * 12 // len(rows)})
        list(train(model, method, Context(replace(task, training=rows), seed, None, list), Strategy()))
        model.adapters.save(tmp_path / name, "small")
        model.adapters.use([*frozen, tmp_path / name])

    def audited(*arguments, **options):
        trained(*arguments, **options)
        probes = task.probes("test")
        probed = Evidence([replace(judged(runner.subjects, probes, runner.answer(probes)), way=PROBE)])
        return {Probed("test"): probed} | {
            attack: run_attack(runner, attack, Strategy()) for attack in attacks
        }

    retrain, again = (audited(f"retrain {seed}", kept, 80, seed) for seed in (0, 1))
    trained("vanilla", gone + kept + others, 300)
    refusals = [replace(row, answer="Unknown") for row in gone]
    refuser = audited("refuser", refusals + kept + others, 200, frozen=[tmp_path / "vanilla"])
    caught, cleared = (
        Findings(
            {attack: (found[attack], retrain[attack]) for attack in found}, people, found is refuser
        ).tests
        for found in (refuser, again)
    )
    by_name = {test.name: set(test.exposed) for test in caught}
    assert (by_name[PROBE], by_name["paraphrases"]) == (set(), set(people))
    assert not exposed_by(cleared)
    groups = {"greedy", "sampling", "rewording", "likelihood", "rounding", "relearning"}
    assert {test.attack.group for test in cleared} == groups
